"""The next step from a group as it is towards the shape that it should have."""

from collections.abc import Callable

from msgspec.structs import replace

from leveret.cluster.replica_group import ReplicaGroup, TargetPlacement


def next_group(
    group: ReplicaGroup,
    shape: TargetPlacement,
    caught_up: dict[int, str],
    lags: Callable[[int, str], bool],
    is_up: Callable[[str], bool],
) -> ReplicaGroup:
    """A node is added, filled and listed before the one that it replaces is removed."""
    in_sync = {copy: node for copy, node in group.in_sync.items() if node not in caught_up.values()}
    in_sync |= caught_up
    nodes = [*group.nodes, *[node for node in shape.nodes if node not in group.nodes]]
    for node in [node for node in group.nodes if node not in (group.leader, *shape.nodes)]:
        rest = {copy: where for copy, where in in_sync.items() if where != node}
        is_needed = rest != in_sync and is_up(node) and not is_complete(rest, shape, is_up)
        if not is_needed and len(rest) >= min(group.minimum, shape.minimum_for(len(nodes) - 1)):
            in_sync = rest
            nodes.remove(node)
    sound = {copy: node for copy, node in in_sync.items() if not lags(copy, node)}
    minimum = min(shape.minimum_for(len(nodes)), max(group.minimum, len(sound)))
    # To drop only some would commit nothing, and leave fewer who can take over.
    if len(sound) >= minimum:
        in_sync = sound
    return replace(group, nodes=tuple(nodes), in_sync=in_sync, minimum=minimum, size=shape.size)


def is_complete(
    in_sync: dict[int, str], shape: TargetPlacement, is_up: Callable[[str], bool]
) -> bool:
    """Whether every node that should have a copy, and can, has one in sync."""
    return all(node in in_sync.values() for node in shape.nodes if is_up(node))
