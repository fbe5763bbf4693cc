"""Time, turns, futures and background work for the core, independent of any event loop."""
