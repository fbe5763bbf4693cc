"""What a protocol uses to act for its clients, with their permissions checked.

A `Client` is a connection, and a `Session` is what AMQP calls a channel. A session publishes
through its `Publisher`, has a `Subscription` for each consumer, and sends deliveries to the
protocol's `DeliverySink`. The `*_operations` modules declare, bind, purge and delete.
"""
