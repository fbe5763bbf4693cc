"""What became of a published message in each of its queues, which a confirm does not say."""

from typing import Literal

from msgspec import Struct

from leveret.broker.discards import DUPLICATE
from leveret.broker.queue import Queue
from leveret.message.message import Message

Fate = Literal["queued", "delayed", "duplicate", "dropped", "unknown"]


class Outcome(Struct):
    """What one queue did with a message.

    `dropped` is by a TTL or a length limit of 0. With `unknown`, a queue on another node may have
    discarded it.
    """

    name: str
    outcome: Fate


class Observation:
    """Tells what queues did with a message, by comparing their counters around the publish.

    Create it just before the publish and read it just after, with no await in between.
    """

    def __init__(self, queues: list[Queue]) -> None:
        self.is_held = any(queue.delayed_exchange is not None for queue in queues)
        self._before = {
            queue: (_duplicates(queue), queue.ready() + queue.delayed() + _taken(queue))
            for queue in queues
            if queue.delayed_exchange is None
        }

    def outcomes(self, message: Message, is_delayed: bool) -> list[Outcome]:
        return [Outcome(each.name, self._fate(each, message, is_delayed)) for each in self._before]

    def _fate(self, queue: Queue, message: Message, is_delayed: bool) -> Fate:
        options = queue.options
        keeps_none = 0 in (options.length_max, options.message_ttl_ms, message.ttl_ms)
        duplicates, count = self._before[queue]
        if queue.remote is not None and (options.deduplicates or keeps_none):
            return "unknown"
        if _duplicates(queue) > duplicates:
            return "duplicate"
        if keeps_none and queue.ready() + queue.delayed() + _taken(queue) <= count:
            return "dropped"
        return "delayed" if is_delayed else "queued"


def deciding_node(queues: list[Queue]) -> str | None:
    """Return the node of all the queues that may discard the message at once, if they share one."""
    homes = {
        queue.home
        for queue in queues
        if queue.options.deduplicates
        or 0 in (queue.options.length_max, queue.options.message_ttl_ms)
    }
    return homes.pop() if len(homes) == 1 else None


def _duplicates(queue: Queue) -> int:
    return queue.discarded_by_cause().get(DUPLICATE, 0)


def _taken(queue: Queue) -> int:
    return queue.counts.deliver + queue.counts.deliver_no_ack
