"""Streams in a cluster, on the protocol that queues use.

The invariant: every in-sync replica durably holds every committed chunk, stored offset and
publisher's id, and a reader is given only what is committed. So a failover loses nothing that was
confirmed, and an offset that any reader has seen names the same message for good.

| Job | Modules |
| --- | --- |
| Keep a log the same as its leader's | `replica`, `entries`, `catch_up`, `epochs` |
| Let any node ask the leader | `remote_leader`, `calls`, `service` |
| Have one active consumer in the whole cluster | `group_members`, `group_leases` |
"""
