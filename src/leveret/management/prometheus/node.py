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
)
from leveret.management.views.node import PRODUCT
from leveret.management.views.replicas import replica_status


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


async def node_families(call: Call, consumers: int) -> bytes:
    broker, context, churn = call.broker, call.context, call.broker.churn
    used, memory_max = await read_resources(context), context.memory_bytes_max()
    disk_free_min, alarm = broker.store.limits.disk_free_bytes_min, broker.flow_control.local_alarm
    queues = await call.slicer.total(
        queues_in(broker.vhosts.values()), lambda queue: queue.is_local()
    )
    peers = call.shared.peers
    unreachable = sum(not peers.is_up(name) for name in peers.names())
    rows: list[tuple[str, str, float]] = [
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
        ("unreachable_cluster_peers_count", "Other nodes that are down", unreachable),
    ]
    started_ms = context.started_at_ms + broker.scheduler.wall_clock.ahead_ms
    started = family("process_start_time_seconds", "When it started", {"": started_ms / 1000})
    families = [family(f"rabbitmq_{name}", text, {"": value}) for name, text, value in rows]
    return b"".join([*families, started])


def login_families(call: Call) -> bytes:
    logins = call.shared.logins()

    def by_protocol(*outcomes: bool) -> dict[str, float]:
        return {
            labels(protocol=protocol): sum(logins[protocol, outcome] for outcome in outcomes)
            for protocol in call.shared.login_protocols()
        }

    rows = [
        ("auth_attempts_total", "Logins tried", by_protocol(True, False)),
        ("auth_attempts_succeeded_total", "Logins accepted", by_protocol(True)),
        ("auth_attempts_failed_total", "Logins refused", by_protocol(False)),
    ]
    return b"".join([family(f"rabbitmq_{name}", text, counts) for name, text, counts in rows])
