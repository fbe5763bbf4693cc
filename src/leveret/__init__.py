"""Leveret, a message broker that replaces RabbitMQ."""

__version__ = "0.1.0"
