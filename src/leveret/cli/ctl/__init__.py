"""`leveretctl`: the verbs of rabbitmqctl, over the HTTP API."""
