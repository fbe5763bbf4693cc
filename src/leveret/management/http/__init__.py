"""HTTP plumbing: connections, routing, tokens, and the bodies of requests and responses."""
