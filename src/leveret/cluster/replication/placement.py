"""Which nodes should have a copy of a queue."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from leveret.broker.queue.features.parking_order import PARKED_QUEUE
from leveret.broker.queue.queue import Queue
from leveret.cluster.membership.members import Members
from leveret.cluster.replica_group import ReplicaGroup, TargetPlacement
from leveret.message.table import decode_value, split_table

DEFAULT_REPLICAS = 3

_ALL = 1 << 16


@dataclass(frozen=True)
class ReplicationPolicy:
    """What a queue's arguments and policy ask for."""

    copies: int
    is_quorum: bool = False
    nodes: tuple[str, ...] | None = None


# For the broker's own queues, which may hold what a quorum queue or its publisher relies on.
BY_MAJORITY = ReplicationPolicy(DEFAULT_REPLICAS, is_quorum=True)


def replication_policy_of(queue: Queue) -> ReplicationPolicy | None:
    if not queue.stored:
        return None
    if queue.delayed_exchange is not None:
        return BY_MAJORITY
    return parse_replication_policy(
        queue.name, queue.arguments, queue.policy.definition if queue.policy else {}
    )


def parse_replication_policy(
    name: str, arguments: bytes, policy: Mapping[str, Any]
) -> ReplicationPolicy | None:
    fields = split_table(arguments)

    def argument(name: str) -> object:
        return decode_value(fields.get(name, b"V"))

    if argument("x-queue-type") == "quorum":
        return ReplicationPolicy(
            _count(argument("x-quorum-initial-group-size")) or DEFAULT_REPLICAS, True
        )
    # These must stay on their node, whatever a policy says. MQTT keeps its packet ids there.
    if argument("x-ha-policy") == "none" or name.startswith("mqtt-subscription-"):
        return None
    mode, parameters = policy.get("ha-mode"), policy.get("ha-params")
    if mode == "all" or argument("x-ha-policy") == "all":
        return ReplicationPolicy(_ALL)
    if mode == "exactly" and _count(parameters):
        return ReplicationPolicy(_count(parameters))
    if mode == "nodes" and isinstance(parameters, list):
        return ReplicationPolicy(len(parameters), nodes=tuple(map(str, parameters)))
    return BY_MAJORITY if name == PARKED_QUEUE else None


def _count(value: object) -> int:
    return value if type(value) is int and value > 0 else 0


def choose_placement(
    members: Members,
    queue_id: int,
    wish: ReplicationPolicy | None,
    leader: str,
    group: ReplicaGroup | None,
) -> TargetPlacement:
    """It keeps the nodes that it has, as far as it may."""
    if wish is None:
        return TargetPlacement((leader,), False)
    known = sorted([members.local_name, *members.peers])
    if wish.nodes is not None:
        return TargetPlacement(
            tuple(node for node in known if node in wish.nodes) or (leader,), False
        )

    def is_serving(node: str) -> bool:
        return node == members.local_name or members.peers[node].is_serving

    def is_gone(node: str) -> bool:
        return node != members.local_name and not members.peers[node].is_live

    size = group.size if group is not None and wish.is_quorum else 0
    had = [node for node in group.nodes if node in known] if group else []
    listed = set(group.in_sync.values()) if group else set()

    def preference(node: str) -> tuple[bool, ...]:
        # A quorum queue waits for a member that is away. A mirrored one takes another node.
        is_kept = node in had and (wish.is_quorum or not is_gone(node))
        return (
            node != leader,
            not is_kept,
            node not in listed,
            not is_serving(node),
            node not in had,
        )

    turn = queue_id % len(known)
    chosen = sorted(known[turn:] + known[:turn], key=preference)[: size or wish.copies]
    return TargetPlacement(tuple(chosen), wish.is_quorum, size)
