"""The AMQP 0-9-1 client, which shovels, `leveret publish`, `consume` and `perf` all use.

`protocol` turns bytes into events, and `connection` adds heartbeats, replies and failure. Neither
does I/O. Code on an event loop waits through `async_connection`, and a command waits through
`blocking_connection`.
"""
