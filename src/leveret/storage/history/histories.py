"""All the histories of a node, and how they shrink to keep the disk alarm off."""

import heapq
import logging
from typing import Final, final

from mypy_extensions import i64

from leveret.runtime.scheduler import STORE, PhaseTask
from leveret.storage.history.writer import HistoryWriter
from leveret.storage.layout import history_id, is_history_id
from leveret.storage.queue.backlog import Backlog
from leveret.storage.stream.log import StreamLog
from leveret.storage.stream.streams import Streams

_log: Final = logging.getLogger("leveret.storage")

# A history's `replica_state`. Having one leaves the commits of the log to its queue.
_DURABLE: Final = b"durable"
_TRANSIENT: Final = b"transient"

_QUIET_MS: Final = 60_000  # A shortage of space is over once none has been felt for this long.


@final
class Histories:
    """Finds each backlog's history, and keeps them all within the disk's spare space."""

    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._scheduler = scheduler = streams.resources.scheduler
        self._logs: dict[int, StreamLog] = {}  # By the id of the backlog.
        # The journal may grow by this much between two checks of the free space.
        self._margin_bytes: i64 = 2 * streams.resources.limits.checkpoint_bytes
        self._room_bytes: i64 = 1 << 60  # How much they may still grow.
        self.is_paused = False  # There is no room, and nothing left to remove.
        self._short_until_ms: i64 = 0
        self._shrinking = PhaseTask(scheduler, STORE, self._shrink)

    def finish_recovery(self) -> None:
        """List the recovered histories, and remove those of queues that were not durable."""
        for log in list(self._streams.logs.values()):
            if is_history_id(log.id):
                if log.replica_state == _TRANSIENT:
                    log.drop()
                else:
                    self._logs[log.id - history_id(0)] = log

    def find(self, backlog: Backlog) -> StreamLog | None:
        return self._logs.get(backlog.id)

    def open(self, backlog: Backlog) -> StreamLog:
        """Return a backlog's history, and create it if there is none."""
        log = self._logs[backlog.id] = self._streams.open(history_id(backlog.id))
        log.requests_sync = False
        if not len(log.replica_state):
            log.set_replica_state(_DURABLE if backlog.durable else _TRANSIENT)
        return log

    def open_writer(self, backlog: Backlog) -> HistoryWriter:
        return HistoryWriter(self.open(backlog), backlog, self._count_stored)

    def clear(self, backlog: Backlog) -> None:
        """Remove any records of a queue that this node serves, and that keeps no history now."""
        log = self.find(backlog)
        if log is not None and log.segments:
            writer = self.open_writer(backlog)
            writer.clear()
            writer.close()

    def drop(self, backlog_id: int) -> None:
        log = self._logs.pop(backlog_id, None)
        if log is not None:
            log.drop()

    def is_short_of_space(self) -> bool:
        """Return whether a history has lately lost records for want of disk space."""
        return self._scheduler.now_ms < self._short_until_ms

    def make_room(self, headroom_bytes: int) -> int:
        """Shrink the histories if the disk is short, and return the bytes freed.

        `headroom_bytes` is the disk's free space above the alarm's threshold.
        """
        room_bytes = self._room_bytes = min(headroom_bytes, 1 << 60) - self._margin_bytes
        self._shrink()
        return self._room_bytes - room_bytes

    def _count_stored(self, size: int) -> None:
        self._room_bytes -= size
        if self._room_bytes < 0:
            self._shrinking.schedule()

    def _shrink(self) -> None:
        """Remove the oldest segment of the largest history, until there is room."""
        if self._room_bytes < 0 and self._logs:
            largest = [(-log.size_bytes, key) for key, log in self._logs.items() if log.segments]
            heapq.heapify(largest)
            if largest:
                self.note_shortage()
            while largest and self._room_bytes < 0:
                key = heapq.heappop(largest)[1]
                if self._remove_oldest(self._logs[key]) and self._logs[key].segments:
                    heapq.heappush(largest, (-self._logs[key].size_bytes, key))
        self.is_paused = self._room_bytes < 0

    def _remove_oldest(self, log: StreamLog) -> bool:
        size_before, end_offset = log.size_bytes, log.segments[0].end_offset
        if end_offset <= log.committed_offset:
            log.move_start(end_offset)
        self._room_bytes += size_before - log.size_bytes
        return log.size_bytes < size_before

    def note_shortage(self) -> None:
        if not self.is_short_of_space():
            _log.warning("Histories are losing records, to keep the disk alarm off.")
        self._short_until_ms = self._scheduler.now_ms + _QUIET_MS
