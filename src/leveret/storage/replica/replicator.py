"""A leader's log entries, from their first operation until they are committed.

Invariant: the queue's operations in one journal batch form one log entry, so a follower applies the
same atomic steps as the leader. A message is delivered only once its entry is committed.
"""

from collections import deque
from collections.abc import Callable
from typing import Final, final

from mypy_extensions import i64

from leveret.message.message import BodyFile, Message
from leveret.runtime.future import Future, do_nothing
from leveret.runtime.scheduler import NEVER
from leveret.storage.entry import SubqueueBase
from leveret.storage.journal.operations import REMOVE, Operation
from leveret.storage.queue.backlog import Backlog
from leveret.storage.queue.state import QueueResources, Replicator
from leveret.storage.replica.leader_lease import LeaderLease
from leveret.storage.replica.operations import (
    NOT_SHARED,
    OperationWriter,
    SharedMessages,
    journal_log_index,
)
from leveret.storage.replica.sharing import MessageSharing, SharedMessagePool

# How much may be uncommitted before publishers wait. Past the node's limit, a queue keeps a share.
_QUEUE_BYTES_MAX: Final = 16 << 20
_NODE_BYTES_MAX: Final = 64 << 20
_SHARE_BYTES: Final = 16 << 10


def is_too_much_uncommitted(resources: QueueResources, sealed_bytes: i64, open_bytes: i64) -> bool:
    """Return whether a leader's publishers must wait for its uncommitted entries."""
    if resources.uncommitted_bytes > _NODE_BYTES_MAX:
        # The open entry counts, or each of many queues would take a message of any size.
        return sealed_bytes + open_bytes > _SHARE_BYTES
    return sealed_bytes > _QUEUE_BYTES_MAX


@final
class _LogEntry:
    """What the leader remembers of an uncommitted entry."""

    def __init__(self) -> None:
        self.index: i64 = 0
        self.size: i64 = 0
        self.sent_ms: i64 = 0
        self.expected_ms: i64 = 0  # How long its commit should take, judging by the last one.
        self.ends: dict[SubqueueBase, int] = {}  # The next position of each changed subqueue.
        self.committed = Future()


@final
class LogReplicator(Replicator):
    """Gathers a leader's operations into log entries, and passes each sealed one to `send`."""

    def __init__(
        self,
        backlog: Backlog,
        sharing: MessageSharing,
        send: Callable[[int, OperationWriter, SharedMessages | None], None],
    ) -> None:
        super().__init__()
        self._backlog = backlog
        self._resources = backlog.resources
        self._sharing = sharing
        self._send = send
        self._sealed: deque[_LogEntry] = deque()
        self._sealed_bytes: i64 = 0
        self._awaiting_seal: list[Callable[[], None]] = []
        self._is_paused = False
        # The open entry.
        self._open: _LogEntry | None = None
        self._writer = OperationWriter()
        self._pool: SharedMessagePool | None = None
        self._last_subqueue: SubqueueBase | None = None
        # The range of the last operation, if that is a REMOVE. Otherwise the end is -1.
        self._removed_first: i64 = 0
        self._removed_end: i64 = -1
        scheduler = backlog.resources.scheduler
        self._lease = LeaderLease(scheduler, backlog.last_followed_ms, self._on_lease_begun)
        backlog.replicator = self
        for subqueue in backlog.subqueues.values():
            subqueue.committed_until = subqueue.next_position

    def append(self, subqueue: SubqueueBase, operation: Operation, message: Message | None) -> None:
        removed_end, self._removed_end = self._removed_end, -1
        if self._open is None:
            self._open, self._last_subqueue = _LogEntry(), None
            self._pool = self._sharing.pool_of_open_batch()
            self._resources.journal.when_sealed(self._seal)
        if subqueue is not self._last_subqueue:
            self._last_subqueue, self._open.ends[subqueue], removed_end = subqueue, 0, -1
        if message is not None:
            self._add_enqueue(operation, message)
        elif operation.code != REMOVE:
            self._writer.add(operation)
        elif operation.position == removed_end:
            operation.rewrite_removal(self._writer.out, self._removed_first)
            self._removed_end = operation.end
        else:
            self._writer.add(operation)
            self._removed_first, self._removed_end = operation.position, operation.end

    def append_history(self, operation: bytes, file: BodyFile | None) -> None:
        self.barrier()  # An entry needs an index of its own.
        self._removed_end = -1
        self._writer.add_history(operation, file)
        if file is not None:
            self._resources.bodies.retain(file)

    def committed(self) -> Future:
        if self._open is not None:
            return self._open.committed
        return self._sealed[-1].committed if self._sealed else Future(done=True)

    def barrier(self) -> Future:
        if self._open is None:
            journal_log_index(self._backlog, self._backlog.index + 1)
        return self.committed()

    def holds_leader_lease(self) -> bool:
        if not self._lease.has_expired():
            return self._lease.has_begun() and not self._is_paused
        if not self._sealed and not self._is_paused:
            self.barrier()  # Its commit renews the lease.
        return False

    def set_paused(self, *, is_paused: bool) -> None:
        """Act as if the lease had expired: take publishes and acks, but deliver nothing."""
        self._is_paused = is_paused
        self.on_commit()

    def has_committed(self, subqueue: SubqueueBase) -> bool:
        return not any(subqueue in entry.ends for entry in self._uncommitted())

    def is_behind(self) -> bool:
        return is_too_much_uncommitted(self._resources, self._sealed_bytes, self._writer.size())

    def between_log_entries(self, call: Callable[[], None]) -> None:
        if self._open is None:
            call()
        else:
            self._awaiting_seal.append(call)

    def commit(self, index: i64) -> None:
        while self._sealed and self._sealed[0].index <= index:
            entry = self._sealed.popleft()
            self._count_bytes(-entry.size)
            for subqueue, end in entry.ends.items():
                subqueue.committed_until = end
            self._lease.renew(entry.sent_ms, entry.expected_ms)
            entry.committed.resolve()
        self.on_commit()

    def stop(self, error: Exception) -> None:
        self._backlog.replicator, self.on_commit = None, do_nothing
        for subqueue in self._backlog.subqueues.values():
            subqueue.committed_until = NEVER
        self._backlog.clear_position_floor()
        self._lease.stop()
        entries = self._uncommitted()
        self._sealed.clear()
        self._open = None
        self._count_bytes(-self._sealed_bytes)
        self._reset_writer()
        for entry in entries:
            entry.committed.fail(error)

    def _on_lease_begun(self) -> None:
        self.on_commit()

    def _uncommitted(self) -> list[_LogEntry]:
        return [*self._sealed] if self._open is None else [*self._sealed, self._open]

    def _add_enqueue(self, operation: Operation, message: Message) -> None:
        shared_at: i64 = NOT_SHARED
        if self._pool is not None:
            shared_at = self._pool.offset_of(message)
        self._writer.add_enqueue(operation, message, shared_at)
        if message.file is not None:  # The message may be removed before the entry is sent.
            self._resources.bodies.retain(message.file)

    def _seal(self) -> None:
        entry, self._open = self._open, None
        if entry is None:
            return
        pool = self._pool if self._writer.has_shared else None
        entry.index = self._backlog.index
        entry.size = self._writer.size()
        entry.sent_ms, entry.expected_ms = self._resources.scheduler.now_ms, self._lease.commit_ms
        for subqueue in entry.ends:
            entry.ends[subqueue] = subqueue.next_position
        self._sealed.append(entry)
        self._count_bytes(entry.size)
        self._send(entry.index, self._writer, None if pool is None else pool.seal())
        self._reset_writer()
        calls, self._awaiting_seal = self._awaiting_seal, []
        for call in calls:
            call()

    def _reset_writer(self) -> None:
        for file in self._writer.files:
            self._resources.bodies.release(file)
        self._writer, self._pool = OperationWriter(), None

    def _count_bytes(self, size: i64) -> None:
        self._sealed_bytes += size
        self._resources.uncommitted_bytes += size
