"""Joins several brokers into a cluster. `node.py` assembles the parts for one node.

The nodes agree on definitions through a metadata store, which is etcd. A queue's messages are on
its *owner node*, which for a replicated queue is the leader. Other nodes forward to it.

From the top down: `replication`, `restore`, `definitions`, `forwarding`, `membership`, `links` and
`metadata`. Nodes of the previous release, 0.1, are peers during a rolling upgrade.
"""
