"""One epoch of leading a queue: shipping entries, committing them, and listing who is in sync."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from leveret.cluster.replica_group import ReplicaGroup, TargetPlacement
from leveret.cluster.replication.protocol.follower_session import FollowerSession
from leveret.cluster.replication.protocol.interfaces import Copy
from leveret.cluster.replication.protocol.messages import Ack, FromFollower, Operations, Ready, Took
from leveret.cluster.replication.protocol.reconfiguration import is_complete, next_group

if TYPE_CHECKING:
    from leveret.cluster.replication.protocol.member import GroupMember

_PATIENCE_WHILE_BUSY = 4  # Times the usual. It ends before a leader would resign.


class Leader:
    def __init__(self, replica: GroupMember, copy: Copy) -> None:
        self.replica = replica
        self.around = replica.around
        self.throttle = replica.throttle
        self.copy = copy
        self.epoch = replica.group.epoch
        self.inherited = copy.index
        self.commit = -1
        self.is_serving = False
        self._floor = replica.group.floor  # The marker's index is this or more.
        self._appended = self._synced = -1
        self._sessions: dict[str, FollowerSession] = {}
        self._session_count = 0
        self._failing_since: dict[str, float] = {}  # Those that have given up and not acked since.
        self._retry_at: dict[str, float] = {}
        self._waiting_since: float | None = self.around.now()  # For the commit to advance.
        self._successor: str | None = None
        self._yielding_since = 0.0
        self._has_last_entry = False
        self._has_ended = False

    def begin(self) -> None:
        self.copy.raise_fence(self.epoch)
        self.copy.begin_epoch(self._floor, self._on_appended)
        self.around.request_ticks()

    def end(self) -> None:
        self._has_ended = True
        self.around.stop_serving()
        self.copy.end_epoch()
        for node in list(self._sessions):
            self.end_session(node)

    def may_speak(self) -> bool:
        """Not before the fence and the marker are durable.

        Otherwise it could crash, follow the old leader again, and have its own delayed messages
        erase what that one has confirmed since.
        """
        return self._synced >= self._floor

    def counted(self) -> dict[int, str]:
        """The copies that a commit needs. A change that is under way may or may not happen."""
        group, proposal = self.replica.group, self.replica.proposal
        return group.in_sync if proposal is None else group.in_sync | proposal.in_sync

    def synced_on(self, copy_id: int, node: str) -> int:
        if copy_id == self.copy.id:
            return self._synced
        session = self._sessions.get(node)
        return session.acked if session is not None and session.copy_id == copy_id else -1

    def has_caught_up(self, session: FollowerSession) -> bool:
        """The marker vouches for what earlier epochs have committed."""
        return session.acked >= max(self.commit, self._floor)

    def hand_over(self, successor: str) -> None:
        """Stop serving, commit what there is, and name the successor as the next epoch's leader."""
        if self._successor is None:
            self._successor, self._yielding_since = successor, self.around.now()
            self.is_serving = False
            self.around.stop_serving()
            self.around.request_ticks()
            self.copy.between_entries(self._on_last_entry)

    def can_hand_over_to(self, node: str) -> bool:
        session = self._sessions.get(node)
        return (
            session is not None
            and session.copy_id in self.replica.group.in_sync
            and self.around.boot_id_of(node) != ""
            and session.acked >= self._floor
            and self.around.may_lead(node)
        )

    def greet(self, node: str) -> None:
        if node in self._sessions:
            self._sessions[node].greet()

    def receive(self, node: str, message: FromFollower) -> None:
        session = self._sessions.get(node)
        if session is None or (message.epoch, message.session) != (self.epoch, session.number):
            return
        if isinstance(message, Ack):
            session.on_ack(message)
            self._failing_since.pop(node, None)
            self.advance()
            if session.copy_id not in self.replica.group.in_sync or self._successor is not None:
                self.review()
        elif isinstance(message, Ready):
            session.on_ready(message)
        elif isinstance(message, Took):
            session.on_took()
        else:
            now = self.around.now()
            failing = now - self._failing_since.setdefault(node, now)
            self._retry_at[node] = now + min(failing, self.replica.timing.follower) / 2
            self.end_session(node)

    def end_session(self, node: str) -> None:
        session = self._sessions.pop(node, None)
        if session is not None:
            session.end()
        self.around.request_ticks()

    def advance(self) -> None:
        group = self.replica.group
        commit = min([self.synced_on(*copy) for copy in self.counted().items()])
        for session in self._sessions.values():
            # Under steady load, a copy that no commit waits for would never have the latest one.
            if session.keeps_pace and session.acked < commit:
                commit = session.acked
        if commit <= self.commit or commit < self._floor or len(group.in_sync) < group.minimum:
            return
        is_first, self.commit = self.commit < 0, commit
        self.replica.commit = commit
        self._waiting_since = self.around.now() if commit < self._appended else None
        self.copy.commit(commit)
        if is_first and self._successor is None and not self._has_ended:
            self.is_serving = True
            self.around.serve(self.copy)

    def is_at_rest(self) -> bool:
        """Whether nothing will change with time alone."""
        group = self.replica.group
        reachable = [node for node in self._followers(group) if self.around.is_up(node)]
        return (
            self._waiting_since is None
            and self._successor is None
            and all(node in self._sessions for node in reachable)
            and not any(session.owes_progress() for session in self._sessions.values())
        )

    def review(self) -> None:
        """Do whatever the group's state, the links and the time call for."""
        if self.may_speak() and not self._has_ended:
            self._review_sessions()
            self.advance()
        if self.replica.proposal is None and not self._has_ended:
            self._review_group()

    def _review_group(self) -> None:
        replica = self.replica
        shape = self.around.shape(replica.group)
        group = self._next_group(shape) if self.may_speak() else replica.group
        if group != replica.group:
            replica.propose(group)
        elif self._is_stuck():
            replica.resign()
        elif self._successor is not None:
            self._try_to_hand_over(self._successor)
        elif self.around.node not in shape.nodes and is_complete(
            group.in_sync, shape, self.around.is_up
        ):
            for node in [node for node in shape.nodes if self.can_hand_over_to(node)][:1]:
                self.hand_over(node)

    def _is_stuck(self) -> bool:
        """Not while a copy that could end the wait is being filled, however long that takes."""
        since = self._waiting_since
        if since is None or self.around.now() - since <= self.replica.timing.resign:
            return False
        return not any(
            session.copy_id is not None
            and session.owes_progress()
            and not self._is_stalled(session)
            for session in self._sessions.values()
        )

    def _on_appended(self, index: int, operations: Operations) -> None:
        self._appended = index
        if self._waiting_since is None:
            self._waiting_since = self.around.now()
            self.around.request_ticks()
        for session in self._sessions.values():
            session.send_entry(index, operations)
        self.copy.sync(partial(self._on_synced, index))

    def _on_synced(self, index: int) -> None:
        if self._has_ended:
            return
        could_speak, self._synced = self.may_speak(), max(self._synced, index)
        self.advance()
        if not could_speak or self._successor is not None:
            self.review()

    def _followers(self, group: ReplicaGroup) -> list[str]:
        return [node for node in group.nodes if node != self.around.node]

    def _is_stalled(self, session: FollowerSession) -> bool:
        """A node that stores for other queues may only have a long line to work through."""
        now, patience = self.around.now(), self.replica.timing.follower
        is_busy = now - self.throttle.progress_at[session.node] <= patience
        if is_busy and session.copy_id is not None:
            patience *= _PATIENCE_WHILE_BUSY
        return session.owes_progress() and now - session.progress_at > patience

    def _review_sessions(self) -> None:
        followers, counted = self._followers(self.replica.group), self.counted()
        for node, session in list(self._sessions.items()):
            # One that holds up no commit could fall behind without end.
            is_loose = session.copy_id is not None and session.copy_id not in counted
            is_behind = self._is_stalled(session) or self.around.is_overloaded(node)
            is_streaming = session.sent is not None
            if node not in followers or (
                is_loose and (is_behind if is_streaming else session.is_deferring)
            ):
                self.end_session(node)
        for node in followers:
            is_due = self.around.now() >= self._retry_at.get(node, 0)
            is_free = is_due and node not in self._sessions and self.around.is_up(node)
            if is_free and (node in counted.values() or not self.around.is_overloaded(node)):
                self._session_count += 1
                self._sessions[node] = FollowerSession(self, node, self._session_count)

    def _next_group(self, shape: TargetPlacement) -> ReplicaGroup:
        caught_up = {
            session.copy_id: node
            for node, session in self._sessions.items()
            if session.copy_id is not None
            and self.has_caught_up(session)
            and not self._is_stalled(session)
        }
        return next_group(self.replica.group, shape, caught_up, self._lags, self.around.is_up)

    def _lags(self, copy_id: int, node: str) -> bool:
        if copy_id == self.copy.id:
            return False
        session, now = self._sessions.get(node), self.around.now()
        if session is None or session.copy_id not in (None, copy_id):
            return True
        # One that keeps giving up, as on a full disk, has no session old enough to have stalled.
        failing = now - self._failing_since.get(node, now)
        return self._is_stalled(session) or failing > self.replica.timing.follower

    def _on_last_entry(self) -> None:
        self._has_last_entry = True
        self.review()

    def _try_to_hand_over(self, successor: str) -> None:
        """If the successor does not keep up, this node takes the next epoch itself."""
        is_committed = self._has_last_entry and self.commit >= self.copy.index
        if self.around.now() - self._yielding_since > self.replica.timing.follower:
            successor = self.around.node
        elif not is_committed or not self.can_hand_over_to(successor):
            return
        self.replica.propose_epoch(successor, self.copy, self.replica.group.in_sync)
