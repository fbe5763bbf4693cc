"""Decides whether a load balancer should send new clients to this node.

Only what another node could do better counts. An outage of etcd or an alarm affects all nodes
alike, and consumers can still work, so neither makes a node unready.
"""

from leveret.management.context import Context


def out_of_service_reason(context: Context) -> str | None:
    """Return why the node is stopping, paused or drained, or None if it is not."""
    broker, cluster = context.broker, context.cluster
    if broker.stopping:
        return "The broker is stopping"
    if broker.pause_reason is not None:
        return broker.pause_reason
    if cluster is not None and cluster.maintenance.is_node_drained(broker.node_name):
        return f"Node '{broker.node_name}' has been drained"
    return None


def is_at_connection_limit(context: Context) -> bool:
    broker = context.broker
    return (
        len(broker.clients) >= context.connections_max
        or context.lacks_descriptors()
        or broker.connections.reached_limit("amqp", broker.limits) is not None
    )


def unready_reason(context: Context) -> str | None:
    """Return why the node should get no new client, or None if it is ready."""
    if (reason := out_of_service_reason(context)) is not None:
        return reason
    if not any(listener.protocol.startswith("amqp") for listener in context.listeners):
        return "The broker is still starting"
    return "The limit on connections is reached" if is_at_connection_limit(context) else None
