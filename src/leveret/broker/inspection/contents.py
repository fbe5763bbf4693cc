"""What a queue holds at one moment, in a form that can travel between nodes."""

from msgspec import Struct

from leveret.broker.queue.queue import Queue


class QueueContents(Struct):
    ready: int
    delayed: int
    waiting_bytes: int  # Of the ready and the delayed messages.
    unacked: int
    letters: int  # Dead letters and due messages that have yet to reach their targets.
    consumers: int
    refuses: bool  # It is full, and would refuse a publish.
    is_moving: bool  # A move holds some of its messages, and those are in no count.


def contents_of(queue: Queue) -> QueueContents | None:
    """Count what a queue holds. Return None unless this node has its messages."""
    if queue.remote is not None or queue.down_reason is not None:
        return None
    returning = 0 if queue.dead_letterer is None else queue.dead_letterer.returning
    return QueueContents(
        ready=queue.ready() + returning,
        delayed=queue.delayed(),
        waiting_bytes=queue.ready_bytes() + queue.delayed_bytes(),
        unacked=queue.unacked,
        letters=queue.outgoing_count(),
        consumers=len(queue.consumers.all),
        refuses=queue.limit is not None and queue.limit.refuses(1, 0),
        is_moving=bool(queue.active_moves),
    )
