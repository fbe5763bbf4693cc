"""What the brokers run on: virtual time, the network, the metadata store, and the nodes."""
