"""Takes a queue out of service on this node: it is deleted, or lives on another from now on."""

from typing import Final

from leveret.broker.discards import QUEUE_DELETED
from leveret.broker.errors import not_found, precondition_failed
from leveret.broker.queue import fittings
from leveret.broker.queue.consumers import Consumers
from leveret.broker.queue.queue import Queue
from leveret.broker.queue.remote import RemoteQueue
from leveret.runtime.future import Future, do_nothing
from leveret.runtime.scheduler import Procedure

_POLL_MS: Final = 5
_STALL_MS_MAX: Final = 10_000


def close(queue: Queue) -> Future:
    """Stop making dead letters, and forward or park those that the queue still holds.

    A cluster does this before it agrees on a deletion, which takes the queue's copies away at once.
    The result fails if the letters stop moving.
    """
    closed, queue.is_closing = Future(), True
    queue.retry_outgoing()
    queue.scheduler.spawn(_await_letters(queue, closed))
    return closed


def reopen(queue: Queue) -> None:
    """Undo `close`, since the queue was not deleted after all."""
    queue.is_closing = False
    queue.on_commit()


def _await_letters(queue: Queue, closed: Future) -> Procedure:
    scheduler, backlog = queue.scheduler, queue.backlog
    left, progress_ms = queue.moving_count(), scheduler.now_ms
    while has_messages_to_move(queue) and queue.backlog is backlog:
        if queue.moving_count() != left:
            left, progress_ms = queue.moving_count(), scheduler.now_ms
        elif scheduler.now_ms - progress_ms > _STALL_MS_MAX:
            closed.fail(
                precondition_failed(
                    f"{queue.description()} holds {left} dead letters that can be neither forwarded"
                    " nor parked; wait for their nodes, or set the policy key 'park' to false"
                )
            )
            return
        yield scheduler.sleep(_POLL_MS)
    if queue.backlog is backlog:
        closed.resolve()
    else:
        closed.fail(not_found(f"{queue.description()} has changed its leader"))


def end(queue: Queue) -> None:
    """It has been deleted. Only the dead letters that it has already made still move."""
    queue.cancel_consumers()
    if queue.idle_timer is not None:
        queue.idle_timer.close()
    if queue.expiry is not None:
        queue.expiry.stop()
    queue.idle_timer = queue.expiry = queue.limit = None
    fittings.fit_keys(queue)
    queue.retry_outgoing()


def has_messages_to_move(queue: Queue) -> bool:
    return queue.moving_count() > 0 and queue.backlog.damage is None


def count_as_deleted(queue: Queue) -> None:
    """Count the messages of a deleted replicated queue, before its copy is taken away."""
    if queue.remote is None and not queue.backlog.dropped:
        queue.discards().count(QUEUE_DELETED, _messages_in(queue) + queue.unacked)


def _messages_in(queue: Queue) -> int:
    return queue.ready() + queue.delayed() + queue.moving_count()


def drop(queue: Queue) -> None:
    lost = _messages_in(queue)
    fittings.strip(queue)
    if queue.vhost.broker.peers is not None:
        queue.vhost.broker.peers.forget(queue)
    queue.delayed_exchange = None
    queue.discards().count(QUEUE_DELETED, lost)
    queue.backlog.drop()


def become_remote(queue: Queue, remote: RemoteQueue) -> None:
    """It lets go of its backlog, as it is. It must have no consumer."""
    fittings.strip(queue)
    backlog = queue.backlog
    queue.use(queue.vhost.context.store.empty_backlog(queue.id))
    queue.remote, queue.consumers, queue.takes_all = remote, Consumers(False), False
    queue.configure(queue.options)
    backlog.on_progress = do_nothing
    backlog.wake_readers()
