"""Leveret, a message broker that replaces RabbitMQ."""

__version__ = "0.1.0"
RABBITMQ_LEVEL = "3.13.0"  # The version that clients are told. Some refuse a lower one.


def __getattr__(name: str) -> object:
    """Only those who ask for `Broker` pay for importing it."""
    if name != "Broker":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from importlib import import_module

    return import_module("leveret.embedding").Broker
