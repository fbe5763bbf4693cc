"""AMQP 1.0's type system and message format, and their conversion to and from `Message`."""
