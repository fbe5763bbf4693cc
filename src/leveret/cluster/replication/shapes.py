"""Which nodes should have a copy of a queue."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from leveret.broker.features.origins import PARKED_QUEUE
from leveret.broker.queue import Queue
from leveret.cluster.membership.members import Members
from leveret.cluster.replication.protocol.group import Group, Shape
from leveret.message.table import decode_value, split_table

DEFAULT_COPIES = 3

_ALL = 1 << 16


@dataclass(frozen=True)
class Wish:
    """What a queue's arguments and policy ask for."""

    copies: int
    is_quorum: bool = False
    nodes: tuple[str, ...] | None = None


# For the broker's own queues, which may hold what a quorum queue or its publisher relies on.
BY_MAJORITY = Wish(DEFAULT_COPIES, is_quorum=True)


def wish_of(queue: Queue) -> Wish | None:
    if not queue.stored:
        return None
    if queue.delayed_exchange is not None:
        return BY_MAJORITY
    return wish_in(queue.name, queue.arguments, queue.policy.definition if queue.policy else {})


def wish_in(name: str, arguments: bytes, policy: Mapping[str, Any]) -> Wish | None:
    fields = split_table(arguments)

    def argument(name: str) -> object:
        return decode_value(fields.get(name, b"V"))

    if argument("x-queue-type") == "quorum":
        return Wish(_count(argument("x-quorum-initial-group-size")) or DEFAULT_COPIES, True)
    # These must stay on their node, whatever a policy says. MQTT keeps its packet ids there.
    if argument("x-ha-policy") == "none" or name.startswith("mqtt-subscription-"):
        return None
    mode, parameters = policy.get("ha-mode"), policy.get("ha-params")
    if mode == "all" or argument("x-ha-policy") == "all":
        return Wish(_ALL)
    if mode == "exactly" and _count(parameters):
        return Wish(_count(parameters))
    if mode == "nodes" and isinstance(parameters, list):
        return Wish(len(parameters), nodes=tuple(map(str, parameters)))
    return BY_MAJORITY if name == PARKED_QUEUE else None


def _count(value: object) -> int:
    return value if type(value) is int and value > 0 else 0


def shape_for(
    members: Members, queue_id: int, wish: Wish | None, leader: str, group: Group | None
) -> Shape:
    """It keeps the nodes that it has, as far as it may."""
    if wish is None:
        return Shape((leader,), False)
    known = sorted([members.name, *members.peers])
    if wish.nodes is not None:
        return Shape(tuple(node for node in known if node in wish.nodes) or (leader,), False)

    def is_serving(node: str) -> bool:
        return node == members.name or members.peers[node].is_serving

    def is_gone(node: str) -> bool:
        return node != members.name and not members.peers[node].is_live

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
    return Shape(tuple(chosen), wish.is_quorum, size)
