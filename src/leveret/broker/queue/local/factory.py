"""Chooses the kind of local backend for a queue."""

from leveret.broker.queue.local.delayed_exchange_queue import DelayedExchangeQueue
from leveret.broker.queue.local.local_queue import LocalQueue
from leveret.broker.queue.local.parking_queue import ParkingQueue
from leveret.broker.queue.parking import PARKED_QUEUE
from leveret.broker.queue.queue import Queue
from leveret.storage.queue.backlog import Backlog


def make_local_queue(queue: Queue, backlog: Backlog) -> LocalQueue:
    """Return a backend that will serve the queue from that backlog, once it is started."""
    if queue.delayed_exchange is not None:
        return DelayedExchangeQueue(queue, backlog, queue.delayed_exchange)
    if queue.name == PARKED_QUEUE:
        return ParkingQueue(queue, backlog)
    return LocalQueue(queue, backlog)
