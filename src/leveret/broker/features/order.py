"""Queues with several lanes: which lane a message joins, and which is served next."""

from abc import ABC, abstractmethod
from typing import Final, final

from mypy_extensions import i64

from leveret.message.message import Message
from leveret.storage.backlog import Backlog
from leveret.storage.lane import Lane

MAIN_LANE: Final = 0
OUTBOX_LANE: Final = 256  # Dead letters that wait to be forwarded. No consumer sees them.


class LaneOrder(ABC):
    @abstractmethod
    def lane_for(self, message: Message) -> Lane: ...

    @abstractmethod
    def next_lane(self) -> Lane:
        """Called only while some message is ready."""

    def lane_to_trim(self) -> Lane:
        return self.next_lane()

    def note_return(self, lane: Lane) -> None:
        """A message went back to its old position in this lane."""
        return


def _falling_key(lane: Lane) -> int:
    return -lane.key


@final
class Priorities(LaneOrder):
    """One lane for each priority that has been used."""

    def __init__(self, backlog: Backlog, priority_max: i64) -> None:
        self._backlog = backlog
        self._priority_max = priority_max
        self._highest_first: list[Lane] = []
        self._sort()

    def lane_for(self, message: Message) -> Lane:
        priority = min(message.priority, self._priority_max)
        lane = self._backlog.lanes.get(priority)
        if lane is None:
            lane = self._backlog.lane(priority)
            self._sort()
        return lane

    def next_lane(self) -> Lane:
        for lane in self._highest_first:
            if lane.ready:
                return lane
        raise AssertionError("no lane has a ready message")

    def _sort(self) -> None:
        lanes = [lane for lane in self._backlog.lanes.values() if lane.key != OUTBOX_LANE]
        self._highest_first = sorted(lanes, key=_falling_key)
