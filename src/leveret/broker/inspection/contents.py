"""What a queue holds at one moment, in a form that can travel between nodes."""

from msgspec import Struct

from leveret.broker.queue import Queue


class Contents(Struct):
    ready: int
    delayed: int
    waiting_bytes: int  # Of the ready and the delayed messages.
    unacked: int
    letters: int  # Dead letters and due messages that have yet to reach their targets.
    consumers: int
    refuses: bool  # It is full, and would refuse a publish.
    is_moving: bool  # A move holds some of its messages, and those are in no count.


def contents_of(queue: Queue) -> Contents | None:
    """Count what a queue holds. Return None unless this node has its messages."""
    if queue.remote is not None or queue.loss is not None:
        return None
    returning = 0 if queue.exits is None else queue.exits.returning
    return Contents(
        ready=queue.ready() + returning,
        delayed=queue.delayed(),
        waiting_bytes=queue.ready_bytes() + queue.delayed_bytes(),
        unacked=queue.unacked,
        letters=queue.held_letters(),
        consumers=len(queue.consumers.all),
        refuses=queue.limit is not None and queue.limit.refuses(1, 0),
        is_moving=bool(queue.borrowers),
    )
