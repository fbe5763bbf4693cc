"""A session's unacknowledged deliveries, in order of tag, with no object for each."""

from __future__ import annotations

from typing import TYPE_CHECKING, Final, final

from librt.vecs import append, vec
from mypy_extensions import i64

from leveret.storage.entry import QueueEntry

if TYPE_CHECKING:
    from leveret.broker.session.subscription import Subscription

_HOLES_ALLOWED: Final = 1024


@final
class Settlement:
    """A delivery that an open transaction will settle."""

    def __init__(self, tag: i64, entry: QueueEntry, owner: Subscription, outcome: i64) -> None:
        self.tag = tag
        self.entry = entry
        self.subscription = owner
        self.outcome = outcome


def _tag_of(claim: Settlement) -> int:
    return claim.tag


@final
class UnackedDeliveries:
    """Three parallel arrays. A removal leaves a hole, and indexes hold until `tidy`."""

    def __init__(self) -> None:
        self.tags = vec[i64]()
        self.entries: list[QueueEntry | None] = []
        self.subscriptions: list[Subscription] = []
        self.start: i64 = 0  # All before this index are holes.
        self.count: i64 = 0

    def add(self, tag: i64, entry: QueueEntry, owner: Subscription) -> None:
        self.tags = append(self.tags, tag)
        self.entries.append(entry)
        self.subscriptions.append(owner)
        self.count += 1

    def find(self, tag: i64) -> i64:
        """The index of an outstanding tag, or -1."""
        index = self.index_after(tag) - 1
        found = index >= self.start and self.tags[index] == tag and self.entries[index] is not None
        return index if found else i64(-1)

    def index_after(self, tag: i64) -> i64:
        low = self.start
        high: i64 = len(self.tags)
        if low < high and self.tags[low] <= tag <= self.tags[high - 1]:
            index = low + tag - self.tags[low]  # Unless tags are missing between the two.
            if index < high and self.tags[index] == tag:
                return index + 1
        return self._search(tag, low)

    def remove(self, index: i64) -> QueueEntry | None:
        entry = self.entries[index]
        if entry is not None:
            self.entries[index] = None
            self.count -= 1
        return entry

    def compact(self) -> None:
        length: i64 = len(self.entries)
        while self.start < length and self.entries[self.start] is None:
            self.start += 1
        if self.start and 2 * self.start >= length:
            self.tags = self.tags[self.start :]
            del self.entries[: self.start], self.subscriptions[: self.start]
            self.start = 0
        elif length - self.start > 4 * self.count + _HOLES_ALLOWED:
            self._rebuild([])

    def restore(self, claims: list[Settlement]) -> None:
        """Make claimed deliveries outstanding again, in their holes if those are still there."""
        missing: list[Settlement] = []
        for claim in claims:
            index = self._search(claim.tag, 0) - 1
            if index >= 0 and self.tags[index] == claim.tag:
                self.entries[index] = claim.entry
                self.start = min(self.start, index)
                self.count += 1
            else:
                missing.append(claim)
        if missing:
            self._rebuild(sorted(missing, key=_tag_of, reverse=True))

    def has_older(self, owner: Subscription, tag: i64) -> bool:
        """Whether `owner` has a delivery outstanding with this tag or a lower one."""
        for index in range(self.start, self.index_after(tag)):
            if self.subscriptions[index] is owner and self.entries[index] is not None:
                return True
        return False

    def _search(self, tag: i64, low: i64) -> i64:
        """The first index from `low` whose tag is above this one."""
        high: i64 = len(self.tags)
        while low < high:
            middle = (low + high) >> 1
            if self.tags[middle] <= tag:
                low = middle + 1
            else:
                high = middle
        return low

    def _rebuild(self, highest_first: list[Settlement]) -> None:
        tags, entries, owners, start = self.tags, self.entries, self.subscriptions, self.start
        self.tags, self.entries, self.subscriptions = vec[i64](), [], []
        self.start = self.count = 0
        for index in range(start, i64(len(entries))):
            entry = entries[index]
            if entry is not None:
                while highest_first and highest_first[-1].tag < tags[index]:
                    self._add_claim(highest_first.pop())
                self.add(tags[index], entry, owners[index])
        while highest_first:
            self._add_claim(highest_first.pop())

    def _add_claim(self, claim: Settlement) -> None:
        self.add(claim.tag, claim.entry, claim.subscription)
