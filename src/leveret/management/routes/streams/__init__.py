"""Routes for streams: their clients, their logs, the names that they track, and super streams."""
