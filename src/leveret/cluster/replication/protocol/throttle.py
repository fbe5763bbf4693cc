import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable

PART_BYTES = 2 << 20  # What a part counts for, since it is read only once there is room.

_BYTES_MAX = 6 * PART_BYTES


class CatchUpThrottle:
    """What all queues share of the way to each node: room for catching up, and signs of work."""

    def __init__(self) -> None:
        self._taken: Counter[str] = Counter()
        self._waiting: defaultdict[str, deque[Callable[[], None]]] = defaultdict(deque)
        # When each node last stored something, for any queue.
        self.progress_at: defaultdict[str, float] = defaultdict(lambda: -math.inf)

    def take(self, node: str, size: int, again: Callable[[], None], is_urgent: bool) -> bool:
        """If there is no room, `again` is called when there may be."""
        if size and self._taken[node] >= _BYTES_MAX:
            waiting = self._waiting[node]
            waiting.insert(0 if is_urgent else len(waiting), again)
            return False
        self._taken[node] += size
        return True

    def give_back(self, node: str, size: int) -> None:
        self._taken[node] -= size
        waiting = self._waiting[node]
        while waiting and self._taken[node] < _BYTES_MAX:
            waiting.popleft()()

    def is_idle(self) -> bool:
        return not any(self._taken.values())
