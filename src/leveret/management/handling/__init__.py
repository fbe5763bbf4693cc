"""What all handlers share: the request, access control, conditional writes and lists."""
