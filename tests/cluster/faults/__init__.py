"""Three real brokers and three etcd members under load, and faults to put them through."""
