"""Finds messages in queues and streams. Start at `where.py`, and then `queue_search.py`."""
