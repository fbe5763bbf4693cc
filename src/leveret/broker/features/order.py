"""Queues with several lanes: which lane a message joins, and which is served next."""

from abc import ABC, abstractmethod
from typing import final

from mypy_extensions import i64

from leveret.message.message import Message
from leveret.storage.backlog import Backlog
from leveret.storage.lane import Lane
from leveret.storage.lane_keys import RETRIED_LANES, is_retried


class LaneOrder(ABC):
    @abstractmethod
    def lane_for(self, message: Message) -> Lane: ...

    @abstractmethod
    def next_lane(self) -> Lane:
        """Called only while some message is ready."""

    def lane_for_retried(self, message: Message) -> Lane:
        return self.lane_for(message)

    def first_retried(self) -> Lane | None:
        """Of the lanes of retried messages that have one ready."""
        return None

    def lane_to_trim(self) -> Lane:
        return self.next_lane()

    def note_return(self, lane: Lane) -> None:
        """A message went back to its old position in this lane."""
        return


def serving_order(lane: Lane) -> int:
    """By priority, and within one the retried messages first."""
    return -2 * (lane.key - RETRIED_LANES) - 1 if is_retried(lane.key) else -2 * lane.key


@final
class Priorities(LaneOrder):
    """For each priority that has been used: one lane, and one more if a retry has come due."""

    def __init__(self, backlog: Backlog, priority_max: i64) -> None:
        self._backlog = backlog
        self._priority_max = priority_max
        self._highest_first: list[Lane] = []
        self._retried: list[Lane] = []
        self._sort()

    def lane_for(self, message: Message) -> Lane:
        return self._lane(min(message.priority, self._priority_max))

    def lane_for_retried(self, message: Message) -> Lane:
        return self._lane(RETRIED_LANES + min(message.priority, self._priority_max))

    def next_lane(self) -> Lane:
        lane = _first_with_ready(self._highest_first)
        assert lane is not None
        return lane

    def first_retried(self) -> Lane | None:
        return _first_with_ready(self._retried)

    def _lane(self, key: i64) -> Lane:
        lane = self._backlog.lanes.get(key)
        if lane is None:
            lane = self._backlog.lane(key)
            self._sort()
        return lane

    def _sort(self) -> None:
        lanes = [lane for lane in self._backlog.lanes.values() if lane.served]
        self._highest_first = sorted(lanes, key=serving_order)
        self._retried = [lane for lane in self._highest_first if is_retried(lane.key)]


def _first_with_ready(lanes: list[Lane]) -> Lane | None:
    for lane in lanes:
        if lane.ready:
            return lane
    return None
