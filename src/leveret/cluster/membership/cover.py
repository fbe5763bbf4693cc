import math
from collections import deque

from leveret.cluster.etcd.mirror import Mirror

_OFFERS_MAX = 64


class Cover:
    """The latest moment since which someone waits for this node before confirming a change.

    An offer says "as of then I had nothing newer than this revision, and I wait for you". It counts
    once that revision is applied here. Times are from when the question was sent, by this node's
    clock, so an answer that lay in a buffer, or behind a frozen process, is worth no more for it.
    """

    def __init__(self, mirror: Mirror) -> None:
        self._mirror = mirror
        self._offers: deque[tuple[int, float]] = deque()
        self._since = -math.inf

    def offer(self, revision: int, asked_at: float) -> None:
        self.since()
        self._mirror.want(revision)
        if len(self._offers) < _OFFERS_MAX:  # The oldest are the first to count.
            self._offers.append((revision, asked_at))

    def since(self) -> float:
        while self._offers and self._offers[0][0] <= self._mirror.revision:
            self._since = max(self._since, self._offers.popleft()[1])
        return self._since
