"""The input that a throttled connection reads ahead, to find the acks behind its publishes."""

from typing import Final, final

from mypy_extensions import i64

from leveret.broker.limits import Budget

HELD_BYTES_SHARE: Final = 256 << 10  # What any connection may hold.

_HELD_BYTES_MAX: Final = 4 << 20


@final
class ReadAheadShare:
    """One connection's part of the node's budget for holding more than `HELD_BYTES_SHARE`."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._reserved: i64 = 0

    def allows(self, held_bytes: i64) -> bool:
        """Return whether the connection may hold that much, and reserve it if need be."""
        missing = held_bytes - HELD_BYTES_SHARE - self._reserved
        if missing <= 0:
            return True
        if held_bytes > _HELD_BYTES_MAX or not self._budget.has_room(missing):
            return False
        self._reserved += missing
        self._budget.used += missing
        return True

    def release(self) -> None:
        self._budget.used -= self._reserved
        self._reserved = 0
