"""The format of a tenant record, which says whose the messages at some positions are.

A record has the header's name (a short string), the subqueue's key (8 bytes), the first position
(8), the one after the last (8), a count of names (2), the names (short strings), and then runs.
A run is its distance from the first position (4), its length (2), the number of its name (2) and
the mean size of its bodies (4).
"""

from typing import Final, final

from librt.strings import (
    BytesWriter,
    read_i64_be,
    read_u16_be,
    read_u32_be,
    write_i64_be,
    write_u16_be,
    write_u32_be,
)
from mypy_extensions import i64, u8, u16, u32

from leveret.broker.queue.features.tenants.tenant import RUN_LENGTH_MAX

_RUN_BYTES: Final = 12
_DISTANCE_MAX: Final = (1 << 32) - 1


@final
class RecordWriter:
    """Collects the runs of one subqueue's next record."""

    def __init__(self, subqueue_key: i64, first: i64) -> None:
        self.subqueue_key = subqueue_key
        self.first = first
        self.end = first
        self.count: i64 = 0
        self.size: i64 = 0  # Of the bodies.
        self._numbers: dict[bytes, int] = {}
        self._runs = BytesWriter()
        # The run that may still grow. It ends at `end`.
        self._name = b""
        self._length: i64 = 0
        self._run_size: i64 = 0

    def can_hold(self, position: i64) -> bool:
        return position - self.first <= _DISTANCE_MAX

    def add(self, name: bytes, position: i64, size: i64) -> None:
        if position != self.end or self._length == RUN_LENGTH_MAX or name != self._name:
            self._end_run()
            self._name = name
        self.end = position + 1
        self._length += 1
        self._run_size += size
        self.count += 1
        self.size += size

    def finish(self, header: bytes) -> bytes:
        self._end_run()
        out = BytesWriter()
        out.write(header)
        write_i64_be(out, self.subqueue_key)
        write_i64_be(out, self.first)
        write_i64_be(out, self.end)
        write_u16_be(out, u16(i64(len(self._numbers))))
        for name in self._numbers:
            out.append(u8(i64(len(name))))
            out.write(name)
        out.write(self._runs.getvalue())
        return out.getvalue()

    def _end_run(self) -> None:
        if self._length:
            number: i64 = self._numbers.setdefault(self._name, len(self._numbers))
            write_u32_be(self._runs, u32(self.end - self._length - self.first))
            write_u16_be(self._runs, u16(self._length))
            write_u16_be(self._runs, u16(number))
            write_u32_be(self._runs, u32(self._run_size // self._length))
            self._length = self._run_size = 0


@final
class RecordReader:
    """Steps through the runs of a record."""

    def __init__(self, body: bytes) -> None:
        at: i64 = 1 + body[0]
        self.header = body[:at]
        self.subqueue_key = read_i64_be(body, at)
        self.first = read_i64_be(body, at + 8)
        self.end = read_i64_be(body, at + 16)
        count = i64(read_u16_be(body, at + 24))
        at += 26
        self._names: list[bytes] = []
        for _ in range(count):
            self._names.append(body[at + 1 : at + 1 + body[at]])
            at += 1 + body[at]
        self._body, self._at = body, at
        # The current run.
        self.name = b""
        self.run_first: i64 = 0
        self.run_end: i64 = 0
        self.mean_size: i64 = 0

    def advance(self) -> bool:
        """Move to the next run. Return False if there is none."""
        body, at = self._body, self._at
        if at == len(body):
            return False
        self.run_first = self.first + i64(read_u32_be(body, at))
        self.run_end = self.run_first + i64(read_u16_be(body, at + 4))
        self.name = self._names[i64(read_u16_be(body, at + 6))]
        self.mean_size = i64(read_u32_be(body, at + 8))
        self._at += _RUN_BYTES
        return True
