"""Notices the states in which clients are refused or data is at risk.

`conditions` lists them. `node`, `queues` and `cluster` observe them, and `monitor` keeps the result
that the metrics, the health checks, `leveretctl`, the console and the log all report.
"""
