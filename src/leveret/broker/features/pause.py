from __future__ import annotations

from typing import TYPE_CHECKING, final

from leveret.runtime.pending import Pending
from leveret.storage.lane import Lane

if TYPE_CHECKING:
    from leveret.broker.queue import Queue


@final
class Pause:
    """Makes a queue's moves wait for a read, the disk or a held gate, and then wakes it."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._gate = queue.vhost.broker.gate
        self._awaited = Pending(True)

    def is_over(self) -> bool:
        if self._awaited.done and (self._gate.is_disk_behind() or self._gate.is_held):
            self.until(self._gate.changed())
        shipper = self._queue.backlog.shipper
        if self._awaited.done and shipper is not None and shipper.is_behind():
            self.until(shipper.committed())
        return self._awaited.done

    def is_over_for(self, lane: Lane, is_first: bool) -> bool:
        """Whether the next message of that lane may move.

        Reading it back may itself be what congests memory, so the first of a turn does not wait.
        """
        is_read = lane.weight > 0 and not lane.backlog.store.space.scarce
        return (is_first and is_read and not self._gate.is_held) or self.is_over()

    def until(self, pending: Pending) -> None:
        self._awaited = pending
        pending.then(self._queue.mark_changed)

    def stop(self) -> None:
        self._awaited.forget(self._queue.mark_changed)
