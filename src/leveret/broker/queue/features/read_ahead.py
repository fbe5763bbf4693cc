"""Reads paged-out messages ahead for a selector, which takes them from anywhere in a subqueue."""

from typing import Final, final

from mypy_extensions import i64

from leveret.storage.limits import StorageLimits
from leveret.storage.queue.seek import is_paged_out
from leveret.storage.queue.subqueue import Subqueue

_COUNT_MAX: Final = 1 << 14
_GROWTH: Final = 4
_OBJECT_BYTES: Final = 320  # About what a message's objects add to its stored size.


@final
class SelectorReadAhead:
    """Reads in batches the paged-out messages that a selector is likely to take next.

    A batch grows with how many were taken since the last, so a wrong forecast costs no more than a
    few times the work that was done.
    """

    def __init__(self, limits: StorageLimits) -> None:
        self._bytes_max: i64 = limits.message_memory_bytes // 4
        self.taken: i64 = 0  # Since the last read. The selector counts them.

    def count_to_read(self, subqueue: Subqueue, position: i64) -> i64:
        """Return how many messages to forecast, or 0 while another read is running."""
        segments = subqueue.open_segment_list()
        if segments.is_loading:
            return 0
        message_bytes = segments.segment_of(position).mean_size() + _OBJECT_BYTES
        count = min(_GROWTH * self.taken, self._bytes_max // message_bytes)
        return max(min(count, i64(_COUNT_MAX)), i64(1))

    def start(self, subqueue: Subqueue, position: i64, forecast: list[int]) -> None:
        """Start to read the message at a position, and then those that are likely to follow it."""
        self.taken = 0
        later: list[int] = [position]
        earlier: list[int] = []
        for other in forecast:
            if other != position and is_paged_out(subqueue, other):
                (later if other > position else earlier).append(other)
        subqueue.open_segment_list().load_only(sorted(later) + sorted(earlier), self._bytes_max)
