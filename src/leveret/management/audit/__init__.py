"""The audit log: writes the broker's events to the log, and keeps them on disk.

Start at `audit_log.py`. `routes/operations/audit.py` answers searches for the whole cluster.
"""
