"""The bytes that a connection has read and not yet parsed.

A parser reads `data` by offset from `at`. Only a unit that a read has cut is copied together, and
only once all of it is there, so parsing is linear however the bytes are split.
"""

from typing import Final, final

from mypy_extensions import i64

_SMALL_BYTES: Final = 1024  # Reads this small are joined, as each piece has a cost in memory.


@final
class InputBuffer:
    def __init__(self) -> None:
        self.data = b""
        self.offset: i64 = 0
        self._later: list[bytes] = []  # Follows `data`. The first is used up to `_later_at`.
        self._later_at: i64 = 0
        self._later_bytes: i64 = 0

    def add(self, data: bytes) -> None:
        later = self._later
        if not later and self.offset == len(self.data):
            self.data, self.offset = data, 0
            return
        if later and len(later[-1]) + len(data) < _SMALL_BYTES:
            later[-1] += data
        else:
            later.append(data)
        self._later_bytes += len(data)

    def ensure(self, count: i64) -> bool:
        """Have `data` hold `count` bytes from `at`, if they have come. It may change both."""
        here = len(self.data) - self.offset
        if here >= count:
            return True
        if here + self._later_bytes < count:
            if 4 * here <= len(self.data):  # Otherwise a copy would free little.
                self.data, self.offset = self.data[self.offset :], 0
            return False
        if not here and len(self._later[0]) - self._later_at >= count:
            self.data, self.offset, self._later_at = self._later.pop(0), self._later_at, 0
            self._later_bytes -= len(self.data) - self.offset
        else:
            self._join(count - here)
        return True

    def take_all(self) -> bytes:
        self._join(self._later_bytes)
        data, self.data = self.data, b""
        return data

    def _join(self, missing: i64) -> None:
        pieces = [memoryview(self.data)[self.offset :]]
        self._later_bytes -= missing
        used_up = 0
        while missing:
            piece, start = self._later[used_up], self._later_at
            stop = min(i64(len(piece)), start + missing)
            pieces.append(memoryview(piece)[start:stop])
            missing -= stop - start
            self._later_at = stop
            if stop == len(piece):
                used_up += 1
                self._later_at = 0
        del self._later[:used_up]
        self.data, self.offset = b"".join(pieces), 0
