"""The queues that this node serves to the others."""

from typing import Final, final

from leveret.broker.queue.queue import Queue
from leveret.runtime.future import Future

_LAST_COMMITS_MAX: Final = 16_384


@final
class ServedQueues:
    """Finds a queue of this node by the key in a frame: its id, or its id plus its epoch."""

    def __init__(self) -> None:
        self.by_id: dict[int, Queue] = {}
        self.all_queues: dict[int, Queue] = {}  # Those of other nodes too.
        # All replicated queues, wherever they are led. A peer may not know yet that one is.
        self.replicated_ids: set[int] = set()
        self._led_by_key: dict[int, Queue] = {}
        self._key_by_id: dict[int, int] = {}
        # By key, the last commit of each recent epoch that ended here with nothing left to ack.
        self.last_commits: dict[int, Future] = {}

    def find(self, queue_key: int) -> Queue | None:
        return self.by_id.get(queue_key) or self._led_by_key.get(queue_key)

    def may_have_left(self, queue_key: int) -> bool:
        """Return whether a queue that is not served here may be served elsewhere."""
        return queue_key in self.all_queues and queue_key not in self.by_id

    def add(self, queue: Queue) -> None:
        self.by_id[queue.id] = queue

    def add_led(self, queue: Queue, epoch: int) -> None:
        """Serve a replicated queue, as its leader in that epoch."""
        self.by_id[queue.id] = self._led_by_key[queue.id + epoch] = queue
        self._key_by_id[queue.id] = queue.id + epoch

    def remove(self, queue: Queue) -> int | None:
        """Stop serving a queue. Return its key if this node was its leader."""
        self.by_id.pop(queue.id, None)
        queue_key = self._key_by_id.pop(queue.id, None)
        if queue_key is not None:
            del self._led_by_key[queue_key]
            if queue.backlog.replicator is not None and not queue.unacked:
                self._remember_last_commit(queue_key, queue.backlog.committed())
        return queue_key

    def _remember_last_commit(self, queue_key: int, commit: Future) -> None:
        self.last_commits[queue_key] = commit
        if len(self.last_commits) > _LAST_COMMITS_MAX:
            del self.last_commits[next(iter(self.last_commits))]
