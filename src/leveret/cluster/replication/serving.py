"""Opens a queue on the copy that leads, and takes it off again."""

from leveret.broker.queue.features.deduplication import Deduplication
from leveret.broker.queue.queue import Queue
from leveret.cluster.forwarding.forwarding import NO_LEADER, Forwarding
from leveret.runtime.scheduler import Procedure
from leveret.storage.queue.backlog import Backlog


class Serving:
    def __init__(self, traffic: Forwarding, queue: Queue) -> None:
        self._traffic = traffic
        self._queue = queue
        self._term = 0

    def begin(self, backlog: Backlog, epoch: int) -> None:
        """At once, unless it has de-duplication keys to read first."""
        self._queue.scheduler.spawn(self._open(backlog, epoch))

    def end(self) -> None:
        self._term += 1
        queue, backlog = self._queue, self._queue.backlog
        if queue.remote is None and not backlog.dropped:
            self._traffic.follow(queue, NO_LEADER, 0)
            for subqueue in backlog.subqueues.values():
                subqueue.requeue_all()

    def _open(self, backlog: Backlog, epoch: int) -> Procedure:
        queue, term = self._queue, self._term

        def is_wanted() -> bool:
            return term == self._term and not queue.deleted and not queue.vhost.broker.stopping

        if queue.remote is not None and is_wanted():
            for subqueue in backlog.subqueues.values():
                subqueue.requeue_all()
                subqueue.delivered_until = (
                    subqueue.next_position
                )  # The last leader may have delivered any.
            if queue.options.deduplicates:
                keys = Deduplication(queue, backlog)
                for awaited in keys.load():
                    yield awaited
                    if not is_wanted():
                        keys.stop()
                        return
                queue.deduplication = keys
        if is_wanted():
            assert backlog.replicator is not None
            backlog.replicator.on_commit = queue.on_commit
            self._traffic.lead(queue, backlog, epoch)
