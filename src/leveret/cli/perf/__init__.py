"""`leveret perf`: the options, sockets and report around `leveret.perf`."""
