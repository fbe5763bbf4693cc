"""Turns for the tenants of a queue that has ordered groups too."""

import heapq
from typing import Final, final

from mypy_extensions import i64

_TENANT_BYTES: Final = 224
_TURNS_ALLOWED: Final = 1 << 14


@final
class Rounds:
    """Lets one message of each tenant become deliverable in each round, and holds the others back.

    A message is known by its sort key in the `GroupIndex`, of which the lowest goes first.
    """

    def __init__(self) -> None:
        self._heaps: dict[bytes, list[int]] = {}  # Of each tenant that has a turn in this round.
        self.held_back: i64 = 0

    def memory_bytes(self) -> i64:
        return _TENANT_BYTES * i64(len(self._heaps))

    def admit(self, sort_key: i64, tenant: bytes) -> bool:
        """Return True if a message gets a turn in this round. Otherwise keep it for a later one."""
        heap = self._heaps.get(tenant)
        if heap is None:
            self._heaps[tenant] = []
            return True
        heapq.heappush(heap, sort_key)
        self.held_back += 1
        return False

    def is_over(self, turns_left: i64) -> bool:
        """Return whether a round has ended, or new tenants have prolonged it for too long."""
        return not turns_left or len(self._heaps) > 2 * turns_left + _TURNS_ALLOWED

    def begin_next(self) -> list[int]:
        """Return the sort keys that have a turn in the next round."""
        self._heaps = {tenant: heap for tenant, heap in self._heaps.items() if heap}
        self.held_back -= len(self._heaps)
        return [heapq.heappop(heap) for heap in self._heaps.values()]

    def forecast(self, count: i64) -> list[int]:
        """Return up to `count` sort keys that are likely to have a turn soon."""
        sort_keys: list[int] = []
        each = 1 + count // max(i64(len(self._heaps)), i64(1))
        for heap in self._heaps.values():
            if len(sort_keys) >= count:
                break
            sort_keys.extend(heap[:each])
        return sort_keys[:count]
