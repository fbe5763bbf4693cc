"""Streams: queues that keep their messages in a log, which many consumers read from any point.

Start at `stream.py`, which every node has for every stream. `local_stream.py` serves the writes on
the node that leads a stream, and `leader.py` is what the other nodes may ask of it.
"""
