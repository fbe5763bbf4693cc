"""Keeps messages and definitions when the metadata store, or a node, is restored from a backup."""
