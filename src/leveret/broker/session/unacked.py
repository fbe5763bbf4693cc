"""A session's unacknowledged deliveries, in the order of their tags."""

from operator import itemgetter
from typing import Final, Generic, TypeVar, final

from librt.vecs import append, vec
from mypy_extensions import i64

from leveret.storage.entry import QueueEntry

_HOLES_ALLOWED: Final = 1024

_Subscription = TypeVar("_Subscription")


@final
class UnackedDeliveries(Generic[_Subscription]):
    """Keeps deliveries in three parallel arrays, so that none needs an object of its own.

    A removal leaves a hole: its entry is None. Indexes stay valid until `compact` or `restore`.
    """

    def __init__(self) -> None:
        self.tags = vec[i64]()
        self.entries: list[QueueEntry | None] = []
        self.subscriptions: list[_Subscription] = []
        self.start: i64 = 0  # Everything before this index is a hole.
        self.count: i64 = 0

    def add(self, tag: i64, entry: QueueEntry, subscription: _Subscription) -> None:
        self.tags = append(self.tags, tag)
        self.entries.append(entry)
        self.subscriptions.append(subscription)
        self.count += 1

    def find(self, tag: i64) -> i64:
        """Return the index of an unacknowledged tag, or -1."""
        index = self.index_after(tag) - 1
        found = index >= self.start and self.tags[index] == tag and self.entries[index] is not None
        return index if found else i64(-1)

    def index_after(self, tag: i64) -> i64:
        """Return the first index whose tag is above `tag`."""
        low = self.start
        high: i64 = len(self.tags)
        if low < high and self.tags[low] <= tag <= self.tags[high - 1]:
            index = low + tag - self.tags[low]  # This is right if no tag is missing in between.
            if index < high and self.tags[index] == tag:
                return index + 1
        return self._search(tag, low)

    def remove(self, index: i64) -> QueueEntry | None:
        """Leave a hole at that index, and return the entry that was there."""
        entry = self.entries[index]
        if entry is not None:
            self.entries[index] = None
            self.count -= 1
        return entry

    def compact(self) -> None:
        """Drop the holes, if there are enough of them to pay for it."""
        length: i64 = len(self.entries)
        while self.start < length and self.entries[self.start] is None:
            self.start += 1
        if self.start and 2 * self.start >= length:
            self.tags = self.tags[self.start :]
            del self.entries[: self.start], self.subscriptions[: self.start]
            self.start = 0
        elif length - self.start > 4 * self.count + _HOLES_ALLOWED:
            self._rebuild([])

    def restore(self, deliveries: list[tuple[int, QueueEntry, _Subscription]]) -> None:
        """Put removed deliveries back, in their holes if those are still there."""
        missing: list[tuple[int, QueueEntry, _Subscription]] = []
        for tag, entry, subscription in deliveries:
            index = self._search(tag, 0) - 1
            if index >= 0 and self.tags[index] == tag:
                self.entries[index] = entry
                self.start = min(self.start, index)
                self.count += 1
            else:
                missing.append((tag, entry, subscription))
        if missing:
            self._rebuild(sorted(missing, key=itemgetter(0), reverse=True))

    def has_older(self, subscription: _Subscription, tag: i64) -> bool:
        """Return whether a subscription has a delivery with this tag or a lower one."""
        for index in range(self.start, self.index_after(tag)):
            if self.subscriptions[index] is subscription and self.entries[index] is not None:
                return True
        return False

    def _search(self, tag: i64, low: i64) -> i64:
        """Return the first index from `low` whose tag is above `tag`, by binary search."""
        high: i64 = len(self.tags)
        while low < high:
            middle = (low + high) >> 1
            if self.tags[middle] <= tag:
                low = middle + 1
            else:
                high = middle
        return low

    def _rebuild(self, highest_first: list[tuple[int, QueueEntry, _Subscription]]) -> None:
        """Rewrite the arrays without their holes, and merge in these deliveries."""
        tags, entries, subscriptions = self.tags, self.entries, self.subscriptions
        start, self.start, self.count = self.start, 0, 0
        self.tags, self.entries, self.subscriptions = vec[i64](), [], []
        for index in range(start, i64(len(entries))):
            entry = entries[index]
            if entry is not None:
                while highest_first and highest_first[-1][0] < tags[index]:
                    tag, restored, subscription = highest_first.pop()
                    self.add(tag, restored, subscription)
                self.add(tags[index], entry, subscriptions[index])
        for tag, restored, subscription in reversed(highest_first):
            self.add(tag, restored, subscription)
