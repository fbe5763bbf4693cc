"""Import and export of definitions files, in the format that RabbitMQ exports."""
