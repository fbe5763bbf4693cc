"""Carries what clients do to the nodes on which their queues live."""
