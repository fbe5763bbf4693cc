"""Gathers a leading copy's changes into one entry for each journal batch, and awaits its commit."""

from collections import deque
from collections.abc import Callable
from typing import Final, final

from mypy_extensions import i64

from leveret.message.message import Message
from leveret.runtime.future import Future, do_nothing
from leveret.runtime.scheduler import NEVER
from leveret.storage.entry import QueueEntry
from leveret.storage.queue.backlog import Backlog
from leveret.storage.queue.subqueue import Subqueue
from leveret.storage.replica.leader_lease import LeaderLease
from leveret.storage.replica.operations import (
    NOT_SHARED,
    OperationWriter,
    SharedMessages,
    record_index,
)
from leveret.storage.replica.sharing import SharedMessagePool

# What may be uncommitted before publishers wait. A queue always has its share.
_QUEUE_BYTES_MAX: Final = 16 << 20
_NODE_BYTES_MAX: Final = 64 << 20
_SHARE_BYTES: Final = 16 << 10


@final
class _Uncommitted:
    def __init__(self) -> None:
        self.index: i64 = 0
        self.size: i64 = 0
        self.sent_ms: i64 = 0
        self.expected_ms: i64 = 0  # How long the last commit before it took.
        self.ends: dict[Subqueue, int] = {}  # Of the subqueues that it has changed.
        self.committed = Future()


@final
class LogReplicator:
    def __init__(
        self, backlog: Backlog, ship: Callable[[int, OperationWriter, SharedMessages | None], None]
    ) -> None:
        self._backlog = backlog
        self._store = backlog.store
        self._ship = ship
        self.on_commit: Callable[[], None] = do_nothing
        self._lease = LeaderLease(
            self._store.scheduler, backlog.last_followed_ms, self._tell_of_commit
        )
        self._writer = OperationWriter()
        self._pool: SharedMessagePool | None = None  # Of the open entry.
        self._open: _Uncommitted | None = None
        self._sealed: deque[_Uncommitted] = deque()
        self._bytes: i64 = 0
        self._recent_subqueue: Subqueue | None = None
        self._awaiting_seal: list[Callable[[], None]] = []
        # The last operation, if it is a settle that the next position can extend.
        self._run_subqueue: Subqueue | None = None
        self._run_first: i64 = 0
        self._run_end: i64 = 0
        self._run_offset: i64 = 0
        backlog.replicator = self
        for subqueue in backlog.subqueues.values():
            subqueue.committed_until = subqueue.next_position

    def enqueue(self, entry: QueueEntry, message: Message) -> None:
        subqueue = entry.subqueue
        self._begin(subqueue)
        shared_at: i64 = NOT_SHARED
        if self._pool is not None:
            shared_at = self._pool.offset_of(message)
        self._writer.enqueue(
            subqueue.key, entry.position, entry.deadline_ms, entry.deliveries, message, shared_at
        )
        if message.file is not None:
            self._store.bodies.retain(message.file)  # It may be settled before it is shipped.

    def deliver(self, entry: QueueEntry) -> None:
        self._begin(entry.subqueue)
        self._writer.deliver(entry.subqueue.key, entry.position, entry.deliveries)

    def settle(self, subqueue: Subqueue, first: i64, end: i64) -> None:
        if subqueue is self._run_subqueue and first == self._run_end:
            self._writer.out.truncate(self._run_offset)
            first = self._run_first
        self._begin(subqueue)
        self._run_offset = len(self._writer.out)
        self._writer.settle(subqueue.key, first, end, subqueue.durable_bytes)
        self._run_subqueue, self._run_first, self._run_end = subqueue, first, end

    def committed(self) -> Future:
        if self._open is not None:
            return self._open.committed
        return self._sealed[-1].committed if self._sealed else Future(True)

    def barrier(self) -> Future:
        """Return the commit of an entry sent after this call, which proves that this copy leads."""
        if self._open is None:
            record_index(self._backlog, self._backlog.index + 1)
        return self.committed()

    def holds_lease(self) -> bool:
        """Whether no other copy can be delivering. If not, `on_commit` says when to ask again."""
        if not self._lease.has_lapsed():
            return self._lease.has_begun()
        if not self._sealed:
            self.barrier()
        return False

    def has_committed(self, subqueue: Subqueue) -> bool:
        return not any(subqueue in entry.ends for entry in self._uncommitted())

    def is_behind(self) -> bool:
        if self._store.uncommitted_bytes > _NODE_BYTES_MAX:
            # With the open entry, or each of many queues would take a message of any size.
            return self._bytes + self._writer.size() > _SHARE_BYTES
        return self._bytes > _QUEUE_BYTES_MAX

    def between_entries(self, call: Callable[[], None]) -> None:
        if self._open is None:
            call()
        else:
            self._awaiting_seal.append(call)

    def commit(self, index: i64) -> None:
        while self._sealed and self._sealed[0].index <= index:
            entry = self._sealed.popleft()
            self._count(-entry.size)
            for subqueue, end in entry.ends.items():
                subqueue.committed_until = end
            self._lease.renew(entry.sent_ms, entry.expected_ms)
            entry.committed.resolve()
        self.on_commit()

    def stop(self, failure: Exception) -> None:
        """Whoever waits for a commit is told that."""
        self._backlog.replicator, self.on_commit = None, do_nothing
        for subqueue in self._backlog.subqueues.values():
            subqueue.committed_until = NEVER
        self._backlog.clear_position_floor()
        self._lease.stop()
        entries = self._uncommitted()
        self._sealed.clear()
        self._open = None
        self._count(-self._bytes)
        self._reset_writer()
        for entry in entries:
            entry.committed.fail(failure)

    def _tell_of_commit(self) -> None:
        self.on_commit()

    def _uncommitted(self) -> list[_Uncommitted]:
        return [*self._sealed] if self._open is None else [*self._sealed, self._open]

    def _begin(self, subqueue: Subqueue) -> None:
        self._run_subqueue = None
        if self._open is None:
            self._open, self._recent_subqueue = _Uncommitted(), None
            self._pool = self._store.sharing.join()
            self._store.journal.when_sealed(self._seal)
        if subqueue is not self._recent_subqueue:
            self._recent_subqueue, self._open.ends[subqueue] = subqueue, 0

    def _seal(self) -> None:
        entry, self._open = self._open, None
        if entry is None:
            return
        pool = self._pool if self._writer.has_shared else None
        entry.index = self._backlog.index
        entry.size = self._writer.size()
        entry.sent_ms, entry.expected_ms = self._store.scheduler.now_ms, self._lease.commit_ms
        for subqueue in entry.ends:
            entry.ends[subqueue] = subqueue.next_position
        self._sealed.append(entry)
        self._count(entry.size)
        self._run_subqueue = None
        self._ship(entry.index, self._writer, None if pool is None else pool.seal())
        self._reset_writer()
        calls, self._awaiting_seal = self._awaiting_seal, []
        for call in calls:
            call()

    def _reset_writer(self) -> None:
        for file in self._writer.files:
            self._store.bodies.release(file)
        self._writer, self._pool = OperationWriter(), None

    def _count(self, size: i64) -> None:
        self._bytes += size
        self._store.uncommitted_bytes += size
