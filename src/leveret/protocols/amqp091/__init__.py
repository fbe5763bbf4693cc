"""AMQP 0-9-1: turns bytes into calls on broker sessions and back, without sockets.

1. A `Channel` assembles a publish, and the session's `Publisher` routes it to its queues.
2. Each queue stores it, and adds the commit of its journal batch to the `PublishOutcome`.
3. `Confirms` acks it once that commit is done: synced to disk, on all in-sync replicas if any.
4. The queue delivers it to a `Subscription`, whose `ChannelSink` writes the frames. Only a
   replicated queue waits for the commit before it delivers.
"""
