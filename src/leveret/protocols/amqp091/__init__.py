"""AMQP 0-9-1: bytes to broker calls and back, without sockets."""
