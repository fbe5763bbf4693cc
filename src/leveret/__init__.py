"""Leveret, a message broker that replaces RabbitMQ."""

__version__ = "0.1.0"
RABBITMQ_LEVEL = "3.13.0"  # The version that clients are told. Some refuse a lower one.
