"""The messages that have left a queue, kept in a stream's log. Start at `writer.py`."""
