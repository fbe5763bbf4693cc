"""Counters, their history, and the rates that come of it."""
