"""The serving side of a forwarding link: lets another node use the queues that this one owns."""
