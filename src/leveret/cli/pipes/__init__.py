"""`leveret publish` and `leveret consume`: AMQP for shell pipelines."""
