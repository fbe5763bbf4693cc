"""Large bodies. Each streams to a file of its own, in checksummed chunks, and streams back."""

from random import Random
from typing import Final, final

from mypy_extensions import i64
from zlib_ng.zlib_ng import crc32

from leveret.message.message import BodyFile
from leveret.storage.disk import Disk, opened
from leveret.storage.disk_space import DiskSpace
from leveret.storage.errors import DamageError
from leveret.storage.file_remover import FileRemover
from leveret.storage.layout import BODIES, file_name

_CHUNK_HEADER_BYTES: Final = 8  # Length, and a CRC-32 seeded with the file's id and the offset.
_READ_BYTES: Final = 1 << 19


def _chunk_header(file_id: int, offset: int, chunk: bytes | memoryview) -> bytes:
    checksum = crc32(chunk, (file_id + offset) & 0xFFFFFFFF)
    return len(chunk).to_bytes(4, "big") + checksum.to_bytes(4, "big")


@final
class BodyFiles:
    """A file lives while a queue, a transaction or a socket holds it."""

    def __init__(self, disk: Disk, space: DiskSpace, garbage: FileRemover, random: Random) -> None:
        self._disk = disk
        self._space = space
        self._file_remover = garbage
        self._random = random
        self.files: dict[int, BodyFile] = {}

    def create(self, size: i64) -> "BodyWriter":
        """The caller holds the new file."""
        file = BodyFile(self._random.getrandbits(62), size)
        self.retain(file)
        return BodyWriter(self._disk, self._space, file)

    def find(self, file_id: i64, size: i64) -> BodyFile:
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
            self._file_remover.remove(file_name(BODIES, file.id), file.journaled)


@final
class BodyWriter:
    def __init__(self, disk: Disk, space: DiskSpace, file: BodyFile) -> None:
        self._disk = disk
        self._space = space
        self.file = file
        self._offset = 0

    def write(self, chunk: bytes | memoryview) -> bool:
        """False if the disk has no room for it yet. A chunk is at most 256 KiB."""
        framed = b"".join([_chunk_header(self.file.id, self._offset, chunk), chunk])
        try:
            with opened(self._disk, file_name(BODIES, self.file.id), True) as file:
                file.write(self._offset, framed)
        except OSError as error:
            self._space.handle_write_error(error)
            return False
        self._offset += len(framed)
        return True


@final
class BodyReader:
    """Says which bytes to read next, and checks them."""

    def __init__(self, file: BodyFile) -> None:
        self.file = file
        self.name = file_name(BODIES, file.id)
        self.remaining = file.size
        self._offset = 0

    def next_range(self) -> tuple[int, int]:
        return self._offset, _READ_BYTES

    def decode(self, data: bytes) -> bytes:
        """The whole chunks in what was read from `next_range`."""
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
