"""Works out a leader's next change to its group's nodes and in-sync set."""

from collections.abc import Callable

from msgspec.structs import replace

from leveret.cluster.replica_group import ReplicaGroup, TargetPlacement


def next_group(
    group: ReplicaGroup,
    target: TargetPlacement,
    caught_up: dict[int, str],
    lags: Callable[[int, str], bool],
    is_up: Callable[[str], bool],
) -> ReplicaGroup:
    """Return the group one step nearer to its target, with the caught-up replicas in sync.

    A new node is added, filled and in sync before the node that it replaces is removed.
    """
    in_sync = _without(group.in_sync, lambda _, node: node in caught_up.values()) | caught_up
    nodes = [*group.nodes, *[node for node in target.nodes if node not in group.nodes]]
    for surplus in [node for node in group.nodes if node not in (group.leader, *target.nodes)]:
        rest = {replica_id: node for replica_id, node in in_sync.items() if node != surplus}
        is_needed = rest != in_sync and is_up(surplus) and not is_complete(rest, target, is_up)
        if not is_needed and len(rest) >= min(group.minimum, target.minimum_for(len(nodes) - 1)):
            in_sync = rest
            nodes.remove(surplus)
    healthy = _without(in_sync, lags)
    # A node that only replaces another raises no minimum, or one failure would stop the queue.
    raised = min(len(healthy), target.minimum_for(len(target.nodes)))
    minimum = min(target.minimum_for(len(nodes)), max(group.minimum, raised))
    # Dropping only some of those that lag would commit nothing, and leave fewer who can take over.
    if len(healthy) >= minimum:
        in_sync = healthy
    return replace(group, nodes=tuple(nodes), in_sync=in_sync, minimum=minimum, size=target.size)


def is_complete(
    in_sync: dict[int, str], target: TargetPlacement, is_up: Callable[[str], bool]
) -> bool:
    """Return whether every reachable node of the target has an in-sync replica."""
    return all(node in in_sync.values() for node in target.nodes if is_up(node))


def _without(in_sync: dict[int, str], is_dropped: Callable[[int, str], bool]) -> dict[int, str]:
    return {
        replica_id: node for replica_id, node in in_sync.items() if not is_dropped(replica_id, node)
    }
