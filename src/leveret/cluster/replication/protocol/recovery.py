"""Chooses a leader after etcd has been restored from a backup, when no in-sync set can be trusted.

The replica with the highest index has all that was ever committed. The group's nodes and minimum
may have changed since the backup, so every node of the cluster must answer. Fewer are enough if
they include every node that was in sync just before the restore, and none of those has restarted
since: they would know if another node had taken over.
"""

import math
from functools import partial

from msgspec.structs import replace

from leveret.cluster.replica_group import EPOCH_GAP, EPOCHS_SKIPPED
from leveret.cluster.replication.protocol.interfaces import Replica
from leveret.cluster.replication.protocol.messages import (
    LastInSync,
    RecoveryStatus,
    Status,
    StatusRequest,
)
from leveret.cluster.replication.protocol.state import MemberState

_EPOCH_GAPS_SKIPPED = 1024  # A node that has left the cluster may have begun later epochs.


class GroupRecovery:
    """Polls every node for its longest replica, and claims the lead if this node's is the best."""

    def __init__(self, member: MemberState, last_in_sync: LastInSync | None) -> None:
        self._member = member
        self._env = member.env
        self._last_in_sync = last_in_sync  # Known only to a process that outlived the restore.
        self._statuses: dict[str, RecoveryStatus] = {}
        self._polled_at: dict[str, float] = {}
        self._syncing: Replica | None = None
        self._synced: list[Replica] = []

    def own_status(self) -> RecoveryStatus:
        replica = self.best_replica()
        index = -1 if replica is None else replica.index
        return RecoveryStatus(index, self._member.fence_epoch(), self._last_in_sync)

    def best_replica(self) -> Replica | None:
        """Return the longest undamaged replica on this node."""
        undamaged = [replica for replica in self._member.replicas if not replica.is_damaged]
        return max(undamaged, key=lambda replica: replica.index, default=None)

    def on_status(self, node: str, status: Status) -> None:
        if status.recovery is not None and status.revision == self._member.revision:
            self._statuses[node] = status.recovery

    def reconcile(self) -> None:
        """Poll the other nodes, and claim the lead once it is certain that none has more."""
        env, replica = self._env, self.best_replica()
        if replica is None:
            return
        env.request_ticks()
        if replica is not self._syncing:  # What a claim relies on must outlast a crash.
            self._syncing = replica
            replica.sync(partial(self._synced.append, replica))
        others = [node for node in env.all_nodes() if node != env.node]
        self._poll(others)
        statuses = {node: self._statuses[node] for node in others if node in self._statuses}
        statuses[env.node] = self.own_status()
        best_node = max(statuses, key=lambda node: (statuses[node].index, node))
        is_ready = replica in self._synced and self._member.proposal is None
        if is_ready and best_node == env.node and self.has_heard_enough(statuses):
            self._claim(replica, statuses)

    def has_heard_enough(self, statuses: dict[str, RecoveryStatus]) -> bool:
        """Return whether no node that has not answered can have a commit that the others lack."""
        if all(node in statuses for node in self._env.all_nodes()):
            return True
        remembered = {
            node: status.last_in_sync for node, status in statuses.items() if status.last_in_sync
        }
        newest = max([in_sync.revision for in_sync in remembered.values()], default=None)
        return newest is not None and all(
            node in remembered
            for in_sync in remembered.values()
            if in_sync.revision == newest
            for node in in_sync.nodes
        )

    def _poll(self, nodes: list[str]) -> None:
        """Poll the nodes that are due. One that has answered may yet lose its replica."""
        now, timing = self._env.now(), self._member.timing
        for node in nodes:
            interval = timing.resign_timeout / 2 if node in self._statuses else timing.poll_interval
            if self._env.is_up(node) and now >= self._polled_at.get(node, -math.inf) + interval:
                self._polled_at[node] = now
                self._env.send(node, StatusRequest(self._member.group.epoch))

    def _claim(self, replica: Replica, statuses: dict[str, RecoveryStatus]) -> None:
        """Propose this node as the leader, with that replica as the only one in sync.

        The minimum stays, so nothing is committed until enough replicas have caught up.
        """
        group, env = self._member.group, self._env
        holders = [node for node, status in sorted(statuses.items()) if status.index >= 0]
        fence_epoch = max(status.fence_epoch for status in statuses.values())
        self._member.propose(
            replace(
                group,
                epoch=max(group.epoch, fence_epoch) + EPOCHS_SKIPPED,
                leader=env.node,
                boot_id=env.boot_id,
                nodes=tuple(dict.fromkeys([*group.nodes, *holders])),
                in_sync={replica.id: env.node},
                epoch_start=max(group.epoch_start, replica.highest_position())
                + _EPOCH_GAPS_SKIPPED * EPOCH_GAP,
            )
        )
