"""Waits for a queue's dead letters to leave, before its deletion or a change of leader.

A cluster's deletion takes the queue's replicas away at once, and whatever they still hold.
"""

from typing import Final

from leveret.broker.errors import not_found, precondition_failed
from leveret.broker.queue.features.deduplication import Deduplication
from leveret.broker.queue.local.local_queue import feature_of
from leveret.broker.queue.moves.mover import Mover
from leveret.broker.queue.queue import Queue

_POLL_MS: Final = 5
_STALL_MS_MAX: Final = 10_000


async def drain(queue: Queue) -> None:
    """Wait until a queue has sent or parked its dead letters, after `Queue.begin_delete`.

    Refuse the deletion if they stop moving, or if this node stops serving the queue.
    """
    scheduler, backlog = queue.scheduler, queue.backlog
    left, progress_ms = queue.backend.moving_count(), scheduler.now_ms
    while queue.has_messages_to_move() and queue.backlog is backlog:
        if queue.backend.moving_count() != left:
            left, progress_ms = queue.backend.moving_count(), scheduler.now_ms
        elif scheduler.now_ms - progress_ms > _STALL_MS_MAX:
            raise precondition_failed(
                f"{queue.description()} holds {left} dead letters that can be neither forwarded"
                " nor parked; wait for their nodes, or set the policy key 'park' to false"
            )
        await scheduler.sleep(_POLL_MS)
    if queue.backlog is not backlog or not queue.is_local():
        raise not_found(f"{queue.description()} has changed its leader")


def prepare_hand_over(queue: Queue) -> bool:
    """Pause the sending of dead letters, and return whether the queue can stop being served now.

    The next leader or start would send a dead letter that is still in flight again.
    """
    keys, mover = feature_of(queue, Deduplication), feature_of(queue, Mover)
    if keys is not None and not keys.making_durable.done:
        return False
    return mover is None or mover.prepare_hand_over()
