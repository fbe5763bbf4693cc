"""What outlives a connection: sessions, shared subscriptions, will messages, retained messages."""
