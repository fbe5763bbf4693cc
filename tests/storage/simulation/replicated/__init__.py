"""The real storage as the copies of one queue, under a director that sees everything.

The replication protocol has its own simulation. This one checks what that assumes of a copy.
"""
