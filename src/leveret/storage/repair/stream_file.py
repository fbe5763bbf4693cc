"""Reads a stream's segment file chunk by chunk, and goes on after damage."""

from collections.abc import Iterator

from leveret.storage.disk import File
from leveret.storage.errors import DamageError
from leveret.storage.layout import INDEXES, STREAMS, file_name
from leveret.storage.repair.directory import Directory
from leveret.storage.stream.chunk import (
    HEADER_BYTES,
    MAGIC,
    PREFIX_BYTES,
    Chunk,
    has_valid_header,
    stored_size,
    verified_chunk,
)
from leveret.storage.stream.index import ENTRY_BYTES, is_valid_entry
from leveret.storage.stream.segment import LABEL_BYTES, encode_label

_READ_BYTES = 4 << 20


class StreamFile:
    """The first `length` bytes of a segment file, and the first `index_length` of its index."""

    def __init__(self, directory: Directory, file_id: int, length: int, index_length: int) -> None:
        self._directory = directory
        self.id = file_id
        self.name = file_name(STREAMS, file_id)
        self._length = length
        self.index_length = index_length
        self.damage: DamageError | None = None  # The first that `chunks` has met.
        self._window = b""
        self._window_at = 0

    def log_id(self) -> int | None:
        """Return the log that the label names, if it can be read."""
        label = self._read_start(self.name, LABEL_BYTES)
        log_id = int.from_bytes(label[:8], "big")
        return log_id if label == encode_label(log_id, self.id) else None

    def index_damage(self) -> DamageError | None:
        name = file_name(INDEXES, self.id)
        index = self._read_start(name, self.index_length)
        for at in range(0, self.index_length, ENTRY_BYTES):
            if not is_valid_entry(index, at, self.id):
                return DamageError(name, at, "an entry is missing or fails its checksum")
        return None

    def chunks(self) -> Iterator[Chunk]:
        """Yield the readable chunks, whose offsets ascend."""
        try:
            with self._directory.open(self.name) as file:
                yield from self._chunks_in(file)
        except FileNotFoundError:
            self._note(0, "the file is missing")
        self._window = b""

    def _chunks_in(self, file: File) -> Iterator[Chunk]:
        position, end_offset = LABEL_BYTES, 0
        while position < self._length:
            at = self._load(file, position, HEADER_BYTES)
            if at + HEADER_BYTES > len(self._window):
                self._note(position, "it is cut short")
                return
            if not has_valid_header(self._window, at):
                self._note(position, "a chunk's header fails its checksum")
                position += self._distance_to_next_magic(at)
                continue
            size = stored_size(self._window, at)
            at = self._load(file, position, size)
            chunk = verified_chunk(self._window, at)
            if chunk is None or chunk.first_offset < end_offset or position + size > self._length:
                self._note(position, "a chunk is cut or fails its checksum")
            else:
                end_offset = chunk.end_offset
                yield chunk
            position += size

    def _distance_to_next_magic(self, at: int) -> int:
        found = self._window.find(bytes([MAGIC, 0]), at + PREFIX_BYTES + 1)
        return (found if found >= 0 else len(self._window) - 1) - PREFIX_BYTES - at

    def _load(self, file: File, position: int, size: int) -> int:
        """Bring a range into the window, and return where it begins there."""
        at = position - self._window_at
        if at < 0 or at + size > len(self._window):
            size = min(max(size, _READ_BYTES), self._length - position)
            self._window, self._window_at = file.read(position, size), position
        return position - self._window_at

    def _read_start(self, name: str, size: int) -> bytes:
        try:
            with self._directory.open(name) as file:
                return file.read(0, size)
        except FileNotFoundError:
            return b""

    def _note(self, position: int, problem: str) -> None:
        self.damage = self.damage or DamageError(self.name, position, problem)
