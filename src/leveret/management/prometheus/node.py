"""The metrics of the node as a whole, and of the replicas of its queues."""

from collections.abc import AsyncIterator

from leveret import RABBITMQ_LEVEL, __version__
from leveret.broker.flow_control import LOW_ON_MEMORY
from leveret.broker.queue.queue import Queue
from leveret.management.handling.call import Call
from leveret.management.prometheus.text import family, labels, lines
from leveret.management.statistics.readings import (
    local_queues,
    queues_in,
    read_resources,
    sessions_of,
)
from leveret.management.views.node import PRODUCT
from leveret.management.views.replicas import is_unprotected, node_of, replica_status
from leveret.management.views.stats import by_cause


def identity(call: Call, endpoint: str) -> bytes:
    cluster = call.context.cluster
    node_labels = labels(
        rabbitmq_node=call.node,
        rabbitmq_cluster=call.broker.parameters.cluster_name(),
        rabbitmq_cluster_permanent_id=f"{call.broker.id:x}"
        if cluster is None
        else cluster.members.uuid,
        rabbitmq_endpoint=endpoint,
    )
    build = labels(
        rabbitmq_version=RABBITMQ_LEVEL, product_name=PRODUCT, product_version=__version__
    )
    return family("rabbitmq_identity_info", "Node and cluster", {node_labels: 1}) + family(
        "rabbitmq_build_info", "Versions", {build: 1}
    )


async def node_totals(call: Call) -> bytes:
    rows = [
        *[(name, text, {"": value}) for name, text, value in await _node_rows(call)],
        *[(f"global_{name}", text, {_AMQP: n}) for name, text, n in await _message_rows(call)],
        *_login_rows(call),
    ]
    discarded = by_cause(call.broker.discards.by_cause)
    return b"".join([family(f"rabbitmq_{row[0]}", row[1], row[2]) for row in rows]) + family(
        "leveret_messages_discarded_total",
        "Messages discarded, by cause",
        {labels(cause=cause): count for cause, count in discarded.items()},
    )


async def replication_totals(call: Call) -> bytes:
    """Count the replicated queues that this node leads, and those that it finds unavailable."""
    cluster = call.context.cluster
    if cluster is None:
        return b""
    led = unprotected = unavailable = 0
    async for queue in call.slicer.iterate(_replicated(call)):
        replicas, leader = replica_status(call, queue), node_of(call, queue)
        has_leader = queue.is_local() if leader == call.node else leader in replicas.in_sync
        led += queue.is_local()
        unprotected += is_unprotected(call, queue)
        unavailable += not has_leader or len(replicas.in_sync) < replicas.needed
    rows = (
        ("led", "Replicated queues that this node leads", led),
        ("unprotected", "Those of them that would stop if one more replica failed", unprotected),
        ("unavailable", "Replicated queues that serve no client of this node", unavailable),
    )
    return b"".join([family(f"leveret_queues_{name}", text, {"": n}) for name, text, n in rows])


async def replica_series(call: Call) -> AsyncIterator[bytes]:
    if call.context.cluster is None:
        return
    for name, field, text in (
        ("leveret_queue_copies", "members", "Nodes that should have a replica"),
        ("leveret_queue_copies_in_sync", "in_sync", "Replicas that are in sync and can be reached"),
    ):
        yield family(name, text, {})
        async for queue in call.slicer.iterate(local_queues(_replicated(call))):
            labelled = labels(vhost=queue.vhost.name, queue=queue.name)
            yield lines(name, {labelled: len(getattr(replica_status(call, queue), field))})


def _replicated(call: Call) -> list[Queue]:
    """Return the replicated queues, including the hidden queues of delayed exchanges."""
    assert call.context.cluster is not None
    forwarding = call.context.cluster.forwarding
    return [forwarding.all_queues[queue_id] for queue_id in forwarding.replicated_ids]


_AMQP = labels(protocol="amqp091")


async def _node_rows(call: Call) -> list[tuple[str, str, float]]:
    broker, context, churn = call.broker, call.context, call.broker.churn
    used, memory_max = await read_resources(context), context.memory_bytes_max()
    consumers = await call.slicer.total(
        sessions_of(broker.clients), lambda session: len(session.subscriptions)
    )
    disk_free_min, alarm = broker.store.limits.disk_free_bytes_min, broker.flow_control.local_alarm
    queues = await call.slicer.total(
        queues_in(broker.vhosts.values()), lambda queue: queue.is_local()
    )
    return [
        ("connections", "Open connections", len(broker.clients)),
        ("channels", "Open channels", churn.channel_created - churn.channel_closed),
        ("consumers", "Consumers", consumers),
        ("queues", "Queues", queues),
        ("connections_opened_total", "Connections opened", churn.connection_created),
        ("connections_closed_total", "Connections closed", churn.connection_closed),
        ("channels_opened_total", "Channels opened", churn.channel_created),
        ("channels_closed_total", "Channels closed", churn.channel_closed),
        ("queues_declared_total", "Queue declarations", churn.queue_declared),
        ("queues_created_total", "Queues created", churn.queue_created),
        ("queues_deleted_total", "Queues deleted", churn.queue_deleted),
        ("process_resident_memory_bytes", "Memory in use", used.memory_bytes),
        ("resident_memory_limit_bytes", "Where the memory alarm begins", memory_max),
        ("disk_space_available_bytes", "Free space on the data's disk", used.disk_free_bytes),
        ("disk_space_available_limit_bytes", "Where the disk alarm begins", disk_free_min),
        ("process_open_fds", "Open file descriptors", used.descriptors),
        ("process_max_fds", "Limit on file descriptors", context.descriptors_max),
        ("process_open_tcp_sockets", "Sockets of messaging clients", used.sockets),
        ("process_max_tcp_sockets", "Limit on sockets", context.connections_max),
        ("alarms_memory_used_watermark", "1 in a memory alarm", int(alarm == LOW_ON_MEMORY)),
        ("alarms_free_disk_space_watermark", "1 in a disk alarm", int(broker.store.space.is_low)),
        ("erlang_uptime_seconds", "Uptime", (call.now_ms() - context.started_at_ms) / 1000),
    ]


async def _message_rows(call: Call) -> list[tuple[str, str, float]]:
    clients, total = call.broker.clients, call.slicer.total
    publishers = await total(sessions_of(clients), lambda session: session.counts.publish > 0)
    consumers = await total(sessions_of(clients), lambda session: len(session.subscriptions))
    counts = call.broker.counts()
    delivered = counts.deliver + counts.deliver_no_ack + counts.get + counts.get_no_ack
    counters: list[tuple[str, str, int]] = [
        ("received", "Messages published", counts.publish),
        ("received_confirm", "Messages published in confirm mode", counts.publish_confirm),
        ("routed", "Copies routed to queues", counts.routed),
        ("confirmed", "Publishes confirmed", counts.confirm),
        ("unroutable_dropped", "Unroutable messages dropped", counts.drop_unroutable),
        ("unroutable_returned", "Unroutable messages returned", counts.return_unroutable),
        ("delivered", "Deliveries of every kind", delivered),
        ("delivered_consume_manual_ack", "Pushed, manual ack", counts.deliver),
        ("delivered_consume_auto_ack", "Pushed, auto-ack", counts.deliver_no_ack),
        ("delivered_get_manual_ack", "Fetched, manual ack", counts.get),
        ("delivered_get_auto_ack", "Fetched, auto-ack", counts.get_no_ack),
        ("get_empty", "Gets that found nothing", counts.get_empty),
        ("redelivered", "Redeliveries", counts.redeliver),
        ("acknowledged", "Acknowledgements", counts.ack),
    ]
    return [
        ("publishers", "Open channels that have published", publishers),
        ("consumers", "Consumers", consumers),
        *[(f"messages_{name}_total", text, count) for name, text, count in counters],
    ]


def _login_rows(call: Call) -> list[tuple[str, str, dict[str, float]]]:
    logins = call.shared.logins()

    def by_protocol(*outcomes: bool) -> dict[str, float]:
        return {
            labels(protocol=protocol): sum(logins[protocol, outcome] for outcome in outcomes)
            for protocol in call.shared.login_protocols()
        }

    return [
        ("auth_attempts_total", "Logins tried", by_protocol(True, False)),
        ("auth_attempts_succeeded_total", "Logins accepted", by_protocol(True)),
        ("auth_attempts_failed_total", "Logins refused", by_protocol(False)),
    ]
