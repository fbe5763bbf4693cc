"""Choosing who claims a queue that has no leader.

Any copy that is listed as in sync may claim at any moment. Asking the others first only makes the
best one do it: the longest copy needs no other to be rebuilt, and one claim wastes no other. It
also stops a copy whose disk has gone back in time.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from leveret.cluster.replication.protocol.interfaces import Copy
from leveret.cluster.replication.protocol.messages import Poll, Standing

if TYPE_CHECKING:
    from leveret.cluster.replication.protocol.member import GroupMember


class Election:
    def __init__(self, replica: GroupMember) -> None:
        self._replica = replica
        self._around = replica.around
        self._began_at = self._asked_at = self._around.now()
        self._able_since: float | None = None  # While only better copies keep it from claiming.
        self._asked: list[str] = []
        self._standings: dict[str, Standing] = {}
        self._ask()

    def on_standing(self, node: str, standing: Standing) -> None:
        if standing.epoch == self._replica.group.epoch and node in self._asked:
            self._standings[node] = standing

    def on_poll(self, node: str) -> None:
        """It has noticed the loss of the leader by now, and its link is up."""
        standing = self._standings.get(node)
        if node in self._asked and (standing is None or standing.has_leader):
            self._standings.pop(node, None)
            self._asked_at = self._around.now()
            self._around.send(node, Poll(self._replica.group.epoch))

    def on_link(self, node: str) -> None:
        if self._around.is_up(node):
            self._ask()

    def review(self, copy: Copy) -> None:
        replica, around = self._replica, self._around
        waited = around.now() - self._asked_at
        is_heard = all(node in self._standings or not around.is_up(node) for node in self._asked)
        if not is_heard and waited < replica.timing.poll:
            return
        if self._should_claim(copy):
            replica.propose_epoch(around.node, copy, self._without_the_lost(copy))
        elif waited >= self._patience():
            self._ask()

    def _is_there(self, node: str) -> bool:
        """One without a lease would not hear of a new epoch."""
        return self._around.is_up(node) and self._around.boot_id_of(node) != ""

    def _patience(self) -> float:
        """Those who answer may be about to notice the loss, so the first rounds are quick."""
        timing = self._replica.timing
        return min(timing.poll / 5 + (self._around.now() - self._began_at) / 4, timing.follower)

    def _ask(self) -> None:
        group, around = self._replica.group, self._around
        self._asked = [node for node in group.nodes if node != around.node and self._is_there(node)]
        self._asked_at, self._standings = around.now(), {}
        for node in self._asked:
            around.send(node, Poll(group.epoch))

    def _should_claim(self, copy: Copy) -> bool:
        replica, standings = self._replica, self._standings
        could_commit = 1 + sum(map(self._is_there, self._asked)) >= replica.group.minimum
        if (
            not could_commit
            or self._may_be_outdated(copy)
            or any(each.has_leader or each.commit > copy.index for each in standings.values())
        ):
            self._able_since = None
            return False
        if self._able_since is None:
            self._able_since = self._around.now()
        own = self._merit(self._around.node, replica.standing_index())
        better = [node for node, each in standings.items() if self._merit(node, each.index) > own]
        return self._around.now() - self._able_since >= len(better) * replica.timing.follower / 2

    def _may_be_outdated(self, copy: Copy) -> bool:
        """One from a backup is still listed, so it must hear that no listed copy is longer."""
        others = set(self._replica.group.in_sync.values()) - {self._around.node}
        return copy.is_restored and any(
            node not in self._standings or self._standings[node].index > copy.index
            for node in others
        )

    def _merit(self, node: str, index: int) -> tuple[int, bool, int]:
        """The last part spreads the queues of a lost node over the others."""
        nodes = self._replica.group.nodes
        rank = (nodes.index(node) + self._replica.seed) % len(nodes) if node in nodes else -1
        return index, self._around.may_lead(node), rank

    def _without_the_lost(self, own: Copy) -> dict[int, str]:
        group = self._replica.group
        in_sync = dict(group.in_sync)
        for copy_id, node in group.in_sync.items():
            if len(in_sync) > group.minimum and copy_id != own.id and not self._is_there(node):
                del in_sync[copy_id]
        return in_sync
