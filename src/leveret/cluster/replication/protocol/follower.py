"""Keeps this node's replica of a queue the same as its leader's.

A follower decides nothing. It acks only what is synced, and never to a leader of an earlier epoch
than one that it has seen.
"""

from functools import partial

from leveret.cluster.replication.protocol.interfaces import Replica
from leveret.cluster.replication.protocol.messages import (
    Ack,
    AppendEntry,
    BeginSession,
    ChunkAck,
    Committed,
    Fenced,
    FromLeader,
    SessionAborted,
    SessionAccepted,
    SnapshotChunk,
    SnapshotEnd,
)
from leveret.cluster.replication.protocol.state import MemberState


def _session_of(request: BeginSession) -> tuple[int, int]:
    return request.epoch, request.session


class Follower:
    """The follower's end of the sessions that leaders begin with this node."""

    def __init__(self, member: MemberState) -> None:
        self._member = member
        self._env = member.env
        self.replica: Replica | None = None  # The one that the session fills.
        self._leader = ""
        self._session = (-1, 0)  # The epoch, and the session's number within it.
        self._last_index: int | None = None  # None until the snapshot has ended.
        # A leader and its request, from an epoch that this node's watch has not shown yet.
        self._early_request: tuple[str, BeginSession] | None = None
        self._diverged_ids: set[int] = set()
        self._warned_epoch = -1

    def receive(self, node: str, message: FromLeader) -> None:
        replica = self.replica
        if self.is_fenced_off(message.epoch):
            self._env.send(node, Fenced(self._member.highest_epoch()))
        elif isinstance(message, BeginSession):
            self._on_begin_session(node, message)
        elif replica is None or (message.epoch, message.session) != self._session:
            return
        elif isinstance(message, AppendEntry):
            self._on_log_entry(replica, message)
        elif isinstance(message, Committed):
            self._member.commit_index = max(self._member.commit_index, message.index)
            replica.commit(message.index)
        elif isinstance(message, SnapshotChunk):
            replica.add_chunk(message.operations, is_deferred=message.is_deferred)
            replica.sync(partial(self._env.send, node, ChunkAck(*self._session)))
        else:
            self._on_snapshot_end(replica, message)

    def is_fenced_off(self, epoch: int) -> bool:
        """Return whether the leader of an epoch is known to be deposed."""
        return epoch < self._member.highest_epoch()

    def on_group(self) -> None:
        group, (epoch, _) = self._member.group, self._session
        if epoch < group.epoch or group.needs_recovery:
            self.end_session()
        early, self._early_request = self._early_request, None
        if early is not None:
            self.receive(*early)

    def on_link(self, node: str) -> None:
        """End the session if the link to its leader has changed.

        The leader may have noticed first and begun this very session, so it is told.
        """
        if node == self._leader:
            self.end_session()
            if self._env.is_up(node):
                self._env.send(node, SessionAborted(*self._session))

    def on_leading(self) -> None:
        """Stop following. What this node's replica holds is right by definition from now on."""
        self.end_session()
        self._diverged_ids.clear()

    def end_session(self) -> None:
        if self.replica is not None:
            self.replica.drop_deferred_chunks()
        self.replica = self._last_index = None

    def abort_session(self) -> None:
        """End the session, and have the leader begin another."""
        if self.replica is not None:
            self._env.send(self._leader, SessionAborted(*self._session))
            self.end_session()

    def _on_begin_session(self, node: str, request: BeginSession) -> None:
        member, group = self._member, self._member.group
        member.on_leader_heard(request.epoch, request.revision)
        if request.epoch > group.epoch or self._env.node not in group.nodes or group.needs_recovery:
            early = self._early_request
            if early is None or _session_of(early[1]) < _session_of(request):
                self._early_request = node, request
            return
        if _session_of(request) <= self._session:
            return
        if request.inherited_index < member.commit_index < group.epoch_start:
            # The leader runs on an old copy of its disk. Following it would erase commits.
            if self._warned_epoch < request.epoch:
                self._warned_epoch = request.epoch
                self._env.warn_operator(f"node '{node}' leads without entries that were committed")
            return
        self.end_session()
        self._leader, self._session = node, _session_of(request)
        self.replica = replica = self._choose_replica(request.epoch)
        replica.raise_fence(request.epoch)  # This is durable before any ack, which needs a sync.
        member.discard_spare_replicas()
        self._env.send(node, SessionAccepted(*self._session, replica.id, replica.cursors()))

    def _choose_replica(self, epoch: int) -> Replica:
        """Return the replica to fill, which is a new one if none can catch up.

        An unusable in-sync replica stays until its replacement is in sync: it may be the last.
        """
        member, group = self._member, self._member.group
        usable = [
            replica
            for replica in member.replicas
            if not replica.is_damaged
            and replica.id not in self._diverged_ids
            and replica.fence_epoch >= group.forced_epoch
            # An in-sync replica catches up in memory, and one from a backup may be too far behind.
            and not (replica.is_restored and replica.id in group.in_sync)
        ]
        # The leader may already have added one that it began to fill to the in-sync set.
        begun = [replica for replica in usable if replica.fence_epoch == epoch]
        in_sync = [replica for replica in usable if replica.id in group.in_sync]
        return (begun or in_sync or usable)[-1] if usable else member.create_replica()

    def _on_snapshot_end(self, replica: Replica, message: SnapshotEnd) -> None:
        tail = message.tail
        if tail.index >= replica.index and replica.finish_snapshot(tail):
            self._ack_when_synced(replica, tail.index)
        else:
            self._diverged_ids.add(replica.id)
            self.abort_session()

    def _on_log_entry(self, replica: Replica, entry: AppendEntry) -> None:
        # No commit waits for a replica outside the in-sync set, so nothing else bounds its backlog.
        is_in_sync = replica.id in self._member.group.in_sync
        if entry.previous_index != self._last_index or (
            not is_in_sync and self._env.is_overloaded(self._env.node)
        ):
            self.abort_session()
            return
        replica.append(entry.index, entry.operations)
        self._member.commit_index = max(self._member.commit_index, entry.commit_index)
        self._ack_when_synced(replica, entry.index)

    def _ack_when_synced(self, replica: Replica, index: int) -> None:
        self._last_index = index
        ack = Ack(*self._session, replica.id, index)
        replica.sync(partial(self._send_ack, self._leader, replica, ack))

    def _send_ack(self, leader: str, replica: Replica, ack: Ack) -> None:
        if replica is self.replica and (ack.epoch, ack.session) == self._session:
            self._env.send(leader, ack)
