"""AMQP 1.0: turns bytes into calls on broker sessions and back, without sockets.

A `Connection` has a `Session` for each channel, and each of those has one session of the broker.
When a link is attached, `nodes` says what its address stands for.

- A client's sender is a `PublishLink`. It publishes each message, and `Outcomes` settles it once
  its queues have committed it.
- A client's receiver is a `ConsumerLink`. Its queue delivers while it has link credit, and the
  session's `TransferSender` writes the frames.
"""
