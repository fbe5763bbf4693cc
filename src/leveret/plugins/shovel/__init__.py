"""Shovels, which move messages between brokers."""
