"""The positions that are live on a leader, from which a follower learns what to remove.

The set is a bitmap in pages. Each page is an integer whose lowest bit is the page's first position.
So the size and the work follow the length of the backlog, however scattered its messages are.
"""

from typing import Final, final

from librt.strings import BytesWriter, read_i64_be, write_i64_be
from mypy_extensions import i64

from leveret.storage.entry import DETACHED
from leveret.storage.message_codec import read_sized, write_sized
from leveret.storage.queue.backlog import Backlog
from leveret.storage.queue.subqueue import Subqueue
from leveret.storage.replica.operations import remove_range

_PAGE_POSITIONS: Final = 8192

_Pages = dict[int, int]  # The bitmaps, by page number.


def encode_live_set(backlog: Backlog) -> bytes:
    """Encode each subqueue's key, durable bytes, number of pages, and numbered pages."""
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
    """The decoded result of the leader's `encode_live_set`."""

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
        """Return whether appending and a bounded number of removals can make a follower equal."""
        allowed = backlog.resources.limits.catch_up_removals_max
        for subqueue in backlog.subqueues.values():
            own, wanted = _pages_of(subqueue), self._pages.get(subqueue.key, {})
            end = int(subqueue.next_position)
            for page, bits in wanted.items():
                missing = bits & ~own.get(page, 0)
                if missing and page * _PAGE_POSITIONS + (missing & -missing).bit_length() <= end:
                    return False
            allowed -= len(_surplus(own, wanted, allowed))
        return allowed >= 0

    def remove_surplus(self, backlog: Backlog) -> None:
        """Remove a follower's messages that are not live on the leader."""
        for subqueue in backlog.subqueues.values():
            durable_bytes: i64 = self._bytes.get(subqueue.key, 0)
            for first, end in _surplus(
                _pages_of(subqueue), self._pages.get(subqueue.key, {}), None
            ):
                remove_range(subqueue, first, end, durable_bytes)


def _surplus(own: _Pages, wanted: _Pages, count_max: int | None) -> list[tuple[int, int]]:
    """Return the fewest ranges that cover all unwanted positions. Stop soon after `count_max`.

    The leader needed an operation for each range, so settling them takes no follower past the
    leader's index.
    """
    ranges: list[tuple[int, int]] = []
    is_open = False  # The last range can grow, as nothing is wanted between it and here.
    for page in sorted(own.keys() | wanted.keys()):
        if count_max is not None and len(ranges) > count_max:
            break
        kept = wanted.get(page, 0)
        extra = own.get(page, 0) & ~kept
        if not extra:
            is_open = is_open and not kept
            continue
        # As strings with the lowest bit first, these can be searched at the speed of C.
        extra_digits, kept_digits = bin(extra)[:1:-1], bin(kept)[:1:-1]
        start = extra_digits.find("1")
        is_open = is_open and kept_digits.find("1", 0, start) < 0
        while start >= 0:
            stop = kept_digits.find("1", start)
            end = extra_digits.rfind("1", start, _PAGE_POSITIONS if stop < 0 else stop) + 1
            first = ranges.pop()[0] if is_open else page * _PAGE_POSITIONS + start
            ranges.append((first, page * _PAGE_POSITIONS + end))
            start, is_open = extra_digits.find("1", end), stop < 0
    return ranges


def _pages_of(subqueue: Subqueue) -> _Pages:
    pages: _Pages = {}
    for segment in subqueue.segments():
        _add_bits(pages, segment.first, segment.durable_bits())
    first: i64 = 0
    end: i64 = 0
    for entry in subqueue.tail:
        if entry.state != DETACHED:
            if entry.position != end:
                _add_bits(pages, first, (1 << int(end - first)) - 1)
                first = entry.position
            end = entry.position + 1
    _add_bits(pages, first, (1 << int(end - first)) - 1)
    return pages


def _add_bits(pages: _Pages, first: int, bits: int) -> None:
    """Add a bitmap whose lowest bit is the position `first`."""
    page, bits = first // _PAGE_POSITIONS, bits << (first % _PAGE_POSITIONS)
    while bits:
        higher = bits >> _PAGE_POSITIONS
        pages[page] = pages.get(page, 0) | (bits ^ (higher << _PAGE_POSITIONS))
        page, bits = page + 1, higher
