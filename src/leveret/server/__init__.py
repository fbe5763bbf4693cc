"""Settings, sockets and the event loop around the broker."""
