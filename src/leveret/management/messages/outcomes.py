"""Reports what each queue did with a published message, which a confirm does not say."""

from typing import Literal

from msgspec import Struct

from leveret.broker.discards import DUPLICATE
from leveret.broker.queue.options import DROP_HEAD
from leveret.broker.queue.queue import Queue
from leveret.message.message import Message

OutcomeKind = Literal["queued", "delayed", "duplicate", "dropped", "unknown"]


class Outcome(Struct):
    """What one queue did with a message.

    `dropped` is by a TTL of 0, or a limit that it exceeds by itself. With `unknown`, a queue on
    another node may have discarded it. `pushed_out` counts the other messages that the queue
    dropped or dead-lettered to stay within its limit, and is null if that is not known.
    """

    name: str
    outcome: OutcomeKind
    pushed_out: int | None = 0


class PublishObserver:
    """Tells what queues did with a message, by comparing their counters around the publish.

    Create it just before the publish and read it just after, with no await in between.
    """

    def __init__(self, queues: list[Queue]) -> None:
        self.is_held = any(queue.delayed_exchange is not None for queue in queues)
        self._before = {
            queue: (_duplicates(queue), _accepted(queue))
            for queue in queues
            if queue.delayed_exchange is None
        }

    def outcomes(self, message: Message, is_delayed: bool) -> list[Outcome]:
        return [self._outcome(queue, message, is_delayed) for queue in self._before]

    def _outcome(self, queue: Queue, message: Message, is_delayed: bool) -> Outcome:
        kind = self._kind(queue, message, is_delayed)
        if not _drops_head(queue):
            return Outcome(queue.name, kind)
        if not queue.is_local():
            return Outcome(queue.name, kind, None)
        expected = self._before[queue][1] + (kind in ("queued", "delayed"))
        return Outcome(queue.name, kind, max(expected - _accepted(queue), 0))

    def _kind(self, queue: Queue, message: Message, is_delayed: bool) -> OutcomeKind:
        options = queue.options
        is_too_large = options.bytes_max is not None and message.size() > options.bytes_max
        may_drop = is_too_large or 0 in (options.length_max, options.message_ttl_ms, message.ttl_ms)
        duplicates, count = self._before[queue]
        if not queue.is_local() and (options.deduplicates or may_drop):
            return "unknown"
        if _duplicates(queue) > duplicates:
            return "duplicate"
        if may_drop and _accepted(queue) <= count:
            return "dropped"
        return "delayed" if is_delayed else "queued"


def deciding_node(queues: list[Queue]) -> str | None:
    """Return the node that can best observe a publish to these queues, if there is just one.

    That is the owner of the queues that may discard the message at once. If there are none, it is
    the owner of those that may drop other messages to make room.
    """
    owner_nodes = {
        queue.owner_node
        for queue in queues
        if queue.options.deduplicates
        or 0 in (queue.options.length_max, queue.options.message_ttl_ms)
    } or {queue.owner_node for queue in queues if _drops_head(queue)}
    return owner_nodes.pop() if len(owner_nodes) == 1 else None


def _drops_head(queue: Queue) -> bool:
    return (
        queue.stream is None and queue.options.is_limited() and queue.options.overflow == DROP_HEAD
    )


def _duplicates(queue: Queue) -> int:
    return queue.discarded_by_cause().get(DUPLICATE, 0)


def _accepted(queue: Queue) -> int:
    """Count the messages that wait, and all that were ever delivered."""
    return queue.ready() + queue.delayed() + queue.counts.deliver + queue.counts.deliver_no_ack
