"""The write-ahead log, which holds every durable change since the last checkpoint."""
