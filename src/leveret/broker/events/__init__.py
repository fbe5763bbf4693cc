"""The stream of events: who changed or destroyed what, and who connected.

Start at `event.py`. Each event is emitted once, on one node of a cluster: that of a queue's
messages for a deletion or a purge, since only it can count them, and otherwise that of the request.
"""
