"""Loading plugins, and keeping their faults from the broker."""
