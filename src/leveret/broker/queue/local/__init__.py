"""Serves a queue whose messages are on this node. Start at `local_queue.py`."""
