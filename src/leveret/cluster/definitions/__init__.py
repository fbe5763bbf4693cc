"""Keeps the definitions of all nodes the same. `ClusterRegistry` is the way in.

A durable change is planned as an etcd transaction (`plans`) and committed (`proposer`). Every node,
the proposer included, then applies it from its watch (`applier`). The client is answered once all
have (`barrier`). Queues that are not stored stay out of etcd: their owner node announces them to
the others (`transient_queues`). While etcd takes no write, the nodes agree on temporary definitions
among themselves (`temporary_changes`).
"""
