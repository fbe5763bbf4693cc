"""Moves dead letters and due messages out of their queue.

`DeadLetterer` makes a dead letter of a rejected or expired message, and `Mover` routes it. For a
target on another node, `RetryingSender` keeps it in the source queue until the target commits it.
"""
