"""AMQP 0-9-1: turns bytes into calls on broker sessions and back, without sockets."""
