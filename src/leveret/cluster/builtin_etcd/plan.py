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
    problem: str = ""  # Why it does not count as running.


class ClusterView(NamedTuple):
    """The nodes and etcd's members at one moment."""

    nodes: list[Candidate]
    members: list[Member]
    wanted_count: int

    def voters(self) -> list[Member]:
        return [member for member in self.members if not member.is_learner]

    def member_on(self, name: str) -> Member | None:
        return next((member for member in self.members if member.node == name), None)

    def has_quorum(self) -> bool:
        """Return whether some member reports a leader. It is also True while none is known."""
        return not self.members or not all(member.problem for member in self.members)

    def is_live(self, name: str | None) -> bool:
        return any(node.is_live and node.name == name for node in self.nodes)

    def missing_count(self) -> int:
        """Return how many more voters there should be."""
        voters = [voter for voter in self.voters() if voter.node is not None]
        return max(min(self.wanted_count, len(self.nodes)) - len(voters), 0)


def chosen_nodes(view: ClusterView) -> set[str]:
    """Return the nodes that should run etcd: in as many zones as possible, with few changes."""
    voters = {member.node for member in view.voters()}
    learners = {member.node for member in view.members if member.is_learner}
    left = [node for node in view.nodes if node.is_live or node.name in voters]
    chosen, per_zone = set[str](), Counter[str]()
    while left and len(chosen) < view.wanted_count:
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


def surplus_member(view: ClusterView) -> Member | None:
    """Return a member to remove now, if there is one that the quorum does not need."""
    chosen, voters = chosen_nodes(view), view.voters()
    is_complete = chosen <= {voter.node for voter in voters}
    for member in sorted(view.members, key=lambda member: (not member.problem, member.id)):
        if member.node in chosen:
            continue
        if member.is_learner:
            return member
        keeps_quorum = 2 * _others_running(member.id, view) > len(voters) - 1
        if keeps_quorum and (member.node is None or is_complete):
            return member
    return None


def has_quorum_without(member_id: int, view: ClusterView) -> bool:
    """Return whether the other members have a quorum while this one is down."""
    return 2 * _others_running(member_id, view) > len(view.voters())


def is_removable(member: Member, view: ClusterView) -> bool:
    """Return whether most of the other voters answer, and are on live nodes."""
    rest = [voter for voter in view.voters() if voter.id != member.id]
    return 2 * sum(view.is_live(voter.node) and not voter.problem for voter in rest) > len(rest)


def is_critical(node: str, view: ClusterView) -> bool:
    """Return whether other nodes would lose etcd if this node were stopped."""
    voters, own = view.voters(), view.member_on(node)
    others = [other for other in view.nodes if other.is_live and other.name != node]
    if own is None or own.is_learner or not others:
        return False
    can_leave = len(voters) == 2 and not any(voter.problem for voter in voters)  # See `leaving`.
    return not can_leave and not has_quorum_without(own.id, view)


def successor_of(leader: int, view: ClusterView) -> Member | None:
    """Return a running voter that can take over from etcd's leader."""
    chosen = chosen_nodes(view)
    others = [voter for voter in view.voters() if voter.id != leader and not voter.problem]
    return min(
        others,
        key=lambda voter: (not view.is_live(voter.node), voter.node not in chosen),
        default=None,
    )


def _others_running(member_id: int, view: ClusterView) -> int:
    return sum(voter.id != member_id and not voter.problem for voter in view.voters())
