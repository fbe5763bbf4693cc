"""Watches and tunes the memory of the process."""
