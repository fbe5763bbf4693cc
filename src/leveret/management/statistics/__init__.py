"""Samples the broker's counters, and computes rates from their history."""
