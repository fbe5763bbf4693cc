"""The age and the timestamp of a queue's oldest message, ready or unacknowledged."""

from collections import OrderedDict

from leveret.broker.context import BrokerContext
from leveret.broker.queue.queue import Queue
from leveret.message.message import Message
from leveret.message.properties import TIMESTAMP, split_properties
from leveret.runtime.future import Future, next_turn
from leveret.runtime.scheduler import NEVER
from leveret.storage.queue.seek import first_ready, message_in_memory, preview_entry
from leveret.storage.queue.subqueue import Subqueue


def oldest_age_seconds(queue: Queue) -> float | None:
    """Return how long the oldest message has been in a local queue, or 0 if there is none.

    Return None if that is not known.
    """
    now_ms = oldest_ms = queue.scheduler.now_ms
    for subqueue in _subqueues_with_messages(queue):
        arrived_ms = subqueue.arrival_ms(subqueue.oldest_position())
        if arrived_ms > now_ms:
            return None
        oldest_ms = min(oldest_ms, arrived_ms)
    return (now_ms - oldest_ms) / 1000


class HeadTimestamps:
    """Finds what RabbitMQ calls `head_message_timestamp`.

    A message that is paged out is read once, in the background, and one at a time.
    """

    def __init__(self, context: BrokerContext) -> None:
        self._context = context
        self._to_read: OrderedDict[Subqueue, None] = OrderedDict()
        self._reading = Future(done=True)

    def of(self, queue: Queue) -> int | None:
        """Return the least `timestamp` of a local queue's oldest and its first ready message.

        Return None if they have none, or have yet to be read.
        """
        timestamps: list[int | None] = []
        is_known = True
        for subqueue in _subqueues_with_messages(queue):
            for position in _head_positions(subqueue):
                if (message := message_in_memory(subqueue, position)) is not None:
                    timestamps.append(_timestamp(message))
                elif subqueue.head_timestamps and position in subqueue.head_timestamps:
                    timestamps.append(subqueue.head_timestamps[position])
                else:
                    is_known = False
                    self._request_read(subqueue)
        present = [timestamp for timestamp in timestamps if timestamp is not None]
        return min(present) if present and is_known else None

    def _request_read(self, subqueue: Subqueue) -> None:
        self._to_read[subqueue] = None
        if self._reading.done:
            self._reading = self._context.scheduler.spawn(self._read_all())

    async def _read_all(self) -> None:
        await next_turn()
        while self._to_read and not self._context.stopping:
            subqueue, _ = self._to_read.popitem(last=False)
            if subqueue.segment_list is not None and not subqueue.segment_list.is_damaged():
                entries = [
                    preview_entry(subqueue, at, 0, NEVER) for at in _head_positions(subqueue)
                ]
                await subqueue.segment_list.fetch(entries).wait()
                subqueue.head_timestamps = {
                    entry.position: _timestamp(entry.message)
                    for entry in entries
                    if entry.message is not None
                }


def _subqueues_with_messages(queue: Queue) -> list[Subqueue]:
    subqueues = queue.backlog.subqueues.values()
    return [each for each in subqueues if each.is_deliverable and not each.is_empty()]


def _head_positions(subqueue: Subqueue) -> set[int]:
    oldest = subqueue.oldest_position()
    return {oldest, first_ready(subqueue, oldest)} - {NEVER}


def _timestamp(message: Message) -> int | None:
    value = split_properties(message.properties).get(TIMESTAMP)
    return None if value is None else int.from_bytes(value, "big")
