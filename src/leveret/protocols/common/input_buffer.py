"""The bytes that a connection has read and not yet parsed.

A parser reads `data` in place, from `offset`. Bytes are copied only for a frame that spans reads,
and only once all of it has arrived, so parsing takes linear time however the input is split.
"""

from typing import Final, final

from mypy_extensions import i64

_SMALL_BYTES: Final = 1024  # Smaller reads are joined, since each chunk has a memory overhead.


@final
class InputBuffer:
    """The current chunk of input, and the chunks that have arrived after it."""

    def __init__(self) -> None:
        self.data = b""
        self.offset: i64 = 0
        self._later: list[bytes] = []  # The chunks that follow `data`.
        self._later_offset: i64 = 0  # How much of the first of them has been used.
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
        """Make `count` bytes available in `data` from `offset`, or return False if too few came.

        This may change both `data` and `offset`.
        """
        available = len(self.data) - self.offset
        if available >= count:
            return True
        if available + self._later_bytes < count:
            if 4 * available <= len(self.data):  # Otherwise a copy would free little.
                self.data, self.offset = self.data[self.offset :], 0
            return False
        if not available and len(self._later[0]) - self._later_offset >= count:
            self.data, self.offset, self._later_offset = self._later.pop(0), self._later_offset, 0
            self._later_bytes -= len(self.data) - self.offset
        else:
            self._join(count - available)
        return True

    def size(self) -> i64:
        return len(self.data) - self.offset + self._later_bytes

    def take_all(self) -> bytes:
        """Remove and return all the unparsed bytes."""
        self._join(self._later_bytes)
        data, self.data = self.data, b""
        return data

    def _join(self, missing: i64) -> None:
        """Replace `data` with its unparsed rest, followed by `missing` bytes of later chunks."""
        pieces = [memoryview(self.data)[self.offset :]]
        self._later_bytes -= missing
        used_up = 0
        while missing:
            piece, start = self._later[used_up], self._later_offset
            stop = min(i64(len(piece)), start + missing)
            pieces.append(memoryview(piece)[start:stop])
            missing -= stop - start
            self._later_offset = stop
            if stop == len(piece):
                used_up += 1
                self._later_offset = 0
        del self._later[:used_up]
        self.data, self.offset = b"".join(pieces), 0
