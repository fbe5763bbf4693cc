"""Definitions files, in the format of RabbitMQ's export."""
