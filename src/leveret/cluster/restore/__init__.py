"""Keeps messages and definitions when etcd is restored from a snapshot."""
