"""Start-up: the catalog, then the journal. The backlog itself is not read."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, final

from librt.strings import read_i32_be, read_i64_be
from mypy_extensions import i64

from leveret.message.message import Message
from leveret.storage import log
from leveret.storage.backlog import Backlog
from leveret.storage.batch import BatchReader
from leveret.storage.disk import opened
from leveret.storage.errors import DamageError
from leveret.storage.garbage import remove_files
from leveret.storage.lane import Lane
from leveret.storage.layout import (
    BODIES,
    CATALOG,
    CATALOG_JOURNAL,
    FOLDERS,
    JOURNAL,
    SEGMENTS,
    file_name,
    numbered,
)
from leveret.storage.record import message_length, read_message, read_sized
from leveret.storage.rows import (
    DEFINITION_PREFIX,
    LANE_PREFIX,
    SEGMENT_PREFIX,
    STATE_KEY,
    StateRow,
    decode_lane,
    decode_segment,
    decode_state,
)
from leveret.storage.segment import Segment
from leveret.storage.space import sync_file, sync_folder

if TYPE_CHECKING:
    from leveret.storage.store import Store


@final
class Recovery:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._disk = store.disk
        self.definitions: dict[str, bytes] = {}
        self._checkpointed: dict[Lane, int] = {}  # The index up to which replay skips.
        self._lane: Lane | None = None
        self._lane_checkpointed: i64 = 0

    def run(self) -> None:
        """If it finds damage in the catalog or the journal, it raises and has removed nothing."""
        store = self._store
        rows = store.catalog.load()
        # A kill may have left the last commit visible, yet open to rollback by a power cut.
        with suppress(FileNotFoundError):
            sync_file(self._disk, CATALOG_JOURNAL)
        state = decode_state(rows[STATE_KEY]) if rows else self._initialise()
        store.checkpoints.salt = state.salt
        store.checkpoints.journal_start = state.journal_start
        self.restore(rows)
        self._replay_journal(state)
        self.finish(state.stopped_cleanly)
        self._sweep(state.journal_start)
        if state.stopped_cleanly or store.catalog.is_outdated:
            self._mark_running(state.journal_start)

    def restore(self, rows: dict[str, bytes]) -> None:
        """Rows come in order of key: lanes before segments, and segments in order."""
        for key, value in rows.items():
            if key.startswith(DEFINITION_PREFIX):
                self.definitions[key.removeprefix(DEFINITION_PREFIX)] = value
            elif key.startswith(LANE_PREFIX):
                row = decode_lane(value)
                backlog = self._backlog(row.queue_id)
                lane = backlog.lanes[row.lane] = Lane(backlog, row.lane, row.next_position)
                lane.delivered_until, lane.durable_bytes = row.delivered_until, row.durable_bytes
                backlog.index = max(backlog.index, i64(row.index))
                self._checkpointed[lane] = row.index
            elif key.startswith(SEGMENT_PREFIX):
                stored = decode_segment(value)
                segment = Segment(stored.first, stored.file_id)
                segment.restore(stored, self._store.bodies)
                self._backlog(stored.queue_id).lane(stored.lane).open_shelf().adopt(segment)

    def replay(self, batch: bytes) -> None:
        message: Message | None = None
        at: i64 = 0
        while at < len(batch):
            operation: i64 = batch[at]
            if operation == log.MESSAGE:
                message = read_message(batch, at + 1, self._store.bodies)
                at += 1 + message_length(message)
            elif operation == log.DEFINE or operation == log.UNDEFINE:
                at = self._replay_definition(batch, at)
            elif operation == log.DROP:
                self._backlog(read_i64_be(batch, at + 1)).drop()
                self._lane = None
                at += 9
            else:
                at = self._replay_on_lane(batch, at, message)
        if at > len(batch):
            raise ValueError("its last entry is cut short")
        self._store.memory.relieve_now()

    def finish(self, stopped_cleanly: bool) -> None:
        for backlog in self._store.backlogs.values():
            backlog.log = self._store.log
            for lane in backlog.lanes.values():
                lane.finish_replay()
                if lane.ready and not stopped_cleanly:
                    lane.delivered_until = lane.next_position
                    lane.touch()

    def _initialise(self) -> StateRow:
        for folder in FOLDERS:
            # Only a first start that was cut short leaves a file: the empty journal file 0.
            if any(number or size for number, size in numbered(self._disk.sizes(folder)).items()):
                raise DamageError(CATALOG, 0, f"it is empty, but {folder}/ holds data")
        sync_folder(self._disk, ".")  # Before the first commit: after it, no start comes here.
        self._disk.open(file_name(JOURNAL, 0), True).close()
        return StateRow(self._store.new_id(), 0, True)

    def _mark_running(self, journal_start: i64) -> None:
        """Before any delivery, so that a crash is never taken for a clean stop."""
        running = self._store.checkpoints.state(journal_start, False)
        try:
            self._store.catalog.commit(running)
        except OSError as error:
            self._store.space.endure(error)
            self._store.catalog.commit(running)

    def _replay_journal(self, state: StateRow) -> None:
        sizes = numbered(self._disk.sizes(JOURNAL))
        starts = sorted([start for start in sizes if start >= state.journal_start])
        if not starts or starts[0] != state.journal_start:
            raise DamageError(file_name(JOURNAL, state.journal_start), 0, "the file is missing")
        end: i64 = 0
        for number, start in enumerate(starts):
            name = file_name(JOURNAL, start)
            with opened(self._disk, name) as file:
                reader = BatchReader(file, name, state.salt, start, sizes[start])
                for batch in reader.payloads():
                    try:
                        self.replay(batch)
                    except (IndexError, OverflowError, ValueError) as error:
                        problem = f"a batch passes its checksum, but makes no sense ({error})"
                        raise DamageError(name, reader.at, problem) from error
                end = start + reader.at
                if number + 1 < len(starts):
                    if end != starts[number + 1]:
                        raise DamageError(name, reader.at, "a synced batch is cut or corrupt")
                elif reader.at < sizes[start]:
                    reader.check_tail()
                    file.truncate(reader.at)
        # What was read may be in the page cache only. It is about to be relied on.
        sync_file(self._disk, file_name(JOURNAL, starts[-1]))
        sync_folder(self._disk, JOURNAL)
        self._store.checkpoints.journal_files = starts
        self._store.journal.open(state.salt, starts[-1], end)

    def _backlog(self, queue_id: i64) -> Backlog:
        backlog = self._store.backlogs.get(queue_id)
        if backlog is None:
            backlog = self._store.backlogs[queue_id] = Backlog(self._store, queue_id, True)
        return backlog

    def _replay_definition(self, batch: bytes, at: i64) -> i64:
        key = read_sized(batch, at + 1)
        stop = at + 5 + len(key)
        if batch[at] == log.UNDEFINE:
            self.definitions.pop(key.decode(), None)
            self._store.checkpoints.define(key.decode(), None)
            return stop
        value = self.definitions[key.decode()] = read_sized(batch, stop)
        self._store.checkpoints.define(key.decode(), value)
        return stop + 4 + len(value)

    def _replay_on_lane(self, batch: bytes, at: i64, message: Message | None) -> i64:
        operation: i64 = batch[at]
        queue_id, index = read_i64_be(batch, at + 1), read_i64_be(batch, at + 9)
        key, position = read_i64_be(batch, at + 17), read_i64_be(batch, at + 25)
        at += log.LANE_ENTRY_BYTES
        lane = self._lane
        if lane is None or lane.key != key or lane.backlog.id != queue_id:
            lane = self._lane = self._backlog(queue_id).lane(key)
            self._lane_checkpointed = self._checkpointed.get(lane, 0)
        # A follower's delivery counts share the index before them. To set one twice is harmless.
        applies = index > self._lane_checkpointed or (
            operation == log.DELIVER and index == self._lane_checkpointed
        )
        if applies:
            lane.backlog.index = max(lane.backlog.index, index)
            lane.touch()
        if operation == log.ENQUEUE:
            if message is None:
                raise ValueError("an entry enqueues no message")
            # A repair that has lost a lane's row knows its positions, but not its index.
            if applies and position >= lane.next_position:
                lane.next_position = position
                lane.push(message, read_i64_be(batch, at), True, read_i32_be(batch, at + 8))
            return at + 12
        if operation == log.SETTLE:
            if applies:
                end = position + read_i64_be(batch, at)
                lane.replay_settled(position, end, read_i64_be(batch, at + 8))
                lane.next_position = max(lane.next_position, end)
            return at + 16
        if operation != log.DELIVER:
            raise ValueError(f"unknown operation {operation}")
        if applies:
            lane.replay_deliveries(position, read_i32_be(batch, at))
        return at + 4

    def _sweep(self, journal_start: i64) -> None:
        """Remove the files that nothing refers to, and stop the queues whose files are short."""
        store = self._store
        unused = numbered(self._disk.sizes(SEGMENTS))
        for backlog in store.backlogs.values():
            for lane in backlog.lanes.values():
                for segment in [] if lane.shelf is None else lane.shelf.segments:
                    self._check_length(backlog, segment, unused.pop(segment.file_id, -1))
        names = [file_name(SEGMENTS, file_id) for file_id in unused]
        for file_id in numbered(self._disk.sizes(BODIES)):
            if file_id not in store.bodies.files:
                names.append(file_name(BODIES, file_id))
        for start in numbered(self._disk.sizes(JOURNAL)):
            if start < journal_start:
                names.append(file_name(JOURNAL, start))
        remove_files(self._disk, names)
        store.garbage.collecting = True

    def _check_length(self, backlog: Backlog, segment: Segment, size: i64) -> None:
        if size < 0:
            backlog.report(DamageError(segment.name(), 0, "the file is missing"))
        elif size < segment.length:
            backlog.report(DamageError(segment.name(), size, "it is cut short"))
        elif size > segment.length:  # Spilled after the checkpoint; replay has it again.
            with opened(self._disk, segment.name()) as file:
                file.truncate(segment.length)
