"""The calling side of a forwarding link: uses the queues that another node owns."""
