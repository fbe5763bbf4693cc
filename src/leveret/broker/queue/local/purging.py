"""Purges a queue that keeps a history, which must read each message, a slice at a time."""

from typing import Final, final

from mypy_extensions import i64

from leveret.broker.discards import PURGED
from leveret.broker.queue.leadership import lagging_commit
from leveret.broker.queue.local.feature_host import FeatureHost
from leveret.runtime.future import Future, next_turn
from leveret.storage.entry import QueueEntry
from leveret.storage.history import record
from leveret.storage.queue.seek import first_ready
from leveret.storage.queue.subqueue import Subqueue

_WORK_PER_TURN: Final = 4096


@final
class RecordedPurge:
    """Removes the ready and the delayed messages that a queue has now. Later ones stay.

    It goes on if the history stops recording, as a purge of the whole queue would take those too.
    """

    def __init__(self, local: FeatureHost) -> None:
        self._local = local
        self._flow_control = local.broker.flow_control
        self._work: i64 = 0
        self.count: i64 = 0

    async def run(self) -> bool:
        """Purge the queue, and return whether the purge is complete.

        It ends early if the broker stops, or the queue is damaged or leaves this node.
        """
        local, delays = self._local, self._local.delays
        subqueues = [each for each in local.backlog.subqueues.values() if each.is_deliverable]
        if delays is not None:
            subqueues = [*delays.subqueues, *subqueues]
            for entry in delays.take_due_batch():
                self._remove(entry)
        for subqueue, end in [(each, int(each.next_position)) for each in subqueues]:
            while self._can_go_on() and first_ready(subqueue, 0) < end:
                blocker = self._remove_some(subqueue, end)
                if blocker is None:
                    await next_turn()
                else:
                    await blocker.wait()
        await local.until_removed()
        return self._can_go_on()

    def _can_go_on(self) -> bool:
        local = self._local
        is_served_here = local.queue.backend is local and not local.queue.deleted
        return is_served_here and local.backlog.damage is None and not local.broker.stopping

    def _remove_some(self, subqueue: Subqueue, end: i64) -> Future | None:
        """Remove a turn's share. Return what to wait for, or None to wait for the next turn."""
        while self._work < _WORK_PER_TURN:
            entry = subqueue.peek()
            if entry is None and subqueue.ready:
                return self._local.backlog.next_progress()
            if entry is None or entry.position >= end:
                return Future(done=True)
            subqueue.take(entry)
            self._remove(entry)
        # This is asked only between shares, since a read may itself be what congests memory.
        self._work = 0
        if self._flow_control.is_disk_behind():
            return self._flow_control.next_change()
        return lagging_commit(self._local.backlog)

    def _remove(self, entry: QueueEntry) -> None:
        self._work += 1 + (i64(entry.size) >> 10)
        self.count += 1
        self._local.remove_as(entry, record.PURGED)
        self._local.count_discard(PURGED)
