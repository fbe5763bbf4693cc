"""Opens a queue on its replica when this node becomes its leader, and closes it afterwards."""

from leveret.broker.queue.features.deduplication import Deduplication
from leveret.broker.queue.local.factory import make_local_queue
from leveret.broker.queue.local.local_queue import feature_of, local_queue
from leveret.broker.queue.queue import Queue
from leveret.broker.queue.redelivery import flag_all_as_redelivered
from leveret.cluster.forwarding.forwarding import NO_LEADER, Forwarding
from leveret.runtime.future import Future
from leveret.storage.queue.backlog import Backlog


class ServingSwitch:
    """Switches one queue between a local backend on this node's replica, and a proxy."""

    def __init__(self, forwarding: Forwarding, queue: Queue) -> None:
        self._forwarding = forwarding
        self._queue = queue
        self._end_count = 0  # Lets `_open` notice that `end` was called while it waited.
        self._opening = Future(done=True)

    def begin(self, backlog: Backlog, epoch: int) -> None:
        """Serve the queue from a backlog: at once, unless de-duplication keys must be read."""
        self._opening = self._queue.scheduler.spawn(self._open(backlog, epoch))

    def end(self) -> None:
        """Make the queue's clients wait for the next leader, and requeue what they had taken."""
        self._end_count += 1
        self._opening.cancel()
        queue, backlog = self._queue, self._queue.backlog
        if queue.is_local() and not backlog.dropped:
            self._forwarding.forward_to_leader(queue, NO_LEADER, 0)
            for subqueue in backlog.subqueues.values():
                subqueue.requeue_all()

    async def _open(self, backlog: Backlog, epoch: int) -> None:
        queue, count = self._queue, self._end_count

        def is_wanted() -> bool:
            return count == self._end_count and not (queue.deleted or queue.vhost.context.stopping)

        if not is_wanted():
            return
        local = local_queue(queue)  # A queue that has just gained replicas is served here already.
        if local is None:
            for subqueue in backlog.subqueues.values():
                subqueue.requeue_all()
            flag_all_as_redelivered(backlog)  # The last leader may have delivered any of them.
            local = make_local_queue(queue, backlog)
            try:
                await local.preload()
            finally:
                if not is_wanted():
                    local.close()
            if not is_wanted():
                return
        elif (deduplication := feature_of(queue, Deduplication)) is not None:
            deduplication.make_keys_durable()
        assert backlog.replicator is not None
        backlog.replicator.on_commit = local.wake
        self._forwarding.lead(queue, local, epoch)
