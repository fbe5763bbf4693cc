"""Keeps every node's definitions the same: through etcd, or by word of a queue's home."""
