"""Runs a broker: its settings, its event loop, its sockets and its plugins."""
