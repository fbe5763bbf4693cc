"""The data directory as a check sees it: locked, and only ever read."""

import errno
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from leveret.storage.disk import File, LocalFile, take_lock
from leveret.storage.errors import StorageError
from leveret.storage.layout import CATALOG, FOLDERS, LOCK, file_name, numbered

_SECTOR_BYTES = 4096


class _BadSectorTolerantFile(LocalFile):
    """A file whose bad sectors read as zeros, so that each fails one checksum and not the file."""

    def read(self, offset: int, length: int) -> bytes:
        try:
            return super().read(offset, length)
        except OSError as error:
            if error.errno != errno.EIO:
                raise
        if length <= _SECTOR_BYTES:
            return bytes(length)
        end = offset + length
        sectors = range(offset, end, _SECTOR_BYTES)
        return b"".join([self.read(at, min(_SECTOR_BYTES, end - at)) for at in sectors])


class Directory:
    """Read-only access to a data directory, any part of which may be missing."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def numbered(self, folder: str) -> dict[int, int]:
        """Return the sizes of a folder's files, by file number."""
        try:
            with os.scandir(self.path / folder) as found:
                return numbered({f"{folder}/{file.name}": file.stat().st_size for file in found})
        except FileNotFoundError:
            return {}

    def names(self) -> set[str]:
        """Return the names of the journal, segment and body files."""
        return {file_name(folder, number) for folder in FOLDERS for number in self.numbered(folder)}

    @contextmanager
    def open(self, name: str) -> Iterator[File]:
        with closing(_BadSectorTolerantFile(os.open(self.path / name, os.O_RDONLY))) as file:
            yield file

    def copy(self, name: str, target: Path) -> None:
        """Copy a file to `target`, if it exists."""
        if (self.path / name).exists():
            with self.open(name) as file, target.open("wb") as copy:
                size = (self.path / name).stat().st_size
                for at in range(0, size, 1 << 20):
                    copy.write(file.read(at, min(1 << 20, size - at)))


@contextmanager
def locked(path: Path, *, for_writing: bool) -> Iterator[Directory]:
    """Lock a data directory against brokers and other checks."""
    if not {CATALOG, *FOLDERS} & set(os.listdir(path)):
        raise StorageError("it is not a Leveret data directory")
    if not for_writing and not (path / LOCK).exists():  # A copy, which no broker has opened.
        yield Directory(path)
        return
    lock = os.open(path / LOCK, os.O_RDWR | os.O_CREAT if for_writing else os.O_RDONLY, 0o600)
    try:
        take_lock(lock)
        yield Directory(path)
    finally:
        os.close(lock)
