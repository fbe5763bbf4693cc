"""The bounds on what clients can make a broker hold or do."""

from dataclasses import dataclass
from typing import final

from mypy_extensions import i64

from leveret.storage.limits import KIB, MIB


@dataclass(frozen=True)
class BrokerLimits:
    """The limits of a node. At a node-wide limit, each client may still use its `*_share`."""

    body_bytes_max: int = 128 * MIB
    parked_bytes_max: int | None = None
    consumer_timeout_ms: int | None = None  # For the consumers that have none of their own.
    # These stop a client that declares without end. Bindings are per exchange, others per vhost.
    queues_max: int = 1 << 20
    exchanges_max: int = 1 << 20
    bindings_max: int = 1 << 22
    # An operator may set these. The first three count across a cluster, the others on one node.
    vhosts_max: int | None = None
    cluster_queues_max: int | None = None
    cluster_exchanges_max: int | None = None
    amqp_connections_max: int | None = None
    mqtt_connections_max: int | None = None
    stomp_connections_max: int | None = None
    stream_connections_max: int | None = None
    channels_max: int | None = None  # This limit and the next two are for AMQP only.
    connection_channels_max: int = 2047
    channel_consumers_max: int | None = None
    unacked_max: int = 1 << 20
    unacked_share: int = 100
    transaction_operations_max: int = 100_000
    transaction_bytes_max: int = 64 * MIB
    transaction_bytes_share: int = 256 * KIB
    deduplication_keys_max: int = 1 << 24
    queue_tenants_max: int = 1 << 17  # Those that take turns in one queue at a time.
    # The size of the indexes of ready messages, for ordered groups and for fair delivery.
    group_index_bytes: int = 128 * MIB
    group_index_bytes_share: int = 64 * KIB
    # Bodies still arriving stay in memory up to this sum. Others stream to disk.
    partial_body_bytes: int = 16 * MIB
    # Past this sum of AMQP 1.0 frames that wait for queues, a connection with many is not read.
    held_frame_bytes: int = 64 * MIB
    # Past this sum of bytes that sockets have not taken, each client is sent less at a time.
    unsent_bytes: int = 16 * MIB
    # A commit or removal that exceeds these takes several turns, and holds its journal batch open.
    commit_operations_per_turn: int = 4096
    commit_bytes_per_turn: int = 2 * MIB
    unbindings_per_turn: int = 1024


@final
class Budget:
    """A limited amount, such as of bytes or of messages, that all clients draw on."""

    def __init__(self, limit: i64) -> None:
        self.limit = limit
        self.used: i64 = 0

    def has_room(self, amount: i64) -> bool:
        return self.used + amount <= self.limit
