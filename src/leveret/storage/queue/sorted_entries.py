"""Entries in order of position, in a list that is cheap to insert into."""

from typing import Final, final

from mypy_extensions import i64

from leveret.storage.entry import READY, QueueEntry, index_of

_CHUNK_LENGTH_MAX: Final = 512
_PRUNE_AT_MIN: Final = 64


@final
class SortedEntries:
    """A sorted list that is split into chunks, so an insertion moves one chunk at most.

    An entry that stops being ready stays until it is first, or until the list has doubled.
    """

    def __init__(self) -> None:
        self.count: i64 = 0
        self.chunks: list[list[QueueEntry]] = []  # No chunk is empty.
        self._start: i64 = 0  # The first chunk's entries before this index have been removed.
        self._prune_at: i64 = _PRUNE_AT_MIN

    def first(self) -> QueueEntry:
        return self.chunks[0][self._start]

    def remove_first(self) -> None:
        self.count -= 1
        self._start += 1
        if self._start == len(self.chunks[0]):
            del self.chunks[0]
            self._start = 0

    def add(self, entry: QueueEntry) -> None:
        """Insert a ready entry. It replaces any entry with the same position."""
        if self.count >= self._prune_at:
            self._prune()
        if not self.count or self.chunks[-1][-1].position < entry.position:
            self._append(entry)
            return
        number = self._chunk_number(entry.position)
        chunk = self.chunks[number]
        index = self._index_in(number, entry.position)
        if chunk[index].position == entry.position:
            chunk[index] = entry
            return
        self.count += 1
        if not number and self._start and index == self._start:
            self._start -= 1
            chunk[self._start] = entry
            return
        chunk.insert(index, entry)
        if len(chunk) > _CHUNK_LENGTH_MAX:
            self._split(number)

    def find(self, position: i64) -> QueueEntry | None:
        number = self._chunk_number(position)
        if number == len(self.chunks):
            return None
        entry = self.chunks[number][self._index_in(number, position)]
        return entry if entry.position == position else None

    def chunk_from(self, position: i64) -> list[QueueEntry]:
        """Return the next few entries at or after a position, if there are any."""
        number = self._chunk_number(position)
        if number == len(self.chunks):
            return []
        return self.chunks[number][self._index_in(number, position) :]

    def to_list(self) -> list[QueueEntry]:
        entries: list[QueueEntry] = []
        for chunk in self.chunks:
            entries.extend(chunk)
        del entries[: self._start]
        return entries

    def clear(self) -> None:
        self.chunks.clear()
        self.count = self._start = 0

    def _append(self, entry: QueueEntry) -> None:
        if self.count and len(self.chunks[-1]) < _CHUNK_LENGTH_MAX:
            self.chunks[-1].append(entry)
        else:
            self.chunks.append([entry])
        self.count += 1

    def _split(self, number: i64) -> None:
        chunk = self.chunks[number]
        if not number:
            del chunk[: self._start]
            self._start = 0
        half: i64 = _CHUNK_LENGTH_MAX // 2
        if len(chunk) > half:
            self.chunks.insert(number + 1, chunk[half:])
            del chunk[half:]

    def _prune(self) -> None:
        entries = self.to_list()
        self.clear()
        for entry in entries:
            if entry.state == READY:
                self._append(entry)
        self._prune_at = 2 * self.count + _PRUNE_AT_MIN

    def _chunk_number(self, position: i64) -> i64:
        """Return the index of the first chunk that reaches a position, or the number of chunks."""
        low: i64 = 0
        high: i64 = len(self.chunks)
        while low < high:
            middle = (low + high) >> 1
            if self.chunks[middle][-1].position < position:
                low = middle + 1
            else:
                high = middle
        return low

    def _index_in(self, number: i64, position: i64) -> i64:
        return index_of(self.chunks[number], position, i64(0) if number else self._start)
