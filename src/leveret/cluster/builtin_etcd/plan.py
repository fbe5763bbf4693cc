"""Decides which nodes run etcd, and which member must go. These functions do no I/O.

A member keeps its place while its node is down, until the node is forgotten. To spread over more
zones, the new member is added first, and the surplus one is removed once the new one votes.
"""

from collections import Counter
from typing import NamedTuple


class Candidate(NamedTuple):
    """A node of the cluster."""

    name: str
    zone: str
    is_live: bool


class Member(NamedTuple):
    """A member of etcd."""

    id: int
    node: str | None  # None if the node that ran it has been forgotten.
    is_learner: bool


def chosen_nodes(nodes: list[Candidate], members: list[Member], count: int) -> set[str]:
    """Return the nodes that should run etcd: in as many zones as possible, with few changes."""
    voters = {member.node for member in members if not member.is_learner}
    learners = {member.node for member in members if member.is_learner}
    left = [node for node in nodes if node.is_live or node.name in voters]
    chosen, per_zone = set[str](), Counter[str]()
    while left and len(chosen) < count:
        best = min(
            left,
            key=lambda node: (
                per_zone[node.zone],
                node.name not in voters,
                not node.is_live,
                node.name not in learners,
                node.name,
            ),
        )
        left.remove(best)
        chosen.add(best.name)
        per_zone[best.zone] += 1
    return chosen


def surplus_member(nodes: list[Candidate], members: list[Member], count: int) -> Member | None:
    """Return a member to remove now, if there is one that the quorum does not need."""
    chosen = chosen_nodes(nodes, members, count)
    live = {node.name for node in nodes if node.is_live}
    voters = [member for member in members if not member.is_learner]
    is_complete = chosen <= {member.node for member in voters}
    for member in sorted(members, key=lambda member: (member.node in live, member.id)):
        if member.node in chosen:
            continue
        if member.is_learner:
            return member
        rest = [voter for voter in voters if voter is not member]
        keeps_quorum = 2 * sum(voter.node in live for voter in rest) > len(rest)
        if keeps_quorum and (member.node is None or is_complete):
            return member
    return None
