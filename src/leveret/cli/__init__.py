"""The `leveret` and `leveretctl` commands."""
