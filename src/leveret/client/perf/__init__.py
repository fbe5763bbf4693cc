"""The load generator of `leveret perf`, and its checks. It has no socket and no clock."""
