"""`leveret import-config`, which translates rabbitmq.conf into Leveret's settings."""
