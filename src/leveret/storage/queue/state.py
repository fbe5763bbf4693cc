"""What the subqueues of a queue share: its counts, its log, and the node's resources.

Each change to a durable subqueue is one operation of its queue's log, and takes the next index.
The operation goes to the node's journal, and from a leader to the other replicas too.
"""

from abc import abstractmethod
from collections.abc import Callable
from typing import final

from mypy_extensions import i32, i64

from leveret.message.message import BodyFile, Message
from leveret.runtime.future import Future, do_nothing
from leveret.runtime.scheduler import Scheduler
from leveret.storage.bodies import BodyFiles
from leveret.storage.entry import QueueEntry, SubqueueBase
from leveret.storage.journal.journal import Journal
from leveret.storage.journal.operations import Operation
from leveret.storage.journal.writer import JournalWriter
from leveret.storage.queue.memory import MemoryBudget
from leveret.storage.reader import DiskReader
from leveret.storage.segments.files import SegmentFiles
from leveret.storage.segments.reader import ReadStatus


@final
class QueueResources:
    """The parts of a node's storage that every queue uses."""

    def __init__(
        self,
        *,
        scheduler: Scheduler,
        journal: Journal,
        memory: MemoryBudget,
        bodies: BodyFiles,
        segment_files: SegmentFiles,
        reader: DiskReader,
    ) -> None:
        self.scheduler = scheduler
        self.journal = journal
        self.writer = JournalWriter(scheduler, journal)
        self.memory = memory
        self.bodies = bodies
        self.segment_files = segment_files
        self.limits = segment_files.limits
        self.reader = reader
        self.operation = Operation()  # Reused for every operation that is logged.
        self.dirty_subqueues: list[SubqueueBase] = []  # For the next checkpoint.
        self.uncommitted_bytes: i64 = 0  # Of all the replicated queues that this node leads.
        self.on_backlog_dropped: Callable[[int], None] | None = None  # Given its id.


class Replicator:
    """Sends a leader's log to the other replicas. `LogReplicator` is the implementation.

    The operations of one journal batch form one log entry, which commits as a whole.
    """

    def __init__(self) -> None:
        self.on_commit: Callable[[], None] = do_nothing

    @abstractmethod
    def append(self, subqueue: SubqueueBase, operation: Operation, message: Message | None) -> None:
        """Add an operation to the open log entry. Only an ENQUEUE has a message."""

    @abstractmethod
    def append_history(self, operation: bytes, file: BodyFile | None) -> None:
        """Add a change of the queue's history to the open log entry, with its body file."""

    @abstractmethod
    def committed(self) -> Future:
        """Return a future that is done when all operations so far are committed."""

    @abstractmethod
    def barrier(self) -> Future:
        """Return the commit of an entry sent after this call, which proves leadership."""

    @abstractmethod
    def holds_leader_lease(self) -> bool:
        """Return whether no other replica can be delivering. If not, ask again at `on_commit`."""

    @abstractmethod
    def has_committed(self, subqueue: SubqueueBase) -> bool:
        """Return whether all operations on a subqueue are committed."""

    @abstractmethod
    def is_behind(self) -> bool:
        """Return whether so much is uncommitted that publishers should wait."""

    @abstractmethod
    def between_log_entries(self, call: Callable[[], None]) -> None:
        """Call `call` as soon as no log entry is open."""

    @abstractmethod
    def commit(self, index: i64) -> None:
        """Record that the log is committed up to `index`."""

    @abstractmethod
    def stop(self, error: Exception) -> None:
        """Stop leading, and fail every uncommitted entry with `error`."""


class BacklogState(ReadStatus):
    """The base class of `Backlog`: the part that its subqueues use."""

    def __init__(self, resources: QueueResources, queue_id: i64, *, durable: bool) -> None:
        super().__init__()
        self.resources = resources
        self.id = queue_id
        self.durable = durable
        self.is_journaled = durable  # False also while the journal is replayed.
        self.is_replica = False  # A replica treats transient messages as durable.
        self.replicator: Replicator | None = None  # Set while this replica is the leader.
        self.keeps_delivered = False  # A taken message will be needed again when it is removed.
        self.index: i64 = 0  # Of the last operation in the queue's log.
        # The totals of the subqueues that consumers are served from.
        self.ready: i64 = 0
        self.ready_bytes: i64 = 0

    def log_enqueue(self, entry: QueueEntry, message: Message, arrived_ms: i64) -> None:
        subqueue, operation = entry.subqueue, self.resources.operation
        operation.arrived_ms = arrived_ms
        operation.set_enqueue(subqueue.key, entry.position, entry.deadline_ms, entry.deliveries)
        self._log(subqueue, operation, message)

    def log_removal(self, subqueue: SubqueueBase, first: i64, end: i64, durable_bytes: i64) -> None:
        """Log that the positions from `first` up to `end` are gone, leaving `durable_bytes`."""
        operation = self.resources.operation
        operation.set_removal(subqueue.key, first, end, durable_bytes)
        self._log(subqueue, operation, None)

    def log_deliveries(self, subqueue: SubqueueBase, position: i64, deliveries: i32) -> None:
        operation = self.resources.operation
        operation.set_deliver(subqueue.key, position, deliveries)
        self._log(subqueue, operation, None)

    def _log(self, subqueue: SubqueueBase, operation: Operation, message: Message | None) -> None:
        if not self.is_journaled:
            return
        writer, replicator = self.resources.writer, self.replicator
        try:
            if message is not None:
                writer.set_arrival(operation.arrived_ms)
                writer.add_message(message)
            if not writer.merge_removal(subqueue, operation):
                self.index += 1
                subqueue.mark_dirty()
                writer.append(self.id, self.index, subqueue, operation)
            if replicator is not None:
                replicator.append(subqueue, operation, message)
        except BaseException as error:
            # Half an operation must never reach the disk, even if the caller swallows the error.
            self.resources.scheduler.fail(error)
            raise
