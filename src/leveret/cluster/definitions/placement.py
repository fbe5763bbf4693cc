"""Chooses the owner node of a new queue, by its `queue-leader-locator`."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from leveret.broker.definitions.vhost import VirtualHost
from leveret.broker.records import QueueRecord
from leveret.cluster.membership.members import Members
from leveret.message.table import decode_value, split_table, value_in

_LOCATORS = ("queue-leader-locator", "queue-master-locator")
_BALANCED = ("balanced", "min-masters", "least-leaders", "random")


class LeaderLocator:
    """Places a queue on the client's node, or if asked on the node with the fewest queues."""

    def __init__(self, members: Members, queue_counts: dict[str, int]) -> None:
        self._members = members
        self._queue_counts = queue_counts
        self.pending_declares: Counter[str] = Counter()  # Queues that are being declared, by node.

    def choose_node(self, vhost: VirtualHost, record: QueueRecord) -> str:
        local = self._members.local_name
        if _locator(vhost, record) not in _BALANCED:
            return local
        peers = self._members.peers.values()
        others = sorted(peer.name for peer in peers if peer.is_serving and peer.is_responsive)
        return min(
            [local, *others],
            key=lambda node: self._queue_counts.get(node, 0) + self.pending_declares[node],
        )


def policy_for(vhost: VirtualHost, record: QueueRecord) -> Mapping[str, Any]:
    """Return the policy keys that will apply to a queue once it exists."""
    queue_type = value_in(split_table(record.arguments), "x-queue-type")
    return vhost.policies.definition_for(record.name, str(queue_type or "classic"))


def _locator(vhost: VirtualHost, record: QueueRecord) -> object:
    fields, policy = split_table(record.arguments), policy_for(vhost, record)
    given = [decode_value(fields[f"x-{key}"]) for key in _LOCATORS if f"x-{key}" in fields]
    return next(iter(given + [policy[key] for key in _LOCATORS if key in policy]), None)
