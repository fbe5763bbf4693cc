"""The load that `leveret perf` makes, and its accounts. It has no socket and no clock."""
