"""Moves dead letters and due messages out of their queue. Start at `mover.py`."""
