"""What a queue holds at one moment, in a form that can travel between nodes."""

from msgspec import Struct, field

from leveret.broker.queue.local.local_queue import local_queue
from leveret.broker.queue.queue import Queue


class QueueContents(Struct):
    """The counts that a dry run needs. The encoded names are part of the format between nodes."""

    ready: int
    delayed: int
    waiting_bytes: int  # The size of the ready and the delayed messages.
    unacked: int
    outgoing: int = field(name="letters")  # Dead letters and due messages not yet in their targets.
    consumers: int
    is_refusing: bool = field(name="refuses")  # The queue is full, and would refuse a publish.
    is_moving: bool  # A move holds some messages, which are in none of these counts.


def contents_of(queue: Queue) -> QueueContents | None:
    """Count what a queue holds. Return None unless this node has its messages."""
    local = local_queue(queue)
    if queue.stream is not None and queue.is_local() and queue.down_reason is None:
        # What its consumers have not acknowledged is still among its messages.
        consumers = queue.consumer_count()
        return QueueContents(queue.ready(), 0, queue.ready_bytes(), 0, 0, consumers, False, False)
    if local is None or queue.down_reason is not None:
        return None
    return QueueContents(
        ready=queue.ready() + local.requeuing_count(),
        delayed=queue.delayed(),
        waiting_bytes=queue.ready_bytes() + queue.delayed_bytes(),
        unacked=queue.unacked,
        outgoing=queue.outgoing_count(),
        consumers=len(queue.consumers.all),
        is_refusing=local.limit is not None and local.limit.is_refusing(1, 0),
        is_moving=bool(local.active_moves),
    )
