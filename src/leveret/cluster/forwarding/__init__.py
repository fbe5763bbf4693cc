"""Lets a client of any node use the queues that other nodes own.

Each pair of nodes has one forwarding link, and each node plays both parts on it: `client` sends
what its own clients ask of the peer's queues, and `server` carries out what the peer asks of the
queues here. A replicated queue is owned by its leader.

A publish to another node:

1. Routing picks the queue on the publisher's node, where a `QueueProxy` stands for it.
2. `PublishSender` writes a PUBLISH frame, and makes the confirm wait for the frame's batch.
   For a replicated queue, `Failover` also keeps the message, to resend it to a new leader.
3. The owner's `PublishReceiver` enqueues the message, waits for its commit, and sends CONFIRM.
4. `PeerClient` completes the batch, which confirms the publish and returns its credit.

A dead letter to another node takes the same path with `sender_keeps_copy` set: its source queue's
`RetryingSender` keeps it until step 4, and sends it again after a lost link.

A delivery goes the other way: a `ConsumerProxy` consumes on the owner and writes DELIVER frames,
and a `RemoteConsumer` passes them to the client and sends its acks back as SETTLE frames.
"""
