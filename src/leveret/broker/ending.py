"""Takes a queue out of service on this node: it is deleted, or lives on another from now on."""

from leveret.broker import fittings
from leveret.broker.consumers import Consumers
from leveret.broker.discards import QUEUE_DELETED
from leveret.broker.queue import Queue
from leveret.broker.remote import Remote
from leveret.runtime.pending import do_nothing
from leveret.storage.backlog import Backlog


def end(queue: Queue) -> None:
    """It has been deleted. Only the dead letters that it has already made still move."""
    queue.let_go()
    if queue.lease is not None:
        queue.lease.retire()
    if queue.expiry is not None:
        queue.expiry.stop()
    queue.lease = queue.expiry = queue.limit = None
    fittings.fit_keys(queue)
    if queue.exits is not None:
        queue.exits.retry_now()


def has_letters_to_send(queue: Queue) -> bool:
    exits = queue.exits
    has_any = exits is not None and exits.waiting() + queue.outbox_ready() + queue.in_transit() > 0
    return has_any and queue.backlog.damage is None


def drop(queue: Queue) -> None:
    lost = queue.ready() + queue.delayed() + queue.outbox_ready() + queue.in_transit()
    if queue.exits is not None:
        lost += queue.exits.waiting()
    fittings.strip(queue)
    if queue.vhost.broker.peers is not None:
        queue.vhost.broker.peers.forget(queue)
    queue.delayed_exchange = None
    queue.discards().count(QUEUE_DELETED, lost)
    queue.backlog.drop()


def live_elsewhere(queue: Queue, remote: Remote) -> None:
    """It lets go of its backlog, as it is. It must have no consumer."""
    fittings.strip(queue)
    backlog = queue.backlog
    queue.use(Backlog(backlog.store, queue.id, False))
    queue.remote, queue.consumers, queue.takes_all = remote, Consumers(False), False
    queue.configure(queue.options)
    backlog.on_progress = do_nothing
    backlog.wake_readers()
