"""Checkpoints, which free the journal.

Recovery starts from the catalog and replays the journal from `journal_start`. A checkpoint moves
that point forward, in this order:

1. Start a new journal file. The definitions are taken as of this moment.
2. For each subqueue that changed, a few per turn: store its live messages, and take its rows with
   the index of the queue's log. Replay skips the subqueue's entries up to that index.
3. Wait until the journal is durable past the last of those moments. So replay completes any
   batch of which the rows hold a part.
4. Sync the segments, then commit the rows, then remove the old journal files. While the journal
   fills up quickly, one of them is kept as the next checkpoint's new file.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Final, final

from mypy_extensions import i64

from leveret.runtime.future import Future
from leveret.runtime.scheduler import Procedure
from leveret.storage.catalog.database import Changes
from leveret.storage.catalog.rows import (
    DEFINITION_PREFIX,
    STATE_KEY,
    SegmentRow,
    StateRow,
    SubqueueRow,
    encode,
    segment_row_key,
    subqueue_row_key,
)
from leveret.storage.disk import Disk
from leveret.storage.disk_space import RETRY_MS, sync_file, sync_folder
from leveret.storage.layout import JOURNAL, SEGMENTS, file_name
from leveret.storage.queue.subqueue import Subqueue
from leveret.storage.segments.segment import finish_row
from leveret.storage.subqueue_keys import WALL_CLOCK_SUBQUEUE

if TYPE_CHECKING:
    from leveret.storage.store import Store

_DUE_SOON_MS: Final = 2000  # A waiting message that is due by then is not worth reading back.
_WEIGHT_PER_STEP: Final = 2 << 20
_STEPS_PER_TURN: Final = 32
_SYNC_THREADS: Final = 4


@final
class Checkpointer:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.salt = 0
        self.journal_start: i64 = 0
        self.journal_files: list[int] = []
        self.running = Future(True)
        self._definitions: Changes = {}
        self._new_definitions: set[str] = set()
        self._subqueues: list[Subqueue] = []
        self._retired: list[str] = []
        self._spare_journal: str | None = None

    def include(self, subqueue: Subqueue) -> None:
        self._subqueues.append(subqueue)

    def define(self, key: str, value: bytes | None, is_new: bool = False) -> None:
        if value is None and key in self._new_definitions:  # The catalog need never hear of it.
            self._new_definitions.remove(key)
            del self._definitions[DEFINITION_PREFIX + key]
            return
        if is_new:
            self._new_definitions.add(key)
        self._definitions[DEFINITION_PREFIX + key] = value

    def retire(self, name: str) -> None:
        """Remove this file once the catalog has stopped naming it."""
        self._retired.append(name)

    def frees_files(self) -> bool:
        """Whether a compaction, or a checkpoint that a crash cut short, has left some."""
        return bool(self._retired) or len(self.journal_files) > 1

    def drop_spare_journal(self) -> None:
        if self._spare_journal is not None:
            self._store.file_remover.remove(self._spare_journal, False)
            self._spare_journal = None

    def state(self, journal_start: i64, stopped_cleanly: bool) -> Changes:
        return {STATE_KEY: encode(StateRow(self.salt, journal_start, stopped_cleanly))}

    def start(self, last: bool = False) -> Future:
        if self.running.done:
            self.running = self._store.scheduler.spawn(self._run(last))
        return self.running

    def _run(self, last: bool) -> Procedure:
        store = self._store
        yield None  # A batch must not be sealed in the middle of whatever asked for this.
        while store.journal.held_open is not None:
            yield store.journal.held_open
        is_full = store.journal.sealed_offset - self.journal_start >= store.limits.checkpoint_bytes
        reuses_files = is_full and not last
        if not reuses_files or store.file_remover.is_paused():  # A backup may be reading it.
            self.drop_spare_journal()
        start = store.journal.start_file(self._spare_journal)
        self._spare_journal = None
        store.writer.freeze()
        changes, self._definitions = self._definitions, {}
        self._new_definitions = set()
        subqueues, self._subqueues = self._subqueues, []
        obsolete, self._retired = self._retired, []
        unsynced: list[str] = []
        yield from self._take_rows(subqueues, changes, unsynced)
        yield store.journal.committed()
        yield from self._sync_segments(unsynced)
        changes.update(self.state(start, last))
        yield from store.space.write_with_retry(partial(store.catalog.commit, changes))
        obsolete.extend([file_name(JOURNAL, old) for old in self.journal_files if old != start])
        self.journal_start, self.journal_files = start, [start]
        if reuses_files:
            self._spare_journal = obsolete.pop()
        for name in obsolete:
            store.file_remover.remove(name, False)

    def _take_rows(
        self, subqueues: list[Subqueue], changes: Changes, unsynced: list[str]
    ) -> Procedure:
        scheduler = self._store.scheduler
        began_ms, steps = scheduler.now_ms, 0
        for subqueue in subqueues:
            for awaited in self._take_subqueue(subqueue, changes, unsynced):
                steps += 1
                if (
                    awaited is not None
                    or steps >= _STEPS_PER_TURN
                    or scheduler.has_used_time_slice(began_ms)
                ):
                    yield awaited
                    scheduler.read_clock()
                    began_ms, steps = scheduler.now_ms, 0

    def _take_subqueue(
        self, subqueue: Subqueue, changes: Changes, unsynced: list[str]
    ) -> Procedure:
        """Yields after each step, wherever the turn may end."""
        scheduler = self._store.scheduler
        weight_max: i64 = _WEIGHT_PER_STEP
        while subqueue.has_unstored_durable():
            weight_max += _WEIGHT_PER_STEP >> 4  # Growing, to overtake the subqueue's publishers.
            now_ms = (
                scheduler.wall_ms() if subqueue.key == WALL_CLOCK_SUBQUEUE else scheduler.now_ms
            )
            if not subqueue.write_to_segments(weight_max, now_ms + _DUE_SOON_MS):
                yield scheduler.sleep(RETRY_MS)
            elif subqueue.has_unstored_durable():
                yield None
        rows = self._cut(subqueue, changes)
        yield None
        for row, needs_sync in rows:
            key = segment_row_key(row.queue_id, row.subqueue, row.first)
            changes[key] = encode(row) if finish_row(row) else None
            if needs_sync and changes[key] is not None:
                unsynced.append(file_name(SEGMENTS, row.file_id))
            yield None

    def _cut(self, subqueue: Subqueue, changes: Changes) -> list[tuple[SegmentRow, bool]]:
        """Take the subqueue as it is at this instant."""
        self._store.writer.freeze()
        subqueue.dirty = False
        backlog = subqueue.backlog
        row = SubqueueRow(
            queue_id=backlog.id,
            subqueue=subqueue.key,
            index=backlog.index,
            next_position=subqueue.next_position,
            delivered_until=subqueue.delivered_until,
            durable_bytes=subqueue.durable_bytes,
        )
        changes[subqueue_row_key(backlog.id, subqueue.key)] = (
            None if subqueue.dropped else encode(row)
        )
        for first in subqueue.removed_segments:
            changes[segment_row_key(backlog.id, subqueue.key, first)] = None
        subqueue.removed_segments = []
        rows: list[tuple[SegmentRow, bool]] = []
        if subqueue.segment_list is not None:
            for segment in subqueue.segment_list.changed:
                rows.append((segment.row(backlog.id, subqueue.key), segment.unsynced))
                segment.changed = segment.unsynced = False
                segment.in_catalog = True
            subqueue.segment_list.changed.clear()
        return rows

    def _sync_segments(self, names: list[str]) -> Procedure:
        if not names:
            return
        store = self._store
        shares = [names[first::_SYNC_THREADS] for first in range(min(len(names), _SYNC_THREADS))]
        yield from [
            store.scheduler.spawn(
                store.space.write_with_retry(partial(_sync_files, store.disk, share))
            )
            for share in shares
        ]
        yield from store.space.write_with_retry(partial(sync_folder, store.disk, SEGMENTS))


def _sync_files(disk: Disk, names: list[str]) -> None:
    for name in names:
        try:
            sync_file(disk, name)
        except FileNotFoundError:
            continue  # Its last message was settled meanwhile, and durably so.
