"""Opens a queue on the copy that leads, and takes it off again."""

from leveret.broker.features.deduplication import Deduplication
from leveret.broker.queue import Queue
from leveret.cluster.traffic.traffic import Traffic
from leveret.runtime.scheduler import Procedure
from leveret.storage.backlog import Backlog


class Serving:
    def __init__(self, traffic: Traffic, queue: Queue) -> None:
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
            self._traffic.follow(queue, "", 0, True)
            for lane in backlog.lanes.values():
                lane.begin_era()

    def _open(self, backlog: Backlog, epoch: int) -> Procedure:
        queue, term = self._queue, self._term

        def is_wanted() -> bool:
            return term == self._term and not queue.deleted and not queue.vhost.broker.stopping

        if queue.remote is not None and is_wanted():
            for lane in backlog.lanes.values():
                lane.begin_era()
                lane.delivered_until = lane.next_position  # The last leader may have delivered any.
            if queue.options.deduplicates:
                keys = Deduplication(queue, backlog)
                for awaited in keys.load():
                    yield awaited
                    if not is_wanted():
                        keys.stop()
                        return
                queue.deduplication = keys
        if is_wanted():
            assert backlog.shipper is not None
            backlog.shipper.on_commit = queue.note_commit
            self._traffic.lead(queue, backlog, epoch)
