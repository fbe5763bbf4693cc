"""What is at the broker's end of a link: queues, exchanges, `/management` and the coordinator.

Start at `connection_nodes`, which answers each `attach`.
"""
