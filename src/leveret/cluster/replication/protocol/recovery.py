"""Choosing a leader after etcd has been restored, when no list says which copies are in sync.

The copy with the highest index has all that was ever committed. Members and their minimum may have
changed since the snapshot, so every node of the cluster must answer. The exception is when all that
were last listed have kept running: they would know if another had taken over.
"""

from __future__ import annotations

import math
from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from leveret.cluster.replica_group import EPOCH_GAP, EPOCHS_SKIPPED
from leveret.cluster.replication.protocol.interfaces import Copy
from leveret.cluster.replication.protocol.messages import Holding, LastListed, Poll, Standing

if TYPE_CHECKING:
    from leveret.cluster.replication.protocol.member import GroupMember

_FLOORS_SKIPPED = 1024  # A node that has been forgotten may have begun later epochs.


class Recovery:
    def __init__(self, replica: GroupMember, last_listed: LastListed | None) -> None:
        """`last_listed` is None unless this process knew the group just before the restore."""
        self._replica = replica
        self._around = replica.around
        self._last_listed = last_listed
        self._holdings: dict[str, Holding] = {}
        self._asked_at: dict[str, float] = {}
        self._syncing: Copy | None = None
        self._synced: list[Copy] = []

    def holding(self) -> Holding:
        copy = self.best_copy()
        return Holding(-1 if copy is None else copy.index, self._replica.fence(), self._last_listed)

    def best_copy(self) -> Copy | None:
        sound = [copy for copy in self._replica.copies if not copy.is_retired]
        return max(sound, key=lambda copy: copy.index, default=None)

    def on_standing(self, node: str, standing: Standing) -> None:
        if standing.holding is not None and standing.revision == self._replica.revision:
            self._holdings[node] = standing.holding

    def review(self) -> None:
        around, copy = self._around, self.best_copy()
        if copy is None:
            return
        around.request_ticks()
        if copy is not self._syncing:  # What it claims with must outlast a crash.
            self._syncing = copy
            copy.sync(partial(self._synced.append, copy))
        others = [node for node in around.all_nodes() if node != around.node]
        self._ask(others)
        holdings = {node: self._holdings[node] for node in others if node in self._holdings}
        holdings[around.node] = self.holding()
        best = max(holdings, key=lambda node: (holdings[node].index, node))
        is_ready = copy in self._synced and self._replica.proposal is None
        if is_ready and best == around.node and self.has_heard_enough(holdings):
            self._claim(copy, holdings)

    def has_heard_enough(self, holdings: dict[str, Holding]) -> bool:
        """Whether no node that has not answered can have a commit that the others lack."""
        if all(node in holdings for node in self._around.all_nodes()):
            return True
        lists = {node: each.last_listed for node, each in holdings.items() if each.last_listed}
        newest = max([each.revision for each in lists.values()], default=None)
        return newest is not None and all(
            node in lists
            for each in lists.values()
            if each.revision == newest
            for node in each.nodes
        )

    def _ask(self, nodes: list[str]) -> None:
        """Poll those nodes. One that has answered is polled less often: it may lose its copy."""
        now, timing = self._around.now(), self._replica.timing
        for node in nodes:
            period = timing.resign / 2 if node in self._holdings else timing.poll
            if self._around.is_up(node) and now >= self._asked_at.get(node, -math.inf) + period:
                self._asked_at[node] = now
                self._around.send(node, Poll(self._replica.group.epoch))

    def _claim(self, copy: Copy, holdings: dict[str, Holding]) -> None:
        """Propose this node as the leader, with that copy as the only one in sync.

        The minimum stays, so nothing is committed until enough copies have caught up.
        """
        group, around = self._replica.group, self._around
        holders = [node for node, holding in sorted(holdings.items()) if holding.index >= 0]
        fence = max(holding.fence for holding in holdings.values())
        self._replica.propose(
            replace(
                group,
                epoch=max(group.epoch, fence) + EPOCHS_SKIPPED,
                leader=around.node,
                boot_id=around.boot_id,
                nodes=tuple(dict.fromkeys([*group.nodes, *holders])),
                in_sync={copy.id: around.node},
                floor=max(group.floor, copy.reach()) + _FLOORS_SKIPPED * EPOCH_GAP,
            )
        )
