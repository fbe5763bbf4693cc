"""Opens a queue on the copy that leads, and takes it off again."""

from leveret.broker.queue.local.factory import make_local_queue
from leveret.broker.queue.local.local_queue import local_queue
from leveret.broker.queue.queue import Queue
from leveret.cluster.forwarding.forwarding import NO_LEADER, Forwarding
from leveret.runtime.future import Future
from leveret.storage.queue.backlog import Backlog


class Serving:
    def __init__(self, traffic: Forwarding, queue: Queue) -> None:
        self._traffic = traffic
        self._queue = queue
        self._term = 0
        self._opening = Future(True)

    def begin(self, backlog: Backlog, epoch: int) -> None:
        """At once, unless it has de-duplication keys to read first."""
        self._opening = self._queue.scheduler.spawn(self._open(backlog, epoch))

    def end(self) -> None:
        self._term += 1
        self._opening.cancel()
        queue, backlog = self._queue, self._queue.backlog
        if queue.is_local() and not backlog.dropped:
            self._traffic.follow(queue, NO_LEADER, 0)
            for subqueue in backlog.subqueues.values():
                subqueue.requeue_all()

    async def _open(self, backlog: Backlog, epoch: int) -> None:
        queue, term = self._queue, self._term

        def is_wanted() -> bool:
            return term == self._term and not queue.deleted and not queue.vhost.context.stopping

        if not is_wanted():
            return
        local = local_queue(queue)  # A queue that has just gained replicas is served here already.
        if local is None:
            for subqueue in backlog.subqueues.values():
                subqueue.requeue_all()
                # The last leader may have delivered any of the messages.
                subqueue.delivered_until = subqueue.next_position
            local = make_local_queue(queue, backlog)
            try:
                await local.preload()
            finally:
                if not is_wanted():
                    local.close()
            if not is_wanted():
                return
        assert backlog.replicator is not None
        backlog.replicator.on_commit = local.wake
        self._traffic.lead(queue, local, epoch)
