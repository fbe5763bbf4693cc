"""`leveret perf`: the options, connections and report around `leveret.client.perf`."""
