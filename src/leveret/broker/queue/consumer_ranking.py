"""The order in which consumers become a queue's single active consumer."""

import heapq
from typing import Generic, TypeVar, final

_Consumer = TypeVar("_Consumer")


@final
class ConsumerRanking(Generic[_Consumer]):
    """Ranks consumers by priority, and then by age. No operation looks at all of them."""

    def __init__(self) -> None:
        self._consumers: dict[int, _Consumer] = {}  # By a number that rises with each one added.
        self._numbers: dict[_Consumer, int] = {}
        # Pairs of negated priority and number. Those of removed consumers are dropped lazily.
        self._heap: list[tuple[int, int]] = []
        self._last_number = 0

    def add(self, consumer: _Consumer, priority: int) -> None:
        self._last_number += 1
        self._consumers[self._last_number] = consumer
        self._numbers[consumer] = self._last_number
        heapq.heappush(self._heap, (-priority, self._last_number))

    def remove(self, consumer: _Consumer) -> None:
        del self._consumers[self._numbers.pop(consumer)]
        if len(self._heap) > 2 * len(self._consumers):
            self._heap = sorted([item for item in self._heap if item[1] in self._consumers])

    def first(self) -> _Consumer | None:
        heap = self._heap
        while heap and heap[0][1] not in self._consumers:
            heapq.heappop(heap)
        return self._consumers[heap[0][1]] if heap else None
