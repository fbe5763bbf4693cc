"""Start-up: the catalog, then the journal. The backlog itself is not read."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, final

from librt.strings import read_i32_be, read_i64_be
from mypy_extensions import i64

from leveret.message.message import Message
from leveret.storage.catalog.rows import (
    DEFINITION_PREFIX,
    SEGMENT_PREFIX,
    STATE_KEY,
    SUBQUEUE_PREFIX,
    StateRow,
    decode_segment,
    decode_state,
    decode_subqueue,
)
from leveret.storage.disk import opened
from leveret.storage.disk_space import sync_file, sync_folder
from leveret.storage.errors import DamageError
from leveret.storage.file_remover import remove_files
from leveret.storage.journal import writer
from leveret.storage.journal.batch import BatchReader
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
from leveret.storage.message_codec import message_length, read_message, read_sized
from leveret.storage.queue.backlog import Backlog
from leveret.storage.queue.subqueue import Subqueue
from leveret.storage.segments.segment import Segment

if TYPE_CHECKING:
    from leveret.storage.store import Store


@final
class Recovery:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._disk = store.disk
        self.definitions: dict[str, bytes] = {}
        self._checkpointed: dict[Subqueue, int] = {}  # The index up to which replay skips.
        self._subqueue: Subqueue | None = None
        self._subqueue_checkpointed: i64 = 0

    def run(self) -> None:
        """If it finds damage in the catalog or the journal, it raises and has removed nothing."""
        store = self._store
        rows = store.catalog.load()
        # A kill may have left the last commit visible, yet open to rollback by a power cut.
        with suppress(FileNotFoundError):
            sync_file(self._disk, CATALOG_JOURNAL)
        state = decode_state(rows[STATE_KEY]) if rows else self._initialise()
        store.checkpointer.salt = state.salt
        store.checkpointer.journal_start = state.journal_start
        self.restore(rows)
        self._replay_journal(state)
        self.finish(state.stopped_cleanly)
        self._sweep(state.journal_start)
        if state.stopped_cleanly or store.catalog.is_outdated:
            self._mark_running(state.journal_start)

    def restore(self, rows: dict[str, bytes]) -> None:
        """Rows come in order of key: subqueues before segments, and segments in order."""
        for key, value in rows.items():
            if key.startswith(DEFINITION_PREFIX):
                self.definitions[key.removeprefix(DEFINITION_PREFIX)] = value
            elif key.startswith(SUBQUEUE_PREFIX):
                row = decode_subqueue(value)
                backlog = self._backlog(row.queue_id)
                subqueue = backlog.subqueues[row.subqueue] = Subqueue(
                    backlog, row.subqueue, row.next_position
                )
                subqueue.delivered_until, subqueue.durable_bytes = (
                    row.delivered_until,
                    row.durable_bytes,
                )
                backlog.index = max(backlog.index, i64(row.index))
                self._checkpointed[subqueue] = row.index
            elif key.startswith(SEGMENT_PREFIX):
                stored = decode_segment(value)
                segment = Segment(stored.first, stored.file_id)
                segment.restore(stored, self._store.bodies)
                self._backlog(stored.queue_id).subqueue(stored.subqueue).open_segment_list().adopt(
                    segment
                )

    def replay(self, batch: bytes) -> None:
        message: Message | None = None
        at: i64 = 0
        while at < len(batch):
            operation: i64 = batch[at]
            if operation == writer.MESSAGE:
                message = read_message(batch, at + 1, self._store.bodies)
                at += 1 + message_length(message)
            elif operation == writer.DEFINE or operation == writer.UNDEFINE:
                at = self._replay_definition(batch, at)
            elif operation == writer.DROP:
                self._backlog(read_i64_be(batch, at + 1)).drop()
                self._subqueue = None
                at += 9
            else:
                at = self._replay_on_subqueue(batch, at, message)
        if at > len(batch):
            raise ValueError("its last entry is cut short")
        self._store.memory.page_out_now()

    def finish(self, stopped_cleanly: bool) -> None:
        for backlog in self._store.backlogs.values():
            backlog.log = self._store.writer
            for subqueue in backlog.subqueues.values():
                subqueue.finish_replay()
                if subqueue.ready and not stopped_cleanly:
                    subqueue.delivered_until = subqueue.next_position
                    subqueue.mark_dirty()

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
        running = self._store.checkpointer.state(journal_start, False)
        try:
            self._store.catalog.commit(running)
        except OSError as error:
            self._store.space.handle_write_error(error)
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
        self._store.checkpointer.journal_files = starts
        self._store.journal.open(state.salt, starts[-1], end)

    def _backlog(self, queue_id: i64) -> Backlog:
        backlog = self._store.backlogs.get(queue_id)
        if backlog is None:
            backlog = self._store.backlogs[queue_id] = Backlog(self._store, queue_id, True)
        return backlog

    def _replay_definition(self, batch: bytes, at: i64) -> i64:
        key = read_sized(batch, at + 1)
        stop = at + 5 + len(key)
        if batch[at] == writer.UNDEFINE:
            self.definitions.pop(key.decode(), None)
            self._store.checkpointer.define(key.decode(), None)
            return stop
        value = self.definitions[key.decode()] = read_sized(batch, stop)
        self._store.checkpointer.define(key.decode(), value)
        return stop + 4 + len(value)

    def _replay_on_subqueue(self, batch: bytes, at: i64, message: Message | None) -> i64:
        operation: i64 = batch[at]
        queue_id, index = read_i64_be(batch, at + 1), read_i64_be(batch, at + 9)
        key, position = read_i64_be(batch, at + 17), read_i64_be(batch, at + 25)
        at += writer.SUBQUEUE_ENTRY_BYTES
        subqueue = self._subqueue
        if subqueue is None or subqueue.key != key or subqueue.backlog.id != queue_id:
            subqueue = self._subqueue = self._backlog(queue_id).subqueue(key)
            self._subqueue_checkpointed = self._checkpointed.get(subqueue, 0)
        # A follower's delivery counts share the index before them. To set one twice is harmless.
        applies = index > self._subqueue_checkpointed or (
            operation == writer.DELIVER and index == self._subqueue_checkpointed
        )
        if applies:
            subqueue.backlog.index = max(subqueue.backlog.index, index)
            subqueue.mark_dirty()
        if operation == writer.ENQUEUE:
            if message is None:
                raise ValueError("an entry enqueues no message")
            # A repair that has lost a subqueue's row knows its positions, but not its index.
            if applies and position >= subqueue.next_position:
                subqueue.next_position = position
                subqueue.push(message, read_i64_be(batch, at), True, read_i32_be(batch, at + 8))
            return at + 12
        if operation == writer.SETTLE:
            if applies:
                end = position + read_i64_be(batch, at)
                subqueue.replay_settled(position, end, read_i64_be(batch, at + 8))
                subqueue.next_position = max(subqueue.next_position, end)
            return at + 16
        if operation != writer.DELIVER:
            raise ValueError(f"unknown operation {operation}")
        if applies:
            subqueue.replay_deliveries(position, read_i32_be(batch, at))
        return at + 4

    def _sweep(self, journal_start: i64) -> None:
        """Remove the files that nothing refers to, and stop the queues whose files are short."""
        store = self._store
        unused = numbered(self._disk.sizes(SEGMENTS))
        for backlog in store.backlogs.values():
            for subqueue in backlog.subqueues.values():
                for segment in (
                    [] if subqueue.segment_list is None else subqueue.segment_list.segments
                ):
                    self._check_length(backlog, segment, unused.pop(segment.file_id, -1))
        names = [file_name(SEGMENTS, file_id) for file_id in unused]
        for file_id in numbered(self._disk.sizes(BODIES)):
            if file_id not in store.bodies.files:
                names.append(file_name(BODIES, file_id))
        for start in numbered(self._disk.sizes(JOURNAL)):
            if start < journal_start:
                names.append(file_name(JOURNAL, start))
        remove_files(self._disk, names)
        store.file_remover.is_enabled = True

    def _check_length(self, backlog: Backlog, segment: Segment, size: i64) -> None:
        if size < 0:
            backlog.report_damage(DamageError(segment.name(), 0, "the file is missing"))
        elif size < segment.length:
            backlog.report_damage(DamageError(segment.name(), size, "it is cut short"))
        elif size > segment.length:  # Spilled after the checkpoint; replay has it again.
            with opened(self._disk, segment.name()) as file:
                file.truncate(segment.length)
