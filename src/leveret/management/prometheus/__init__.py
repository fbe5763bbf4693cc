"""Metrics in Prometheus's text format, under RabbitMQ's names."""
