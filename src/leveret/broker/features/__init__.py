"""What a queue holds only when its arguments ask for it."""
