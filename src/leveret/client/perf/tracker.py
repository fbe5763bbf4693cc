"""Tracks what became of each message: delivered, duplicated, reordered, refused or lost.

A body starts with a stamp: the time at which the message was due, its publisher, and its number
from that publisher. Only the gaps among the numbers are kept, so memory grows with what is in
flight and not with the length of the run.
"""

from collections import deque
from typing import Final, final

from mypy_extensions import i64

from leveret.client.perf.histogram import Histogram
from leveret.client.perf.workload import Workload

STAMP_BYTES: Final = 16
NUMBER_BITS: Final = 40  # The publisher's index takes the rest of a 64-bit message id.
NUMBER_MASK: Final = (1 << NUMBER_BITS) - 1


@final
class SeenNumbers:
    """The set of the numbers 0, 1, 2 and so on that have been seen, stored as its gaps."""

    def __init__(self) -> None:
        self.next: i64 = 0
        self.skipped: set[int] = set()

    def add(self, number: i64) -> bool:
        """Add a number, and return whether it is new."""
        if number >= self.next:
            while self.next < number:
                self.skipped.add(self.next)
                self.next += 1
            self.next += 1
            return True
        if number in self.skipped:
            self.skipped.remove(number)
            return True
        return False


@final
class QueueStream:
    """The messages of one publisher that pass through one queue."""

    def __init__(self, queue: i64, consumers_per_queue: int) -> None:
        self.queue = queue
        self.settled = SeenNumbers()
        self.refused: i64 = 0  # Nacked or returned messages, which may arrive all the same.
        self.latest_by_consumer: list[int] = [-1] * consumers_per_queue  # The highest number seen.


@final
class PublisherRecord:
    """One publisher's messages. They use its streams in turn, or all of them with fan-out."""

    def __init__(self, index: i64, streams: list[QueueStream]) -> None:
        self.index = index
        self.streams = streams
        self.published: i64 = 0


@final
class MessageTracker:
    """The counts and latencies of a whole run."""

    def __init__(self, workload: Workload) -> None:
        self.fan_out: i64 = workload.fan_out
        self.published: i64 = 0
        self.answered: i64 = 0  # By a confirm, a nack or a commit.
        self.nacked: i64 = 0
        self.returned: i64 = 0
        self.received: i64 = 0
        self.settled: i64 = 0  # Copies that have arrived, or that the broker has refused.
        self.duplicated: i64 = 0
        self.out_of_order: i64 = 0
        self.unexpected: i64 = 0  # Damaged, in the wrong queue, or not of this run.
        self.latency_ns = Histogram()
        self.confirm_latency_ns = Histogram()
        self._promises_order: bool = workload.promises_order
        self._has_consumers: bool = workload.consumers > 0
        self._publishers: list[PublisherRecord] = []

    def add_publisher(self, queues: range, consumers_per_queue: int) -> PublisherRecord:
        record = PublisherRecord(
            len(self._publishers), [QueueStream(queue, consumers_per_queue) for queue in queues]
        )
        self._publishers.append(record)
        return record

    def in_flight(self) -> i64:
        """Return how many copies are still expected to arrive."""
        return self.published * self.fan_out - self.settled

    def record_delivery(
        self, message_id: i64, queue: i64, consumer_index: i64, is_redelivered: bool
    ) -> bool:
        """Count a delivery, and return whether it was expected."""
        self.received += 1
        index, number = message_id >> NUMBER_BITS, message_id & NUMBER_MASK
        if not 0 <= index < len(self._publishers) or number >= self._publishers[index].published:
            self.unexpected += 1
            return False
        streams = self._publishers[index].streams
        count: i64 = len(streams)
        position = queue
        if self.fan_out == 1:
            position, number = number % count, number // count
        stream = streams[position]
        if stream.queue != queue:
            self.unexpected += 1
            return False
        if not stream.settled.add(number):
            if stream.refused:
                stream.refused -= 1
            else:
                self.duplicated += 1
            return False
        self.settled += 1
        if self._promises_order and not is_redelivered:
            if number < stream.latest_by_consumer[consumer_index]:
                self.out_of_order += 1
            else:
                stream.latest_by_consumer[consumer_index] = number
        return True

    def record_confirm_latency(
        self, batches: deque[tuple[int, int]], answered: i64, reached: i64, now_ns: i64
    ) -> i64:
        """Time a publisher's answers as if the oldest came first, and return how many it has now.

        `batches` has, for each unanswered batch, the number after its last message and its time.
        """
        while answered < reached and batches:
            end, due_ns = batches[0]
            stop = min(i64(end), reached)
            self.confirm_latency_ns.record(now_ns - due_ns, stop - answered)
            answered = stop
            if stop == end:
                batches.popleft()
        return answered

    def record_refusal(self, record: PublisherRecord, number: i64) -> None:
        """Stop expecting a message that the broker has nacked or returned."""
        if not self._has_consumers:  # No delivery would ever fill the gaps in `settled`.
            self.settled += self.fan_out
            return
        streams = record.streams
        if self.fan_out == 1:
            count: i64 = len(streams)
            streams, number = [streams[number % count]], number // count
        for stream in streams:
            if stream.settled.add(number):
                stream.refused += 1
                self.settled += 1
