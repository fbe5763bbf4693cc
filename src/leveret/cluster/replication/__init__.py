"""Keeps a queue on several nodes, and fails over when its leader is lost.

`protocol` makes every decision, without I/O. The modules here connect it to etcd, the links between
nodes, storage and the queue. A failover goes like this:

1. The leader's link or lease ends. Each in-sync follower starts an `Election`, and polls the rest.
2. The best replica proposes itself with the next epoch, by compare-and-swap in etcd (`GroupStore`).
3. Every node sees the new `ReplicaGroup` in `Replication`, and points `Forwarding` at the winner.
4. The winner's `Leader` syncs an epoch marker, brings each follower level with itself through a
   `FollowerSession`, and commits the marker.
5. `Serving` opens the queue on the winner's replica. Each other node's `Failover` finds that it
   serves, resends the unconfirmed publishes and resubscribes the consumers.
"""
