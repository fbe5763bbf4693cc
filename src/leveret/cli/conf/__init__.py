"""`leveret import-config`: from rabbitmq.conf to Leveret's settings."""
