import math
from collections import deque

from leveret.cluster.metadata.mirror import MetadataMirror

_OFFERS_MAX = 64


class LeaseGrant:
    """The latest moment since which someone waits for this node before confirming a change.

    An offer says "as of then I had nothing newer than this revision, and I wait for you". It counts
    once that revision is applied here. Times are from when the question was sent, by this node's
    clock, so an answer that lay in a buffer, or behind a frozen process, is worth no more for it.
    """

    def __init__(self, mirror: MetadataMirror) -> None:
        self._mirror = mirror
        self._offers: deque[tuple[int, float]] = deque()
        self._since = -math.inf
        self._first_revision: int | None = None  # Of the offers since the last interruption.
        self._asked_at = self._latest = -math.inf

    def extend(self, revision: int, asked_at: float) -> None:
        self.granted_at()
        if self._first_revision is None:
            self._first_revision = revision
            self._mirror.catch_up_to(revision)
        self._asked_at = asked_at
        if len(self._offers) >= _OFFERS_MAX:  # The oldest are the first to count.
            self._offers.pop()
        self._offers.append((revision, asked_at))

    def interrupt(self) -> None:
        """Note a break in the offers, during which changes may be confirmed without this node."""
        self.continuously_granted_at()
        self._first_revision = None

    def continuously_granted_at(self) -> float:
        """Like `since`, but only the first of an unbroken run of offers need be applied.

        Later changes still wait for this node, unless it lags for as long as a lease.
        """
        if self._first_revision is not None and self._first_revision <= self._mirror.revision:
            self._latest = max(self._latest, self._asked_at)
        return self._latest

    def granted_at(self) -> float:
        while self._offers and self._offers[0][0] <= self._mirror.revision:
            self._since = max(self._since, self._offers.popleft()[1])
        return self._since
