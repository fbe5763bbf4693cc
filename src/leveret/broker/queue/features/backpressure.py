from __future__ import annotations

from typing import TYPE_CHECKING, final

from leveret.runtime.future import Future
from leveret.storage.queue.subqueue import Subqueue

if TYPE_CHECKING:
    from leveret.broker.queue.queue import Queue


@final
class Backpressure:
    """Makes a queue's moves wait for a read, the disk or a held gate, and then wakes it."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._gate = queue.vhost.broker.flow_control
        self._awaited = Future(True)

    def is_over(self) -> bool:
        if self._awaited.done and (self._gate.is_disk_behind() or self._gate.is_routing_paused):
            self.until(self._gate.next_change())
        shipper = self._queue.backlog.replicator
        if self._awaited.done and shipper is not None and shipper.is_behind():
            self.until(shipper.committed())
        return self._awaited.done

    def is_over_for(self, subqueue: Subqueue, is_first: bool) -> bool:
        """Whether the next message of that subqueue may move.

        Reading it back may itself be what congests memory, so the first of a turn does not wait.
        """
        is_read = (
            subqueue.memory_bytes > 0 and not self._queue.vhost.context.store.space.is_critical
        )
        return (is_first and is_read and not self._gate.is_routing_paused) or self.is_over()

    def until(self, pending: Future) -> None:
        self._awaited = pending
        pending.then(self._queue.mark_changed)

    def stop(self) -> None:
        self._awaited.remove_callback(self._queue.mark_changed)
