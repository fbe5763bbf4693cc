"""Brings a follower's log up to date with its leader's, a few chunks at a time.

The follower keeps what it has in common with the leader, and cuts the rest. What it cuts was never
committed, since the leader has all that was. So even an in-sync follower applies each part as it
comes, and neither node holds more than the parts in flight, however long the stream is.
"""

from collections.abc import Callable
from contextlib import closing
from functools import partial

import msgspec
from msgspec import Struct

from leveret.cluster.replication.protocol.messages import Cursors, Operations, SnapshotTail
from leveret.cluster.replication.protocol.throttle import CHUNK_BYTES
from leveret.cluster.replication.stream.entries import (
    ReplicaState,
    operations_of,
    stored_chunk,
)
from leveret.cluster.replication.stream.epochs import Epochs, common_end
from leveret.cluster.replication.stream_requests import StoredChunk
from leveret.message.message import BodyFile
from leveret.runtime.future import do_nothing
from leveret.storage.store import Store
from leveret.storage.stream.log import StreamLog
from leveret.storage.stream.reader import LogReader

# The keys of a stream's cursors. A follower sends the first three and its epochs, which are
# positive. The leader adds the others.
_START, _COMMITTED, _END, _KEPT, _NEXT, _IS_FAR_BEHIND = range(-6, 0)


class CatchUpPart(Struct, array_like=True):
    """Some of the chunks that a follower lacks, and how far the leader's log is committed."""

    kept_offset: int  # The follower's own chunks from here on are not the leader's.
    epochs: Epochs
    chunks: list[StoredChunk]
    start_offset: int
    committed_offset: int


class CatchUpEnd(Struct, array_like=True):
    """All that a leader's log has beside its chunks, as of its last entry."""

    end_offset: int
    requested_start: int
    tracking: bytes


def cursors_of(log: StreamLog, state: ReplicaState) -> Cursors:
    """Return what a follower tells its leader of its log."""
    ends = {_START: log.start_offset, _COMMITTED: log.committed_offset, _END: log.end_offset}
    return state.epochs | ends


class CatchUpSource:
    """Reads a leader's log for its followers."""

    def __init__(self, store: Store, log: StreamLog, state: ReplicaState) -> None:
        self._store = store
        self._log = log
        self._state = state

    def tail(self, cursors: Cursors) -> SnapshotTail | None:
        """Return the last part, if that is small and in memory. A diverged follower's is empty."""
        log, state = self._log, self._state
        if _KEPT not in cursors and not self._compare(cursors):
            return SnapshotTail(state.index, Operations(b""), b"")
        if cursors[_IS_FAR_BEHIND]:
            return None
        with closing(_PartReader(self._store, log, cursors[_NEXT], do_nothing)) as reader:
            reader.fill()
            if not reader.is_at_end():
                return None
            ending = msgspec.msgpack.encode(
                CatchUpEnd(log.end_offset, state.start_offset, log.snapshot())
            )
            return SnapshotTail(state.index, self._part(cursors, reader), ending)

    def read_part(self, cursors: Cursors, on_read: Callable[[Operations], None]) -> None:
        """Read the next part, and advance the cursors. Damage ends the lead, and so this read."""

        def read() -> None:
            if reader.fill():
                cursors[_NEXT], cursors[_IS_FAR_BEHIND] = (
                    reader.chunks.offset,
                    not reader.is_at_end(),
                )
                on_read(self._part(cursors, reader))
                reader.close()
            elif reader.chunks.error is not None:
                reader.close()

        read_soon = partial(self._store.scheduler.call_soon, read)
        reader = _PartReader(self._store, self._log, cursors[_NEXT], read_soon)
        read_soon()

    def _compare(self, cursors: Cursors) -> bool:
        """Find where a follower's log parts from this one. Return False if that is too early.

        That takes a forced promotion, a disk that was put back, or many missed epochs.
        """
        log, epochs = self._log, {key: first for key, first in cursors.items() if key >= 0}
        kept = common_end(epochs, cursors[_END], self._state.epochs, log.end_offset)
        if cursors[_COMMITTED] > max(kept, log.start_offset):
            return False
        if cursors[_START] > self._state.start_offset:
            return False
        cursors |= {_KEPT: kept, _NEXT: kept, _IS_FAR_BEHIND: False}
        return True

    def _part(self, cursors: Cursors, reader: "_PartReader") -> Operations:
        log, epochs = self._log, self._state.epochs
        part = CatchUpPart(
            cursors[_KEPT], epochs, reader.found, log.start_offset, log.committed_offset
        )
        return operations_of(part, reader.files)


class _PartReader:
    """Gathers the chunks of one part. Those that retention removes meanwhile may be left out."""

    def __init__(
        self, store: Store, log: StreamLog, offset: int, on_ready: Callable[[], None]
    ) -> None:
        self._bodies = store.bodies
        self._log = log
        self._size = 0
        self.chunks = LogReader(log, on_ready, offset=offset, is_copy=True)
        self.found: list[StoredChunk] = []
        self.files: list[BodyFile] = []

    def fill(self) -> bool:
        """Take the chunks that are at hand. Return False if the part must wait for more."""
        while self._size < CHUNK_BYTES and not self.is_at_end():
            chunk = self.chunks.next()
            if chunk is None:
                break
            self.found.append(stored_chunk(chunk))
            self._size += chunk.size + chunk.body_size()
            if chunk.file is not None:
                self._bodies.retain(chunk.file)
                self.files.append(chunk.file)
        return self._size >= CHUNK_BYTES or self.is_at_end()

    def is_at_end(self) -> bool:
        return self.chunks.offset >= self._log.sealed_offset

    def close(self) -> None:
        self.chunks.close()
        while self.files:
            self._bodies.release(self.files.pop())
