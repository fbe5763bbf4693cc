"""Chooses the nodes that should have a replica of a queue."""

from collections import Counter
from collections.abc import Callable

from leveret.cluster.membership.members import Members
from leveret.cluster.replica_group import ReplicaGroup, TargetPlacement
from leveret.cluster.replication_policy import ReplicationPolicy


def choose_placement(
    members: Members,
    queue_id: int,
    policy: ReplicationPolicy | None,
    leader: str,
    group: ReplicaGroup | None,
    is_linked: Callable[[str], bool] = lambda _: True,
) -> TargetPlacement:
    """Return the placement that satisfies a policy, and spreads the replicas over the zones.

    Of such placements, it keeps the most of the group's nodes. `is_linked` must be the `is_up` of
    `next_group`, which does not wait for a new node that is down before it removes an old one.
    """
    if policy is None:
        return TargetPlacement((leader,), by_majority=False)
    known = sorted([members.local_name, *members.peers])
    if policy.nodes is not None:
        named = tuple(node for node in known if node in policy.nodes)
        return TargetPlacement(named or (leader,), by_majority=False)

    def is_serving(node: str) -> bool:
        return node == members.local_name or (members.peers[node].is_serving and is_linked(node))

    def has_no_lease(node: str) -> bool:
        peer = members.peers.get(node)
        return node != members.local_name and not (peer and peer.is_live)

    size = group.size if group is not None and policy.is_quorum else 0
    current = group.nodes if group else ()  # It may have a node that has just been forgotten.
    in_sync = set(group.in_sync.values()) if group else set()

    # A quorum queue waits for a member that is away. A mirrored queue takes another node.
    kept = [node for node in current if policy.is_quorum or not has_no_lease(node)]

    def rank(node: str) -> tuple[bool, ...]:
        return node == leader, node in kept, node in in_sync, is_serving(node), node in current

    # The sort is stable, so this rotation spreads the queues over equally good nodes.
    start = queue_id % len(known)
    ranked = sorted(known[start:] + known[:start], key=rank, reverse=True)
    count, zones = size or policy.replica_count, members.zones()
    # An operator's own choice of members stays. So do all groups while only some nodes have zones.
    if all(zones.values()) and not size:
        # A member that is away keeps its place, unless the group is in the middle of a change.
        waited_for = kept if len(current) <= count else []
        usable = [node for node in ranked if node in waited_for or is_serving(node)]
        ranked = _across_zones(usable, zones) + [node for node in ranked if node not in usable]
    return TargetPlacement(tuple(ranked[:count]), policy.is_quorum, size)


def _across_zones(ranked: list[str], zones: dict[str, str]) -> list[str]:
    """Reorder nodes so that the best of each zone comes first, then the second best, and so on."""
    seen, places = Counter[str](), {}
    for node in ranked:
        places[node] = seen[zones[node]]
        seen[zones[node]] += 1
    return sorted(ranked, key=places.__getitem__)
