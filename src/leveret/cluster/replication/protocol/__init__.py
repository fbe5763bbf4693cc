"""Replication as a state machine without I/O, so that a simulation can drive the same code.

The invariant: every copy that etcd lists as in sync holds every confirmed message that has not
been settled. So any of them may lead, and each change of leader or of that list is one
compare-and-swap.
"""
