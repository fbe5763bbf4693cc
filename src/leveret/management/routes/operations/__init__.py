"""Routes for running nodes and clusters: status, health, metrics, membership and replicas."""
