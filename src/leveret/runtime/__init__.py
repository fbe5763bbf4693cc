"""Time, turns and background jobs, without an event loop."""
