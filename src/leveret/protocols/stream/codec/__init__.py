"""The frames of the stream protocol, for the server and for `leveret perf`."""
