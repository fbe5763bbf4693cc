"""A stream's log entries: what they carry, and how its leader makes and commits them.

Invariant: the changes of one journal batch form one entry. So a publisher's id, which is in its
chunk, and the offsets stored in that turn reach a follower's disk together or not at all.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec
from msgspec import Struct

from leveret.cluster.replication.protocol.messages import Operations
from leveret.cluster.replication.stream.epochs import Epochs
from leveret.cluster.replication.stream_requests import StoredChunk
from leveret.message.message import BodyFile
from leveret.runtime.future import Future
from leveret.storage.replica.replicator import is_too_much_uncommitted
from leveret.storage.store import Store
from leveret.storage.stream.chunk import Chunk
from leveret.storage.stream.log import StreamLog, StreamReplicator


class ReplicaState(Struct, array_like=True):
    """What a log stores for its replica, atomically with its other changes."""

    index: int = 0
    # Where the log is to start. The start moves only once that is committed, as it cannot go back.
    start_offset: int = 0
    epochs: Epochs = {}

    @classmethod
    def of(cls, log: StreamLog) -> "ReplicaState":
        if log.replica_state:
            return msgspec.msgpack.decode(log.replica_state, type=cls)
        return cls(start_offset=log.start_offset)

    def save(self, log: StreamLog) -> None:
        log.set_replica_state(msgspec.msgpack.encode(self))


class Entry(Struct, array_like=True):
    """The payload of a log entry. A step that is bytes changes a stored offset or a publisher."""

    steps: list[StoredChunk | bytes]
    start_offset: int


def stored_chunk(chunk: Chunk) -> StoredChunk:
    return StoredChunk(chunk.stored(), 0 if chunk.file is None else chunk.file.id)


def operations_of(payload: Struct, files: list[BodyFile]) -> Operations:
    return Operations(msgspec.msgpack.encode(payload), {file.id: file.id for file in files})


@dataclass
class UncommittedEntry:
    """What a replica remembers of an entry, to act on once it is committed."""

    index: int
    end_offset: int = 0
    start_offset: int = 0
    size: int = 0
    committed: Future = field(default_factory=Future)

    def commit(self, log: StreamLog) -> None:
        log.commit(self.end_offset)
        log.move_start(self.start_offset)


class EntryWriter(StreamReplicator):
    """Gathers a leader's changes into entries, and passes each sealed one to `send`."""

    def __init__(
        self,
        store: Store,
        log: StreamLog,
        state: ReplicaState,
        send: Callable[[int, Operations], None],
    ) -> None:
        super().__init__()
        self._store = store
        self._log = log
        self._state = state
        self._send = send
        self._sealed: deque[UncommittedEntry] = deque()
        self._sealed_bytes = 0
        self._open: UncommittedEntry | None = None
        self._steps: list[StoredChunk | bytes] = []
        self._files: list[BodyFile] = []
        self._awaiting_seal: list[Callable[[], None]] = []

    # For the log

    def on_chunk(self, chunk: Chunk) -> None:
        entry, step = self._open_entry(), stored_chunk(chunk)
        entry.size += len(step.data)
        self._steps.append(step)
        if chunk.file is not None:
            entry.size += chunk.file.size
            self._store.bodies.retain(chunk.file)
            self._files.append(chunk.file)
        self._count_bytes(0)

    def on_change(self, change: bytes) -> None:
        self._open_entry().size += len(change)
        self._steps.append(change)

    def request_start(self, offset: int) -> None:
        if offset > self._state.start_offset:
            self._state.start_offset = offset
            self._open_entry()
            self._state.save(self._log)

    def committed(self) -> Future:
        """Return the commit of an entry that is not sent yet, which proves that this node leads."""
        return self._open_entry().committed

    # For the replica

    def between_entries(self, action: Callable[[], None]) -> None:
        self._log.seal_chunk()
        if self._open is None:
            action()
        else:
            self._awaiting_seal.append(action)

    def commit(self, index: int) -> None:
        while self._sealed and self._sealed[0].index <= index:
            entry = self._sealed.popleft()
            self._count_bytes(-entry.size)
            entry.commit(self._log)
            entry.committed.resolve()

    def stop(self, error: Exception) -> None:
        """Fail the entries that are not committed, which may or may not last."""
        entries = [*self._sealed] if self._open is None else [*self._sealed, self._open]
        self._sealed, self._open, self._awaiting_seal = deque(), None, []
        self._count_bytes(-self._sealed_bytes)
        self._forget_steps()
        for entry in entries:
            entry.committed.fail(error)

    def _open_entry(self) -> UncommittedEntry:
        if self._open is None:
            self._state.index += 1
            self._open = UncommittedEntry(self._state.index)
            self.open_commit = self._open.committed
            self._state.save(self._log)
            self._store.journal.when_sealed(self._seal)
        return self._open

    def _seal(self) -> None:
        entry, self._open, self.open_commit = self._open, None, None
        if entry is None:
            return
        entry.end_offset, entry.start_offset = self._log.end_offset, self._state.start_offset
        self._sealed.append(entry)
        self._count_bytes(entry.size)
        self._send(entry.index, operations_of(Entry(self._steps, entry.start_offset), self._files))
        self._forget_steps()
        actions, self._awaiting_seal = self._awaiting_seal, []
        for action in actions:
            action()

    def _forget_steps(self) -> None:
        for file in self._files:
            self._store.bodies.release(file)
        self._steps, self._files = [], []

    def _count_bytes(self, size: int) -> None:
        self._sealed_bytes += size
        resources, open_bytes = self._store.resources, 0 if self._open is None else self._open.size
        resources.uncommitted_bytes += size
        self.is_behind = is_too_much_uncommitted(resources, self._sealed_bytes, open_bytes)
