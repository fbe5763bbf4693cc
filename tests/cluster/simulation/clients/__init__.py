"""Clients that speak AMQP 0-9-1, act at random, reconnect, and write the history."""
