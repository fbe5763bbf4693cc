"""Large message bodies. Each streams to and from a file of its own, in checksummed chunks."""

from random import Random
from typing import Final, final

from mypy_extensions import i64
from zlib_ng.zlib_ng import crc32

from leveret.message.message import BodyFile
from leveret.storage.disk import Disk, opened
from leveret.storage.disk_space import DiskSpace
from leveret.storage.errors import DamageError
from leveret.storage.file_remover import FileRemover
from leveret.storage.layout import BODIES, file_name, random_id

_CHUNK_HEADER_BYTES: Final = 8  # Length, and a CRC-32 seeded with the file's id and the offset.
_READ_BYTES: Final = 1 << 19


def _chunk_header(file_id: int, offset: int, chunk: bytes | memoryview) -> bytes:
    checksum = crc32(chunk, (file_id + offset) & 0xFFFFFFFF)
    return len(chunk).to_bytes(4, "big") + checksum.to_bytes(4, "big")


@final
class BodyFiles:
    """Counts the queues, transactions and sockets that use each body file, and removes it at 0."""

    def __init__(
        self, disk: Disk, space: DiskSpace, file_remover: FileRemover, random: Random
    ) -> None:
        self._disk = disk
        self._space = space
        self._file_remover = file_remover
        self._random = random
        self.files: dict[int, BodyFile] = {}

    def create(self, size: i64) -> "BodyWriter":
        """Start a body of `size` bytes. The caller has the first reference to its file."""
        file = BodyFile(random_id(self._random), size)
        self.retain(file)
        return BodyWriter(self._disk, self._space, file)

    def find(self, file_id: i64, size: i64) -> BodyFile:
        """Return the file that a stored message names, without retaining it."""
        file = self.files.get(file_id)
        if file is None:
            file = BodyFile(file_id, size)
            file.journaled = True
        return file

    def retain(self, file: BodyFile) -> None:
        file.references += 1
        self.files[file.id] = file

    def release(self, file: BodyFile) -> None:
        file.references -= 1
        if not file.references:
            del self.files[file.id]
            if file.journaled:
                self._file_remover.remove_after_sync(file_name(BODIES, file.id))
            else:
                self._file_remover.remove(file_name(BODIES, file.id))


@final
class BodyWriter:
    """Appends chunks to a new body file."""

    def __init__(self, disk: Disk, space: DiskSpace, file: BodyFile) -> None:
        self._disk = disk
        self._space = space
        self.file = file
        self._offset = 0

    def write(self, chunk: bytes | memoryview) -> bool:
        """Append a chunk of at most 256 KiB. Return False if the disk has no room for it yet."""
        framed = b"".join([_chunk_header(self.file.id, self._offset, chunk), chunk])
        try:
            with opened(self._disk, file_name(BODIES, self.file.id), create=True) as file:
                file.write(self._offset, framed)
        except OSError as error:
            self._space.handle_write_error(error)
            return False
        self._offset += len(framed)
        return True


@final
class BodyReader:
    """Says which bytes of a body file to read next, and verifies them. It does no I/O."""

    def __init__(self, file: BodyFile) -> None:
        self.file = file
        self.name = file_name(BODIES, file.id)
        self.remaining = file.size
        self._offset = 0

    def next_range(self) -> tuple[int, int]:
        """Return the offset and the length of the next read."""
        return self._offset, _READ_BYTES

    def decode(self, data: bytes) -> bytes:
        """Return the body's bytes from the whole chunks in what was read from `next_range`."""
        chunks: list[memoryview] = []
        at = 0
        while self.remaining:
            start = at + _CHUNK_HEADER_BYTES
            stop = start + int.from_bytes(data[at : at + 4], "big")
            if stop > len(data) and chunks:
                break
            chunk = memoryview(data)[start:stop]
            if not chunk or data[at:start] != _chunk_header(self.file.id, self._offset, chunk):
                raise DamageError(self.name, self._offset, "a chunk is cut or fails its checksum")
            chunks.append(chunk)
            self.remaining -= len(chunk)
            self._offset += stop - at
            at = stop
        return b"".join(chunks)
