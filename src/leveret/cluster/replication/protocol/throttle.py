"""Bounds the snapshot data in flight to each node, over all queues."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable

CHUNK_BYTES = 2 << 20  # What every chunk counts for, since it is read only once there is room.

_IN_FLIGHT_BYTES_MAX = 6 * CHUNK_BYTES


class CatchUpThrottle:
    """Shares the way to each node among this node's leaders, and records each node's progress."""

    def __init__(self) -> None:
        self.in_flight_bytes: Counter[str] = Counter()
        self._waiters: defaultdict[str, deque[Callable[[], None]]] = defaultdict(deque)
        # When each node last acked something, for any queue.
        self.progress_at: defaultdict[str, float] = defaultdict(lambda: -math.inf)

    def acquire(self, node: str, size: int, retry: Callable[[], None], *, is_urgent: bool) -> bool:
        """Reserve room for `size` bytes. If there is none, return False and call `retry` later."""
        if size and self.in_flight_bytes[node] >= _IN_FLIGHT_BYTES_MAX:
            waiters = self._waiters[node]
            waiters.insert(0 if is_urgent else len(waiters), retry)
            return False
        self.in_flight_bytes[node] += size
        return True

    def release(self, node: str, size: int) -> None:
        self.in_flight_bytes[node] -= size
        waiters = self._waiters[node]
        while waiters and self.in_flight_bytes[node] < _IN_FLIGHT_BYTES_MAX:
            waiters.popleft()()
