"""The server of RabbitMQ's stream protocol. docs/stream-protocol.md describes what clients see.

Start at `connection.py`. Messages pass through `publisher.py` and `subscription.py`, and all other
commands through `commands.py`.
"""
