from collections import Counter, defaultdict, deque
from collections.abc import Callable

_PARTS_MAX = 6


class Throttle:
    """Bounds the parts on their way to each node, over all queues."""

    def __init__(self) -> None:
        self._taken: Counter[str] = Counter()
        self._waiting: defaultdict[str, deque[Callable[[], None]]] = defaultdict(deque)

    def take(self, node: str, again: Callable[[], None], is_urgent: bool) -> bool:
        """If there is no room, `again` is called when there may be."""
        if self._taken[node] >= _PARTS_MAX:
            waiting = self._waiting[node]
            waiting.insert(0 if is_urgent else len(waiting), again)
            return False
        self._taken[node] += 1
        return True

    def give_back(self, node: str, parts: int) -> None:
        self._taken[node] -= parts
        waiting = self._waiting[node]
        while waiting and self._taken[node] < _PARTS_MAX:
            waiting.popleft()()

    def is_idle(self) -> bool:
        return not any(self._taken.values())
