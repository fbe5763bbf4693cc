"""Replication as a state machine without I/O, so that a simulation can drive the same code.

The invariant: every in-sync replica holds every confirmed message that has not been removed. So any
of them may lead. etcd holds the leader and the in-sync set, and each change of either is one
compare-and-swap. Start reading at `member.py`.
"""
