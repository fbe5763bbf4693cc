"""Listening sockets, client sockets, TLS and WebSocket."""
