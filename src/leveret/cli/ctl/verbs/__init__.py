"""The verbs of `leveretctl`. Each module lists its own in `VERBS`."""
