"""The AMQP 1.0 client, for shovels and `leveret perf`. It has one session on a connection."""
