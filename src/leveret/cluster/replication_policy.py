"""How many replicas a queue's arguments and policy ask for."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from leveret.broker.queue.parking import PARKED_QUEUE
from leveret.broker.queue.queue import Queue
from leveret.message.table import split_table, value_in

DEFAULT_REPLICAS = 3

_ON_EVERY_NODE = 1 << 16
_MQTT_SESSION_PREFIX = "mqtt-subscription-"
_MQTT_PREFIXES = (_MQTT_SESSION_PREFIX, "mqtt-shared-")


@dataclass(frozen=True)
class ReplicationPolicy:
    """The replication that a quorum queue, a mirrored queue or a stream should have."""

    replica_count: int
    is_quorum: bool = False  # Whether a commit needs a majority, as a stream's does too.
    nodes: tuple[str, ...] | None = None  # Set by `ha-mode: nodes`.
    is_stream: bool = False


# For the broker's own queues, which may hold what a quorum queue or its publisher relies on.
BY_MAJORITY = ReplicationPolicy(DEFAULT_REPLICAS, is_quorum=True)


def is_of_mqtt_session(queue: Queue) -> bool:
    return queue.name.startswith(_MQTT_SESSION_PREFIX)


def replication_policy_of(queue: Queue, *, has_group: bool = False) -> ReplicationPolicy | None:
    """Return how a queue should be replicated, or None if it should not be."""
    if not queue.stored:
        return None
    if queue.delayed_exchange is not None:
        return BY_MAJORITY
    policy = queue.policy.definition if queue.policy else {}
    has_group = has_group or queue.is_replicated
    return parse_replication_policy(queue.name, queue.arguments, policy, has_group=has_group)


def parse_replication_policy(
    name: str, arguments: bytes, policy: Mapping[str, Any], *, has_group: bool = False
) -> ReplicationPolicy | None:
    """Return how a durable queue with those arguments and that policy should be replicated."""
    fields = split_table(arguments)
    if value_in(fields, "x-queue-type") == "quorum":
        count = _positive_or_zero(value_in(fields, "x-quorum-initial-group-size"))
        return ReplicationPolicy(count or DEFAULT_REPLICAS, is_quorum=True)
    if value_in(fields, "x-queue-type") == "stream":
        asked = policy.get("initial-cluster-size"), value_in(fields, "x-initial-cluster-size")
        count = next(filter(None, map(_positive_or_zero, asked)), _ON_EVERY_NODE)
        return ReplicationPolicy(count, is_quorum=True, is_stream=True)
    # MQTT has a queue replicated only once the session's state is in it: by this argument if the
    # queue is new, and otherwise by asking for a group. Until then, no policy may move the queue.
    asks_for_majority = name.startswith(_MQTT_PREFIXES) and (
        has_group or value_in(fields, "x-ha-policy") == "majority"
    )
    is_pinned = value_in(fields, "x-ha-policy") == "none" or name.startswith(_MQTT_SESSION_PREFIX)
    if is_pinned and not asks_for_majority:
        return None
    mode, parameters = policy.get("ha-mode"), policy.get("ha-params")
    if mode == "all" or value_in(fields, "x-ha-policy") == "all":
        return ReplicationPolicy(_ON_EVERY_NODE)
    if mode == "exactly" and _positive_or_zero(parameters):
        return ReplicationPolicy(_positive_or_zero(parameters))
    if mode == "nodes" and isinstance(parameters, list):
        return ReplicationPolicy(len(parameters), nodes=tuple(map(str, parameters)))
    return BY_MAJORITY if asks_for_majority or name == PARKED_QUEUE else None


def _positive_or_zero(value: object) -> int:
    return value if type(value) is int and value > 0 else 0
