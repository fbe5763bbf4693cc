"""Queues. Start at `queue.py`, the handle that the rest of the broker holds.

`local/` serves a queue whose messages are on this node. `features/` has what arguments and headers
turn on, and `moves/` has the way of a message from one queue into another.
"""
