"""Several brokers that act as one."""
