"""Chooses the nodes that should have a replica of a queue."""

from leveret.cluster.membership.members import Members
from leveret.cluster.replica_group import ReplicaGroup, TargetPlacement
from leveret.cluster.replication_policy import ReplicationPolicy


def choose_placement(
    members: Members,
    queue_id: int,
    policy: ReplicationPolicy | None,
    leader: str,
    group: ReplicaGroup | None,
) -> TargetPlacement:
    """Return the placement that satisfies a policy and keeps the most of the group's nodes."""
    if policy is None:
        return TargetPlacement((leader,), by_majority=False)
    known = sorted([members.local_name, *members.peers])
    if policy.nodes is not None:
        named = tuple(node for node in known if node in policy.nodes)
        return TargetPlacement(named or (leader,), by_majority=False)

    def is_serving(node: str) -> bool:
        return node == members.local_name or members.peers[node].is_serving

    def has_no_lease(node: str) -> bool:
        return node != members.local_name and not members.peers[node].is_live

    size = group.size if group is not None and policy.is_quorum else 0
    current = group.nodes if group else ()
    in_sync = set(group.in_sync.values()) if group else set()

    def rank(node: str) -> tuple[bool, ...]:
        # A quorum queue waits for a member that is away. A mirrored queue takes another node.
        is_kept = node in current and (policy.is_quorum or not has_no_lease(node))
        return node == leader, is_kept, node in in_sync, is_serving(node), node in current

    # The sort is stable, so this rotation spreads the queues over equally good nodes.
    start = queue_id % len(known)
    ranked = sorted(known[start:] + known[:start], key=rank, reverse=True)
    return TargetPlacement(tuple(ranked[: size or policy.replica_count]), policy.is_quorum, size)
