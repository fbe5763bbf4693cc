"""Requests that involve other nodes. A broker outside a cluster never imports this package."""
