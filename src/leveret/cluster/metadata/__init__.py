"""The key-value store in which a cluster's nodes agree, and each node's copy of its contents.

From the top: `mirror` (the copy, unrelated to mirrored queues), `client` (encryption and rollback
checks), `store` (the interface) and `etcd` (an implementation).
"""
