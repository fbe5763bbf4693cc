"""The real storage as the replicas of one queue, driven by a script in place of the protocol.

The replication protocol has its own simulation. This one checks what that assumes of a replica.
"""
