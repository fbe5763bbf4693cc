"""Holds back the messages that a queue moves, as flow control holds back a publisher."""

from typing import final

from leveret.broker.queue.feature import FeatureContext
from leveret.broker.queue.leadership import lagging_commit
from leveret.runtime.future import Future
from leveret.storage.queue.subqueue import Subqueue


@final
class Backpressure:
    """Makes moves wait for a read, the disk, the replicas or routing, and then wakes the queue."""

    def __init__(self, queue: FeatureContext) -> None:
        self._queue = queue
        self._backlog = queue.backlog
        self._flow_control = queue.broker.flow_control
        self._space = queue.broker.store.space
        self._awaited = Future(done=True)

    def allows_move(self) -> bool:
        flow_control = self._flow_control
        if self._awaited.done and (flow_control.is_disk_behind() or flow_control.is_routing_paused):
            self.wait_for(flow_control.next_change())
        if self._awaited.done:
            commit = lagging_commit(self._backlog)
            if commit is not None:
                self.wait_for(commit)
        return self._awaited.done

    def allows_move_from(self, subqueue: Subqueue, *, is_first: bool) -> bool:
        """Return whether the next message of a subqueue may move.

        Reading it back may itself be what congests memory, so the first of a turn does not wait.
        """
        is_in_memory = subqueue.memory_bytes > 0 and not self._space.is_critical
        if is_first and is_in_memory and not self._flow_control.is_routing_paused:
            return True
        return self.allows_move()

    def wait_for(self, future: Future) -> None:
        self._awaited = future
        future.then(self._queue.mark_changed)

    def stop(self) -> None:
        self._awaited.remove_callback(self._queue.mark_changed)
