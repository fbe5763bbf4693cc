"""The files of one category of the audit log: lines of JSON that are only ever appended.

A write only copies to the page cache, so it is made on the loop, and outlives a kill. Syncs,
removals and searches run on a thread. A line that a crash or a full disk has cut is skipped.
"""

import os
import re
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from leveret.storage.disk import LocalFile, flush_to_media, sync_directory

_FILE_BYTES_MAX = 512 << 10  # Small, since a search holds the GIL while it sorts a file's lines.
_FILES_MIN = 8  # The oldest file goes as a whole, so it must be a small part of what is kept.
_UNWRITTEN_BYTES_MAX = 1 << 20


@dataclass
class AuditFile:
    """One file. The times are those of this node's clock."""

    path: Path
    number: int
    size: int
    written_at_ms: int
    # A cache for searches: a size of the file, and its lowest and highest line at that size.
    bounds: tuple[int, bytes, bytes] | None = None


class AuditFiles:
    """Appends lines, and gives up the oldest files to stay within a size and an age."""

    def __init__(self, folder: Path, category: str) -> None:
        self._folder = folder
        self._category = category
        self.files: deque[AuditFile] = deque()
        self._size = 0
        self._open: int | None = None  # The descriptor of the last file, if this run has made it.
        self._opened_at_ms = 0
        self.unwritten: deque[bytes] = deque()
        self.unwritten_bytes = 0
        self.lost = 0  # How many lines have been given up because they could not be written.
        self._unsynced: set[Path] = set()
        self._obsolete: list[Path] = []

    def load(self) -> None:
        """List the files that earlier runs have left."""
        pattern, found = re.compile(rf"{self._category}-(\d+)\.jsonl"), []
        for path in self._folder.glob(f"{self._category}-*"):
            if match := pattern.fullmatch(path.name):
                status = path.stat()
                written_at_ms = status.st_mtime_ns // 1_000_000
                found.append(AuditFile(path, int(match[1]), status.st_size, written_at_ms))
        self.files = deque(sorted(found, key=lambda file: file.number))
        self._size = sum(file.size for file in found)

    def add(self, line: bytes) -> None:
        """Hold a line, which ends with a newline, until the next `write`."""
        self.unwritten.append(line)
        self.unwritten_bytes += len(line)

    def write(self, now_ms: int, bytes_max: int, age_ms: int) -> None:
        """Write the lines that are held. On an `OSError` the rest of them stay held."""
        file_bytes = min(_FILE_BYTES_MAX, bytes_max // _FILES_MIN)
        while self.unwritten:
            is_old = now_ms - self._opened_at_ms > age_ms // _FILES_MIN
            if self._open is None or is_old or self.files[-1].size >= file_bytes:
                self._start_file(now_ms)
            self._append(file_bytes, now_ms)
        self.trim(now_ms, bytes_max, age_ms)

    def limit_unwritten(self) -> None:
        """Give up the newest lines beyond a bound. The oldest tell how the trouble began."""
        while self.unwritten_bytes > _UNWRITTEN_BYTES_MAX:
            self.unwritten_bytes -= len(self.unwritten.pop())
            self.lost += 1

    def trim(self, now_ms: int, bytes_max: int, age_ms: int) -> None:
        files = self.files
        while files and (self._size > bytes_max or files[0].written_at_ms < now_ms - age_ms):
            self._size -= files[0].size
            self._obsolete.append(files.popleft().path)
        if not files:
            self.close()

    def take_files_to_sync_and_remove(self) -> tuple[list[Path], list[Path]]:
        """Return the files to sync and the files to remove, for `sync_and_remove`."""
        paths = sorted(self._unsynced.difference(self._obsolete)), self._obsolete
        self._unsynced, self._obsolete = set(), []
        return paths

    def close(self) -> None:
        descriptor, self._open = self._open, None
        if descriptor is not None:
            with suppress(OSError):
                os.close(descriptor)

    def _start_file(self, now_ms: int) -> None:
        self.close()
        # A number is never used twice, since a removal may still be on its way.
        number = max(now_ms, self.files[-1].number + 1 if self.files else self._opened_at_ms + 1)
        path = self._folder / f"{self._category}-{number}.jsonl"
        self._folder.mkdir(0o700, exist_ok=True)
        self._open = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        self._opened_at_ms = now_ms
        self.files.append(AuditFile(path, number, 0, now_ms))

    def _append(self, file_bytes: int, now_ms: int) -> None:
        """Write as many lines as the last file takes. A retry overwrites what was cut short."""
        assert self._open is not None
        file, lines, size = self.files[-1], [], 0
        for line in self.unwritten:
            lines.append(line)
            size += len(line)
            if file.size + size >= file_bytes:
                break
        LocalFile(self._open).write(file.size, b"".join(lines))
        for _ in lines:
            self.unwritten.popleft()
        self.unwritten_bytes -= size
        self._size += size
        file.size, file.written_at_ms = file.size + size, now_ms
        self._unsynced.add(file.path)


def sync_and_remove(to_sync: list[Path], to_remove: list[Path]) -> None:
    """Make files durable, and remove others. This blocks."""
    for path in to_remove:
        path.unlink(missing_ok=True)
    for path in to_sync:
        with suppress(FileNotFoundError), path.open("rb") as file:
            flush_to_media(file.fileno())
    if to_sync:
        sync_directory(to_sync[0].parent)
