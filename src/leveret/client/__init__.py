"""The AMQP client, which shovels, `leveret publish`, `consume` and `perf` all use.

`protocol` turns the bytes of 0-9-1 into events, as `amqp10` does those of 1.0, and `connection`
adds heartbeats, replies and failure. None does I/O. Code on an event loop waits through
`async_connection`, and a command waits through `blocking_connection`.
"""
