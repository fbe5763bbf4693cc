"""The node's storage, put together."""

from __future__ import annotations

from collections.abc import Callable
from random import Random
from typing import Final, final

from mypy_extensions import i64

from leveret.runtime.pending import Pending, do_nothing
from leveret.runtime.scheduler import Procedure, Scheduler, Timer
from leveret.storage.backlog import Backlog
from leveret.storage.bodies import Bodies
from leveret.storage.catalog import Catalog
from leveret.storage.checkpoint import Checkpoints
from leveret.storage.compaction import Compaction
from leveret.storage.disk import Disk
from leveret.storage.garbage import Garbage
from leveret.storage.journal import Journal
from leveret.storage.limits import StorageLimits
from leveret.storage.log import Log
from leveret.storage.memory import Memory
from leveret.storage.reader import Reader
from leveret.storage.recovery import Recovery
from leveret.storage.sharing import Sharing
from leveret.storage.shelf import Shelf
from leveret.storage.space import Space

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
        self.shelves: dict[Shelf, None] = {}  # Those that have segments.
        self.segment_count: i64 = 0
        self.uncommitted_bytes: i64 = 0  # Of the replicated queues that this node leads.
        self.catalog = Catalog(disk)
        self.space = Space(scheduler, disk, limits, self._reassess)
        self.journal = Journal(scheduler, disk, self.space, limits, self._reassess)
        self.log = Log(scheduler, self.journal)
        self.sharing = Sharing(self.journal)
        self.garbage = Garbage(scheduler, disk, self.space, self.journal)
        self.bodies = Bodies(disk, self.space, self.garbage, random)
        self.reader = Reader(scheduler, disk)
        self.memory = Memory(scheduler, limits.message_memory_bytes, self._reassess)
        self.checkpoints = Checkpoints(self)
        self.compaction = Compaction(limits, self.space)
        self._journal_offset_max: i64 = 0
        self._offset_at_tick: i64 = 0
        self._checking_space = self._compacting = Pending(True)
        self._ticker = Timer(scheduler, self._tick, steady=True)

    def recover(self) -> dict[str, bytes]:
        """Open what is stored, and return the definitions. Blocks."""
        recovery = Recovery(self)
        recovery.run()
        self._reassess()
        self._tick()
        return recovery.definitions

    def stop(self) -> Pending:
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
            backlog.log = self.log if durable else None
        return backlog

    def define(self, key: str, value: bytes | None, is_new: bool = False) -> None:
        """Set or remove a definition, in order with the queues' own entries."""
        self.log.define(key, value)
        self.checkpoints.define(key, value, is_new)

    def checkpoint_afresh(self) -> Procedure:
        """Ends after a checkpoint that has begun since. While stopping, the last one must do."""
        yield self.checkpoints.running
        if not self.space.stopping:
            yield self.checkpoints.start()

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
        limits, journal, checkpoints = self.limits, self.journal, self.checkpoints
        checkpoint_bytes: i64 = limits.checkpoint_bytes
        self._journal_offset_max = min(
            journal.synced_offset + limits.unsynced_bytes_max,
            checkpoints.journal_start + 3 * checkpoint_bytes,
        )
        if journal.sealed_offset - checkpoints.journal_start >= checkpoint_bytes:
            self._checkpoint()
        self.on_pressure()

    def _checkpoint(self) -> None:
        if self.checkpoints.running.done and not self.space.stopping:
            self.checkpoints.start().then(self._reassess)

    def _tick(self) -> None:
        self._ticker.set(self.scheduler.now_ms + _TICK_MS)
        if self._checking_space.done:
            self._checking_space = self.scheduler.spawn(self.space.check())
        if self._compacting.done:
            self._compacting = self.scheduler.spawn(self.compaction.run())
        offset = self.journal.sealed_offset
        size = max(offset, self.journal.padded_offset) - self.checkpoints.journal_start
        is_quiet = offset - self._offset_at_tick < self.limits.idle_checkpoint_bytes // 8
        self._offset_at_tick = offset
        if is_quiet or self.space.low:
            self.checkpoints.drop_spare_journal()
        if self.checkpoints.frees_files() or (
            is_quiet and size >= self.limits.idle_checkpoint_bytes
        ):
            self._checkpoint()

    def _stop(self) -> Procedure:
        yield self._compacting
        yield self._checking_space
        yield self.checkpoints.running
        yield self.checkpoints.start(True)
        yield None  # For the garbage to be collected.
        yield self.garbage.removing
