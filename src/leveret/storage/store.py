"""The node's storage, put together."""

from __future__ import annotations

from collections.abc import Callable
from random import Random
from typing import Final, final

from mypy_extensions import i64

from leveret.runtime.future import Future, do_nothing
from leveret.runtime.scheduler import Procedure, Scheduler, Timer
from leveret.storage.bodies import BodyFiles
from leveret.storage.catalog.database import Catalog
from leveret.storage.checkpoint import Checkpointer
from leveret.storage.disk import Disk
from leveret.storage.disk_space import DiskSpace
from leveret.storage.file_remover import FileRemover
from leveret.storage.journal.journal import Journal
from leveret.storage.journal.writer import JournalWriter
from leveret.storage.limits import StorageLimits
from leveret.storage.queue.backlog import Backlog
from leveret.storage.queue.memory import MemoryBudget
from leveret.storage.reader import DiskReader
from leveret.storage.recovery import Recovery
from leveret.storage.replica.sharing import MessageSharing
from leveret.storage.segments.compaction import Compaction
from leveret.storage.segments.segment_list import SegmentList

_TICK_MS: Final = 1000


@final
class Store:
    def __init__(
        self, scheduler: Scheduler, disk: Disk, limits: StorageLimits, random: Random
    ) -> None:
        self.scheduler = scheduler
        self.disk = disk
        self.limits = limits
        self._random = random
        # Called whenever `is_congested` or `space.low` may have changed.
        self.on_pressure: Callable[[], None] = do_nothing
        self.backlogs: dict[int, Backlog] = {}
        self.segment_lists: dict[SegmentList, None] = {}  # Those that have segments.
        self.segment_count: i64 = 0
        self.uncommitted_bytes: i64 = 0  # Of the replicated queues that this node leads.
        self.catalog = Catalog(disk)
        self.space = DiskSpace(scheduler, disk, limits, self._reassess)
        self.journal = Journal(scheduler, disk, self.space, limits, self._reassess)
        self.writer = JournalWriter(scheduler, self.journal)
        self.sharing = MessageSharing(self.journal)
        self.file_remover = FileRemover(scheduler, disk, self.space, self.journal)
        self.bodies = BodyFiles(disk, self.space, self.file_remover, random)
        self.reader = DiskReader(scheduler, disk)
        self.memory = MemoryBudget(scheduler, limits.message_memory_bytes, self._reassess)
        self.checkpointer = Checkpointer(self)
        self.compaction = Compaction(limits, self.space)
        self._journal_offset_max: i64 = 0
        self._offset_at_tick: i64 = 0
        self._checking_space = self._compacting = Future(True)
        self._ticker = Timer(scheduler, self._tick, steady=True)

    def recover(self) -> dict[str, bytes]:
        """Open what is stored, and return the definitions. Blocks."""
        recovery = Recovery(self)
        recovery.run()
        self._reassess()
        self._tick()
        return recovery.definitions

    def stop(self) -> Future:
        """Make a last checkpoint. Nothing may change after this call."""
        self.space.stopping = True
        self._ticker.cancel()
        return self.scheduler.spawn(self._stop())

    def close(self) -> None:
        """Release the files, once no job is running."""
        self.journal.close()
        self.catalog.close()

    def new_id(self) -> i64:
        return self._random.getrandbits(62)

    def backlog(self, queue_id: i64, durable: bool) -> Backlog:
        """The queue's recovered messages, or an empty backlog."""
        backlog = self.backlogs.get(queue_id)
        if backlog is None:
            backlog = self.backlogs[queue_id] = Backlog(self, queue_id, durable)
            backlog.log = self.writer if durable else None
        return backlog

    def define(self, key: str, value: bytes | None, is_new: bool = False) -> None:
        """Set or remove a definition, in order with the queues' own entries."""
        self.writer.define(key, value)
        self.checkpointer.define(key, value, is_new)

    def next_checkpoint(self) -> Procedure:
        """Ends after a checkpoint that has begun since. While stopping, the last one must do."""
        yield self.checkpointer.running
        if not self.space.stopping:
            yield self.checkpointer.start()

    def is_congested(self) -> bool:
        """Whether the disk has fallen so far behind that new messages should wait."""
        return (
            self.memory.used > self.memory.ceiling
            or self.journal.end_offset() > self._journal_offset_max
        )

    def is_far_behind(self) -> bool:
        """Whether what nothing makes wait, such as a copy that catches up, must be turned away."""
        unsynced = self.journal.end_offset() - self.journal.synced_offset
        return (
            unsynced > 2 * self.limits.unsynced_bytes_max
            or self.memory.used > 2 * self.memory.ceiling
        )

    def _reassess(self) -> None:
        limits, journal, checkpoints = self.limits, self.journal, self.checkpointer
        checkpoint_bytes: i64 = limits.checkpoint_bytes
        self._journal_offset_max = min(
            journal.synced_offset + limits.unsynced_bytes_max,
            checkpoints.journal_start + 3 * checkpoint_bytes,
        )
        if journal.sealed_offset - checkpoints.journal_start >= checkpoint_bytes:
            self._checkpoint()
        self.on_pressure()

    def _checkpoint(self) -> None:
        if self.checkpointer.running.done and not self.space.stopping:
            self.checkpointer.start().then(self._reassess)

    def _tick(self) -> None:
        self._ticker.set(self.scheduler.now_ms + _TICK_MS)
        if self._checking_space.done:
            self._checking_space = self.scheduler.spawn(self.space.check())
        if self._compacting.done:
            self._compacting = self.scheduler.spawn(self.compaction.run())
        offset = self.journal.sealed_offset
        size = max(offset, self.journal.padded_offset) - self.checkpointer.journal_start
        is_quiet = offset - self._offset_at_tick < self.limits.idle_checkpoint_bytes // 8
        self._offset_at_tick = offset
        if is_quiet or self.space.is_low:
            self.checkpointer.drop_spare_journal()
        if self.checkpointer.frees_files() or (
            is_quiet and size >= self.limits.idle_checkpoint_bytes
        ):
            self._checkpoint()

    def _stop(self) -> Procedure:
        yield self._compacting
        yield self._checking_space
        yield self.checkpointer.running
        yield self.checkpointer.start(True)
        yield None  # For the garbage to be collected.
        yield self.file_remover.removing
