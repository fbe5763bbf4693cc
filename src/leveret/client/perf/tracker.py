"""What became of each message.

A body starts with its stamp: when it was meant to be sent, its publisher, and its number there.
Only the gaps among the numbers are kept, so memory follows what is in flight.
"""

from typing import Final, final

from mypy_extensions import i64

from leveret.client.perf.histogram import Histogram
from leveret.client.perf.workload import Workload

STAMP_BYTES: Final = 16
NUMBER_BITS: Final = 40  # The publisher has the rest of 64.
NUMBER_MASK: Final = (1 << NUMBER_BITS) - 1


@final
class SeenNumbers:
    """Which of 0, 1, 2 and so on have been seen."""

    def __init__(self) -> None:
        self.next: i64 = 0
        self.skipped: set[int] = set()

    def add(self, number: i64) -> bool:
        """Returns whether it is new."""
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
    """From one publisher through one queue."""

    def __init__(self, queue: i64, seats: int) -> None:
        self.queue = queue
        self.settled = SeenNumbers()
        self.refused: i64 = 0  # These are not awaited, but may come all the same.
        self.latest_by_consumer: list[int] = [-1] * seats  # At each consumer of the queue.


@final
class PublisherRecord:
    """One publisher's messages. They take its streams in turn, or with fan-out all of them."""

    def __init__(self, index: i64, streams: list[QueueStream]) -> None:
        self.index = index
        self.streams = streams
        self.published: i64 = 0


@final
class MessageTracker:
    def __init__(self, workload: Workload) -> None:
        self.fan_out: i64 = workload.fan_out
        self.published: i64 = 0
        self.answered: i64 = 0  # By a confirm, a nack or a commit.
        self.nacked: i64 = 0
        self.returned: i64 = 0
        self.received: i64 = 0
        self.settled: i64 = 0  # Copies that have come, or that the broker has said will not.
        self.duplicated: i64 = 0
        self.out_of_order: i64 = 0
        self.unexpected: i64 = 0  # Damaged, in the wrong queue, or not of this run.
        self.latency_ns = Histogram()
        self.confirm_latency_ns = Histogram()
        self._promises_order: bool = workload.promises_order
        self._has_consumers: bool = workload.consumers > 0
        self._publishers: list[PublisherRecord] = []

    def add_publisher(self, queues: range, seats: int) -> PublisherRecord:
        account = PublisherRecord(
            len(self._publishers), [QueueStream(queue, seats) for queue in queues]
        )
        self._publishers.append(account)
        return account

    def in_flight(self) -> i64:
        return self.published * self.fan_out - self.settled

    def record_delivery(self, identity: i64, queue: i64, seat: i64, is_redelivered: bool) -> bool:
        """Returns whether this copy was awaited."""
        self.received += 1
        index, number = identity >> NUMBER_BITS, identity & NUMBER_MASK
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
            if number < stream.latest_by_consumer[seat]:
                self.out_of_order += 1
            else:
                stream.latest_by_consumer[seat] = number
        return True

    def record_refusal(self, account: PublisherRecord, number: i64) -> None:
        """The broker has nacked or returned it."""
        if not self._has_consumers:  # Nothing would ever fill the gaps.
            self.settled += self.fan_out
            return
        streams = account.streams
        if self.fan_out == 1:
            count: i64 = len(streams)
            streams, number = [streams[number % count]], number // count
        for stream in streams:
            if stream.settled.add(number):
                stream.refused += 1
                self.settled += 1
