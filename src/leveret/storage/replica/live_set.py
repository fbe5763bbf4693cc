"""Which of a queue's positions are live, as one copy tells another.

A page is an integer with one bit for each position, the first in the lowest place. So the size and
the work follow the length of the backlog, however scattered its messages are.
"""

from typing import Final, final

from librt.strings import BytesWriter, read_i64_be, write_i64_be
from mypy_extensions import i64

from leveret.storage.entry import SETTLED
from leveret.storage.message_codec import read_sized, write_sized
from leveret.storage.queue.backlog import Backlog
from leveret.storage.queue.subqueue import Subqueue
from leveret.storage.replica.operations import settle_range

_PAGE: Final = 8192

_Pages = dict[int, int]  # By their first position over `_PAGE`.


def encode_live_set(backlog: Backlog) -> bytes:
    """For each subqueue: its key, its bytes of bodies, how many pages, and each with its number."""
    out = BytesWriter()
    for subqueue in backlog.subqueues.values():
        pages = _pages_of(subqueue)
        for number in (subqueue.key, subqueue.durable_bytes, i64(len(pages))):
            write_i64_be(out, number)
        for page, bits in pages.items():
            write_i64_be(out, page)
            write_sized(out, bits.to_bytes((bits.bit_length() + 7) // 8, "big"))
    return out.getvalue()


@final
class LiveSet:
    """What `describe_live` has said of the leader's copy."""

    def __init__(self, data: bytes) -> None:
        self._pages: dict[int, _Pages] = {}
        self._bytes: dict[int, int] = {}
        at: i64 = 0
        while at < len(data):
            key, count = read_i64_be(data, at), read_i64_be(data, at + 16)
            self._bytes[key], self._pages[key] = read_i64_be(data, at + 8), {}
            at += 24
            for _ in range(count):
                bits = read_sized(data, at + 8)
                self._pages[key][read_i64_be(data, at)] = int.from_bytes(bits, "big")
                at += 12 + len(bits)

    def can_catch_up(self, backlog: Backlog) -> bool:
        """False if that copy lacks what no append can give it, or has too much to settle."""
        allowed = backlog.store.limits.catch_up_settles_max
        for subqueue in backlog.subqueues.values():
            own, wanted = _pages_of(subqueue), self._pages.get(subqueue.key, {})
            end = int(subqueue.next_position)
            for page, bits in wanted.items():
                lacking = bits & ~own.get(page, 0)
                if lacking and page * _PAGE + (lacking & -lacking).bit_length() <= end:
                    return False
            allowed -= len(_surplus(own, wanted, allowed))
        return allowed >= 0

    def settle_surplus(self, backlog: Backlog) -> None:
        for subqueue in backlog.subqueues.values():
            durable_bytes: i64 = self._bytes.get(subqueue.key, 0)
            for first, end in _surplus(
                _pages_of(subqueue), self._pages.get(subqueue.key, {}), None
            ):
                settle_range(subqueue, first, end, durable_bytes)


def _surplus(own: _Pages, wanted: _Pages, count_max: int | None) -> list[tuple[int, int]]:
    """The fewest ranges that hold all that is not wanted. It stops once they are too many.

    The leader needed an entry for each, so settling them takes no copy past the leader's index.
    """
    ranges: list[tuple[int, int]] = []
    is_open = False  # Nothing is wanted between the last range and here.
    for page in sorted(own.keys() | wanted.keys()):
        if count_max is not None and len(ranges) > count_max:
            break
        kept = wanted.get(page, 0)
        extra = own.get(page, 0) & ~kept
        if not extra:
            is_open = is_open and not kept
            continue
        going, staying = bin(extra)[:1:-1], bin(kept)[:1:-1]
        start = going.find("1")
        is_open = is_open and staying.find("1", 0, start) < 0
        while start >= 0:
            stop = staying.find("1", start)
            end = going.rfind("1", start, _PAGE if stop < 0 else stop) + 1
            first = ranges.pop()[0] if is_open else page * _PAGE + start
            ranges.append((first, page * _PAGE + end))
            start, is_open = going.find("1", end), stop < 0
    return ranges


def _pages_of(subqueue: Subqueue) -> _Pages:
    pages: _Pages = {}
    for segment in [] if subqueue.segment_list is None else subqueue.segment_list.segments:
        _add(pages, segment.first, segment.durable_bits())
    first: i64 = 0
    end: i64 = 0
    for entry in subqueue.tail:
        if entry.state != SETTLED:
            if entry.position != end:
                _add(pages, first, (1 << int(end - first)) - 1)
                first = entry.position
            end = entry.position + 1
    _add(pages, first, (1 << int(end - first)) - 1)
    return pages


def _add(pages: _Pages, first: int, bits: int) -> None:
    page, bits = first // _PAGE, bits << (first % _PAGE)
    while bits:
        rest = bits >> _PAGE
        pages[page] = pages.get(page, 0) | (bits ^ (rest << _PAGE))
        page, bits = page + 1, rest
