"""Keeps a quorum or mirrored queue on several nodes, and fails over when its leader is lost.

This is not Raft. As in Kafka, a commit needs every in-sync replica, and any of those may lead.
`protocol` makes every decision, without I/O. The modules here connect it to etcd, the links between
nodes, storage and the queue. A failover goes like this:

1. The leader's link or etcd lease ends. Each in-sync `GroupMember` starts an `Election`.
2. The best replica proposes itself with the next epoch, by compare-and-swap in etcd (`GroupStore`).
3. Every node sees the new `ReplicaGroup` in `Replication`, and points `Forwarding` at the winner.
4. The winner's `Leader` syncs an empty entry (the epoch marker), brings each follower up to date
   through a `FollowerSession`, and commits the marker.
5. `ServingSwitch` opens the queue on the winner's replica. On each other node, `Failover` asks
   until it is open, and then resends the unconfirmed publishes and has the consumers resubscribed.
"""
