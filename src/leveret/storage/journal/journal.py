"""The node's one append-only log.

Whatever is appended in one turn forms a batch, which survives a crash whole or not at all. A batch
is written at the end of its turn, and one sync covers every batch written before it. The synced
offset is the watermark behind every promise: `committed` is done only once it has passed.

Batches reach the disk strictly in order. One waits, with all behind it, while the body files that
it names are synced, while the previous journal file is finished, or while the disk is full.
"""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Final, final

from librt.strings import BytesWriter
from mypy_extensions import i64

from leveret.runtime.future import Future
from leveret.runtime.scheduler import STORE, SYNC, Job, PhaseTask, Procedure, Scheduler, Timer
from leveret.storage.disk import Disk, File
from leveret.storage.disk_space import RETRY_MS, DiskSpace, must_sync, sync_file, sync_folder
from leveret.storage.journal.batch import HEADER_BYTES, batch_header
from leveret.storage.layout import BODIES, JOURNAL, file_name
from leveret.storage.limits import StorageLimits

_PART_BYTES: Final = 1 << 20
_UNCOPIED_BYTES_MIN: Final = 128 << 10
_WRITE_BYTES_PER_TURN: Final = 2 << 20
_UNAWAITED_SYNC_MS: Final = 100

# Handing a sync to a thread costs more than a small sync on a fast disk. So syncs are made on the
# loop once enough in a row were fast, and one slow sync sends them back to the thread.
_FAST_SYNC_SECONDS: Final = 0.0004
_FAST_SYNCS_NEEDED: Final = 8
_SMALL_SYNC_BYTES: Final = 64 << 10
# A file system can make a write wait for a sync that is under way. So after a sync as slow as
# this, writes leave the loop too.
_SLOW_SYNC_SECONDS: Final = 0.01
# A sync that need not record a new length for the file takes a third less time, or better. So while
# syncs are tiny, zeros are written ahead of the batches. To recovery they are an unsynced tail.
_TINY_SYNC_BYTES: Final = 8 << 10
_PADDING_BYTES_MAX: Final = 128 << 10


@final
class _Batch:
    def __init__(self, parts: list[bytes], commit: Future | None) -> None:
        self.parts = parts
        self.commit = commit
        self.bodies: list[str] = []
        self.starts_file = False
        self.spare_file: str | None = None


@final
class Journal:
    def __init__(
        self,
        scheduler: Scheduler,
        disk: Disk,
        space: DiskSpace,
        limits: StorageLimits,
        progressed: Callable[[], None],
    ) -> None:
        self._scheduler = scheduler
        self._disk = disk
        self._space = space
        self._unpadded_bytes: i64 = limits.unpadded_bytes
        self._progressed = progressed
        self._salt = 0
        self._file: File | None = None
        self._file_start: i64 = 0

        # The open batch.
        self.buffer = BytesWriter()
        self._parts: list[bytes] = []
        self._parts_bytes: i64 = 0
        self._bodies: list[str] = []
        self._commit: Future | None = None
        self.held_open: Future | None = None
        self._final_writes: list[Callable[[], None]] = []
        self._listeners: list[Callable[[], None]] = []

        self.sealed_offset: i64 = 0
        self._written_offset: i64 = 0
        self.synced_offset: i64 = 0
        self._newest_file_start: i64 = 0
        self._unwritten: deque[_Batch] = deque()
        self._unsynced: list[Future] = []
        self._latest = Future(True)
        self._awaited = self._latest
        self._write_waits = False
        self._syncing: Future | None = None
        self._needs_sync_record = False
        self._fast_syncs = 0
        self._disk_is_slow = False
        self._tiny_sync_bytes: i64 = 0  # Of those in a row, in this file.
        self.padded_offset: i64 = 0
        self._write_task = PhaseTask(scheduler, STORE, self._flush)
        self._sync_task = PhaseTask(scheduler, SYNC, self._sync_if_awaited)
        self._sync_timer = Timer(scheduler, self._stop_waiting)

    def open(self, salt: int, file_start: i64, end: i64) -> None:
        """Append to the file that starts at `file_start`, which is synced up to `end`."""
        self._salt = salt
        self._file = self._disk.open(file_name(JOURNAL, file_start))
        self._file_start = self._newest_file_start = file_start
        self.sealed_offset = self._written_offset = self.synced_offset = end

    def close(self) -> None:
        self._sync_timer.cancel()
        if self._file is not None:
            self._file.close()
            self._file = None

    def begin_operation(self) -> BytesWriter:
        """Where to write the next entry."""
        if self._commit is None:
            self._commit = self._latest = Future()
            self._write_task.schedule()
        elif len(self.buffer) >= _PART_BYTES:
            self._cut_part()
        return self.buffer

    def finish_operation(self, data: bytes) -> None:
        """The entry's last bytes. Many are written from where they are, without a copy."""
        if len(data) < _UNCOPIED_BYTES_MIN:
            self.buffer.write(data)
        else:
            self._cut_part()
            self._parts.append(data)
            self._parts_bytes += len(data)

    def end_offset(self) -> i64:
        """Changes with every entry, and when a batch is sealed."""
        return self.sealed_offset + self._parts_bytes + len(self.buffer)

    def before_sealing(self, write: Callable[[], None]) -> None:
        """Call `write` once, when it is the last chance to add to the open batch."""
        self.begin_operation()
        self._final_writes.append(write)

    def when_sealed(self, listener: Callable[[], None]) -> None:
        """Call it once, when nothing more will be added to the open batch. It must add nothing."""
        self._listeners.append(listener)

    def sync_body_first(self, body_name: str) -> None:
        self._bodies.append(body_name)

    def committed(self) -> Future:
        """Done when all that has been appended so far is durable. Asks for a sync at once."""
        latest = self._latest
        if latest is not self._awaited:
            self._awaited = latest
            self._sync_task.schedule()
        return latest

    def committed_eventually(self) -> Future:
        """Like `committed`, for a caller that can wait for the next routine sync."""
        return self._latest

    def hold_batch_open(self) -> None:
        """Keep one batch open over several turns, for a change too large to make in one."""
        assert self.held_open is None
        self.held_open = Future()

    def release_batch(self) -> None:
        held_open, self.held_open = self.held_open, None
        assert held_open is not None
        self._seal()
        self._write_task.schedule()
        held_open.resolve()

    def start_file(self, spare: str | None) -> i64:
        """Put later entries in a new file, and return its offset.

        A `spare` one is renamed and overwritten, which takes half the time. What is left of its
        batches states other offsets, so to recovery it is an unsynced tail.
        """
        if self.padded_offset > self.sealed_offset:  # Even with no batch yet, it must be replaced.
            self._needs_sync_record = True
        self._seal()
        if self.sealed_offset != self._newest_file_start:
            self._newest_file_start = self.sealed_offset
            self._latest = Future()
            marker = _Batch([], self._latest)
            marker.starts_file, marker.spare_file = True, spare
            self._unwritten.append(marker)
            self._write_task.schedule()
        return self.sealed_offset

    def _cut_part(self) -> None:
        self._parts.append(self.buffer.getvalue())
        self._parts_bytes += len(self.buffer)
        self.buffer.truncate(0)

    def _seal(self) -> None:
        while self._final_writes:
            self._final_writes.pop()()
        while self._listeners:
            self._listeners.pop()()
        # An empty batch records a sync, so that damage to the last real one is not taken for a
        # crash. It needs no sync itself.
        if self._commit is None and not self._needs_sync_record:
            return
        self._cut_part()
        parts = self._parts
        header = batch_header(self._salt, self.sealed_offset, self.synced_offset, parts)
        if len(parts[0]) <= _SMALL_SYNC_BYTES:  # A copy then costs less than a second write.
            header += parts.pop(0)
        parts.insert(0, header)
        batch = _Batch(parts, self._commit)
        batch.bodies, self._bodies = self._bodies, []
        self._unwritten.append(batch)
        self.sealed_offset += HEADER_BYTES + self._parts_bytes
        self._parts, self._parts_bytes, self._commit = [], 0, None
        self._needs_sync_record = False

    def _flush(self) -> None:
        if self._write_waits and self._unwritten[-1].commit is not None:
            # Many small batches would pile up behind the wait. Let the open one grow instead.
            self._progressed()
            return
        if self.held_open is None:
            self._seal()
        stop_at = self._written_offset + _WRITE_BYTES_PER_TURN
        while self._unwritten and not self._write_waits:
            if self._written_offset >= stop_at:
                self._write_task.schedule()
                break
            self._advance(self._unwritten[0])
        if self._unsynced:
            self._sync_task.schedule()
        self._progressed()

    def _advance(self, batch: _Batch) -> None:
        if batch.bodies:
            bodies, batch.bodies = batch.bodies, []
            self._wait_for(self._space.write_with_retry(partial(_sync_bodies, self._disk, bodies)))
        elif batch.starts_file:
            self._wait_for(self._switch_files(batch.spare_file))
        elif batch.parts and self._disk_is_slow:
            self._wait_for(self._write_off_loop(batch))
        elif batch.parts:
            self._write_part(batch)
        else:
            self._unwritten.popleft()
            if batch.commit is not None:
                self._unsynced.append(batch.commit)

    def _write_part(self, batch: _Batch) -> None:
        assert self._file is not None
        part = batch.parts[0]
        end = self._written_offset + len(part)
        padding: i64 = 0
        if end > self.padded_offset and self._tiny_sync_bytes > self._unpadded_bytes:
            padding = min(self._tiny_sync_bytes >> 2, i64(_PADDING_BYTES_MAX))
            part += bytes(int(padding))
        try:
            self._file.write(self._written_offset - self._file_start, part)
        except OSError as error:
            self._tiny_sync_bytes = 0
            self._space.handle_write_error(error)
            self._wait_for(iter([self._scheduler.sleep(RETRY_MS)]))
        else:
            del batch.parts[0]
            self._written_offset = end
            self.padded_offset = max(self.padded_offset, end + padding)

    def _write_off_loop(self, batch: _Batch) -> Procedure:
        assert self._file is not None
        offset = self._written_offset - self._file_start
        yield from self._space.write_with_retry(
            partial(_write_parts, self._file, offset, batch.parts)
        )
        self._written_offset += sum([len(part) for part in batch.parts])
        batch.parts = []

    def _wait_for(self, procedure: Procedure) -> None:
        self._write_waits = True
        self._scheduler.spawn(procedure).then(self._resume_writing)

    def _resume_writing(self) -> None:
        self._write_waits = False
        self._write_task.schedule()

    def _switch_files(self, spare: str | None) -> Procedure:
        """The old file is synced to its end before the new one exists, so files leave no gap."""
        while self._syncing is not None:
            yield self._syncing
        yield self._sync_off_loop()
        name = file_name(JOURNAL, self._written_offset)
        sizes = {name: 0}
        if spare is not None:
            yield from self._space.write_with_retry(partial(self._disk.rename, spare, name))
            yield from self._space.write_with_retry(lambda: sizes.update(self._disk.sizes(JOURNAL)))
        created: list[File] = []
        yield from self._space.write_with_retry(lambda: created.append(self._disk.open(name, True)))
        yield from self._space.write_with_retry(partial(sync_folder, self._disk, JOURNAL))
        assert self._file is not None
        self._file.close()
        self._file, self._file_start = created[0], self._written_offset
        self.padded_offset, self._tiny_sync_bytes = self._file_start + sizes[name], 0
        commit = self._unwritten.popleft().commit
        assert commit is not None
        commit.resolve()

    def _stop_waiting(self) -> None:
        self._awaited = self._latest
        self._sync_task.schedule()

    def _sync_if_awaited(self) -> None:
        if self._syncing is not None or not self._unsynced:
            return
        if self._awaited.done:
            self._sync_timer.set_if_sooner(self._scheduler.now_ms + _UNAWAITED_SYNC_MS)
        elif (
            self._fast_syncs >= _FAST_SYNCS_NEEDED
            and self._written_offset - self.synced_offset <= _SMALL_SYNC_BYTES
            and not self._scheduler.jobs_running
        ):
            covered, self._unsynced = self._unsynced, []
            self._synced(covered, self._written_offset, self._sync_call()())
        else:
            self._sync_off_loop()

    def _sync_call(self) -> Callable[[], float]:
        assert self._file is not None
        return partial(must_sync, "the journal", self._file.sync)

    def _sync_off_loop(self) -> Future:
        # Taken first: a batch written while the sync runs may miss it.
        covered, self._unsynced = self._unsynced, []
        job = self._scheduler.offload(self._sync_call())
        self._syncing = job.finished
        job.finished.then(partial(self._sync_ended, job, covered, self._written_offset))
        return job.finished

    def _sync_ended(self, job: Job, covered: list[Future], offset: int) -> None:
        if job.error is not None:
            raise job.error
        self._syncing = None
        self._synced(covered, offset, job.result)
        if self._unsynced:
            self._sync_task.schedule()

    def _synced(self, covered: list[Future], offset: i64, seconds: float) -> None:
        size = offset - self.synced_offset
        if seconds < _FAST_SYNC_SECONDS:
            self._fast_syncs += 1
        elif size <= _SMALL_SYNC_BYTES:
            self._fast_syncs = 0
        self._tiny_sync_bytes = self._tiny_sync_bytes + size if size <= _TINY_SYNC_BYTES else 0
        self._disk_is_slow = seconds >= _SLOW_SYNC_SECONDS
        self.synced_offset = offset
        # A finished file needs no witness: that the next one exists vouches for it.
        self._needs_sync_record = offset > self._newest_file_start
        self._write_task.schedule()
        for commit in covered:
            commit.resolve()


def _sync_bodies(disk: Disk, names: list[str]) -> None:
    for name in names:
        sync_file(disk, name)
    sync_folder(disk, BODIES)


def _write_parts(file: File, offset: int, parts: list[bytes]) -> None:
    for part in parts:
        file.write(offset, part)
        offset += len(part)
