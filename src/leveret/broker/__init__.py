"""Virtual hosts, exchanges, queues and consumers, whatever the protocol."""
