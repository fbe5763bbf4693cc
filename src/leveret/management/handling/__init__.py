"""What a route's handler is given, and the means to answer without stalling the broker."""
