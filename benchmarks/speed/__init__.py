"""Leveret beside RabbitMQ, and the figures of docs/performance.md."""
