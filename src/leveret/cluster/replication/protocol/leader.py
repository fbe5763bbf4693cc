"""Leads a queue for one epoch: sends entries, commits them, and maintains the in-sync set.

An index is committed once every in-sync replica has synced it. The epoch's first entry is an empty
marker, and the queue is served only when that is committed: by then every in-sync replica has the
leader's exact state, and has fenced off all earlier leaders.
"""

from functools import partial

from leveret.cluster.replica_group import ReplicaGroup, TargetPlacement
from leveret.cluster.replication.protocol.follower_session import FollowerSession
from leveret.cluster.replication.protocol.interfaces import Replica
from leveret.cluster.replication.protocol.messages import (
    Ack,
    ChunkAck,
    Cursors,
    FromFollower,
    Operations,
    SessionAccepted,
)
from leveret.cluster.replication.protocol.reconfiguration import is_complete, next_group
from leveret.cluster.replication.protocol.state import MemberState

_BUSY_TIMEOUT_FACTOR = 4  # The longer timeout still ends before a leader would resign.


class Leader:
    """The leader's role. It ends with its epoch, and a later epoch gets a new one."""

    def __init__(self, member: MemberState, replica: Replica) -> None:
        self._member = member
        self._env = member.env
        self.replica = replica
        self.epoch = member.group.epoch
        self.commit_index = -1
        self.is_serving = False
        self._inherited_index = replica.index
        self._epoch_start = member.group.epoch_start  # The marker's index is this or more.
        self._appended_index = self._synced_index = -1
        self._sessions: dict[str, FollowerSession] = {}
        self._session_count = 0
        self._failing_since: dict[str, float] = {}  # Nodes that have aborted, and not acked since.
        self._retry_at: dict[str, float] = {}
        self._commit_awaited_since: float | None = self._env.now()
        self._successor: str | None = None  # Set during a hand-over.
        self._hand_over_began_at = 0.0
        self._has_stopped_appending = False
        self._has_ended = False

    def begin(self) -> None:
        self.replica.raise_fence(self.epoch)
        self.replica.begin_epoch(self._epoch_start, self._on_appended)
        self._env.request_ticks()

    def end(self) -> None:
        self._has_ended = True
        self._env.stop_serving()
        self.replica.end_epoch()
        for node in list(self._sessions):
            self.end_session(node)

    def reconcile(self) -> None:
        """Do whatever the group, the links and the time call for."""
        if self.has_synced_marker() and not self._has_ended:
            self._reconcile_sessions()
            self._advance_commit_index()
        if self._member.proposal is None and not self._has_ended:
            self._reconcile_group()

    def is_idle(self) -> bool:
        """Return whether nothing will change with time alone."""
        return (
            self._commit_awaited_since is None
            and self._successor is None
            and all(node in self._sessions for node in self._followers() if self._env.is_up(node))
            and not any(session.owes_progress() for session in self._sessions.values())
        )

    def has_synced_marker(self) -> bool:
        """Return whether the fence and the marker are durable, so that sessions may begin.

        If they began sooner, this node could crash and follow the old leader again, while a
        snapshot that it had sent arrives late and erases what that leader has confirmed since.
        """
        return self._synced_index >= self._epoch_start

    # Committing

    def required_replicas(self) -> dict[int, str]:
        """Return the replicas that a commit needs, with their nodes.

        A proposal may or may not succeed, so both its in-sync set and the current one count.
        """
        group, proposal = self._member.group, self._member.proposal
        return group.in_sync if proposal is None else group.in_sync | proposal.in_sync

    def synced_index_of(self, replica_id: int, node: str) -> int:
        if replica_id == self.replica.id:
            return self._synced_index
        session = self._sessions.get(node)
        if session is None or session.replica_id != replica_id:
            return -1
        return session.acked_index

    def _on_appended(self, index: int, operations: Operations) -> None:
        self._appended_index = index
        if self._commit_awaited_since is None:
            self._commit_awaited_since = self._env.now()
            self._env.request_ticks()
        for session in self._sessions.values():
            session.send_log_entry(index, self.commit_index, operations)
        self.replica.sync(partial(self._on_synced, index))

    def _on_synced(self, index: int) -> None:
        if self._has_ended:
            return
        is_marker = not self.has_synced_marker()
        self._synced_index = max(self._synced_index, index)
        self._advance_commit_index()
        if is_marker or self._successor is not None:
            self.reconcile()

    def _advance_commit_index(self) -> None:
        group = self._member.group
        index = min([self.synced_index_of(*pair) for pair in self.required_replicas().items()])
        for session in self._sessions.values():
            # Under steady load, a replica that no commit waits for would never catch up.
            if session.keeps_pace and session.acked_index < index:
                index = session.acked_index
        has_enough_replicas = len(group.in_sync) >= group.minimum
        if index <= self.commit_index or index < self._epoch_start or not has_enough_replicas:
            return
        is_first_commit = self.commit_index < 0
        self.commit_index = self._member.commit_index = index
        self._commit_awaited_since = self._env.now() if index < self._appended_index else None
        if self.replica.serves_readers:
            for session in self._sessions.values():
                session.send_commit_index(index)
        self.replica.commit(index)
        if is_first_commit and self._successor is None and not self._has_ended:
            self.is_serving = True
            self._env.serve(self.replica)

    # Sessions with followers

    def receive(self, node: str, message: FromFollower) -> None:
        session = self._sessions.get(node)
        if session is None or (message.epoch, message.session) != (self.epoch, session.number):
            return
        if isinstance(message, Ack):
            session.on_ack(message)
            self._failing_since.pop(node, None)
            self._advance_commit_index()
            if session.replica_id not in self._member.group.in_sync or self._successor is not None:
                self.reconcile()
        elif isinstance(message, SessionAccepted):
            session.on_accepted(message, is_in_sync=message.replica_id in self.required_replicas())
        elif isinstance(message, ChunkAck):
            session.on_chunk_ack()
        else:  # The follower has aborted. The longer it keeps doing so, the later the next session.
            now = self._env.now()
            failing = now - self._failing_since.setdefault(node, now)
            self._retry_at[node] = now + min(failing, self._member.timing.follower_timeout) / 2
            self.end_session(node)

    def repeat_begin_session(self, node: str) -> None:
        """Ask a follower again to accept its session, as it may not have known the queue yet."""
        if node in self._sessions:
            self._sessions[node].send_begin()

    def end_session(self, node: str) -> None:
        session = self._sessions.pop(node, None)
        if session is not None:
            session.end()
        self._env.request_ticks()

    def snapshot_cursors(self, node: str) -> Cursors | None:
        """Return from where a follower has yet to be sent messages, or None if it has them all."""
        session = self._sessions.get(node)
        if session is None:
            return {}
        return session.cursors if session.sent_index is None else None

    def _followers(self) -> list[str]:
        return [node for node in self._member.group.nodes if node != self._env.node]

    def _reconcile_sessions(self) -> None:
        """End the sessions that are of no use, and begin those that are missing."""
        env, followers, required = self._env, self._followers(), self.required_replicas()
        for node, session in list(self._sessions.items()):
            is_optional = session.replica_id is not None and session.replica_id not in required
            if node not in followers or (is_optional and self._could_pile_up(session)):
                self.end_session(node)
        for node in followers:
            is_missing = node not in self._sessions and env.is_up(node)
            is_due = env.now() >= self._retry_at.get(node, 0)
            if is_missing and is_due and (node in required.values() or not env.is_overloaded(node)):
                self._session_count += 1
                self._sessions[node] = FollowerSession(
                    self._member,
                    self.replica,
                    node,
                    epoch=self.epoch,
                    number=self._session_count,
                    inherited_index=self._inherited_index,
                )

    def _could_pile_up(self, session: FollowerSession) -> bool:
        """Return whether unacked data could fill memory, as no commit waits for this follower."""
        if session.sent_index is None:
            return session.defers_chunks
        return self._is_stalled(session) or self._env.is_overloaded(session.node)

    def _is_stalled(self, session: FollowerSession) -> bool:
        """Return whether a follower has owed progress for too long.

        A node that is storing for other queues gets longer, since it may only have much to do.
        """
        now, timeout = self._env.now(), self._member.timing.follower_timeout
        is_busy = now - self._member.throttle.progress_at[session.node] <= timeout
        if is_busy and session.replica_id is not None:
            timeout *= _BUSY_TIMEOUT_FACTOR
        return session.owes_progress() and now - session.progress_at > timeout

    # The group in etcd

    def has_caught_up(self, session: FollowerSession) -> bool:
        """Return whether a follower may join the in-sync set.

        It needs the commit index, and the marker, which stands for all earlier epochs' commits.
        """
        return session.acked_index >= max(self.commit_index, self._epoch_start)

    def _reconcile_group(self) -> None:
        member, env = self._member, self._env
        target = env.target_placement(member.group)
        group = self._next_group(target) if self.has_synced_marker() else member.group
        if group != member.group:
            member.propose(group)
        elif self._is_stuck():
            member.suspect_disk(self.replica)
            member.resign()
        elif self._successor is not None:
            self._try_to_hand_over(self._successor)
        elif env.node not in target.nodes and is_complete(group.in_sync, target, env.is_up):
            successor = next(filter(self.can_hand_over_to, target.nodes), None)
            if successor is not None:
                self.hand_over(successor)

    def _next_group(self, target: TargetPlacement) -> ReplicaGroup:
        caught_up = {
            session.replica_id: node
            for node, session in self._sessions.items()
            if session.replica_id is not None
            and self.has_caught_up(session)
            and not self._is_stalled(session)
        }
        return next_group(self._member.group, target, caught_up, self._lags, self._env.is_up)

    def _lags(self, replica_id: int, node: str) -> bool:
        """Return whether a replica lags so that it should leave the in-sync set."""
        if replica_id == self.replica.id:
            return False
        session, now = self._sessions.get(node), self._env.now()
        if session is None or session.replica_id not in (None, replica_id):
            return True
        # A follower that keeps aborting, as on a full disk, has no session old enough to stall.
        failing = now - self._failing_since.get(node, now)
        return self._is_stalled(session) or failing > self._member.timing.follower_timeout

    def _is_stuck(self) -> bool:
        """Return whether nothing has committed for too long, and no catch-up could change that."""
        since = self._commit_awaited_since
        if since is None or self._env.now() - since <= self._member.timing.resign_timeout:
            return False
        return not any(
            session.replica_id is not None
            and session.owes_progress()
            and not self._is_stalled(session)
            for session in self._sessions.values()
        )

    # Handing over

    def can_hand_over_to(self, node: str) -> bool:
        session = self._sessions.get(node)
        return (
            session is not None
            and session.replica_id in self._member.group.in_sync
            and self._env.boot_id_of(node) != ""
            and session.acked_index >= self._epoch_start
            and self._env.may_lead(node)
        )

    def hand_over(self, successor: str) -> None:
        """Stop serving, commit what there is, and name the successor as the next epoch's leader."""
        if self._successor is None:
            self._successor, self._hand_over_began_at = successor, self._env.now()
            self.is_serving = False
            self._env.stop_serving()
            self._env.request_ticks()
            self.replica.between_log_entries(self._on_last_log_entry)

    def _on_last_log_entry(self) -> None:
        self._has_stopped_appending = True
        self.reconcile()

    def _try_to_hand_over(self, successor: str) -> None:
        """Propose the next epoch once all is committed. If that takes long, keep the lead."""
        is_committed = self._has_stopped_appending and self.commit_index >= self.replica.index
        if self._env.now() - self._hand_over_began_at > self._member.timing.follower_timeout:
            successor = self._env.node
        elif not is_committed or not self.can_hand_over_to(successor):
            return
        self._member.propose_epoch(successor, self.replica, self._member.group.in_sync)
