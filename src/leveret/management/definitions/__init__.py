"""Definitions in JSON: one in the body of a PUT, or a file of them as RabbitMQ exports it."""
