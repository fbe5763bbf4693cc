"""Keeps messages and definitions when the metadata store, or a node, is restored from a backup.

A restore of the store is recorded as a *rollback* (`rollbacks`). `detector` notices one, `repair`
and `repair_plan` write back what it has lost, and `orphans` and `forks` save the queues that would
lose messages. `backups` is about a node's own data directory.

A store that has been rebuilt (`membership/generations`) is repaired as a rollback to empty.
"""
