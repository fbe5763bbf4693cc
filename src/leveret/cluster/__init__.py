"""Joins several brokers into a cluster. `node.py` assembles the parts for one node."""
