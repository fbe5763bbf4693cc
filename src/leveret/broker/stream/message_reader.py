"""`MessageReader`, which delivers a stream's messages one by one to an AMQP or STOMP consumer."""

from typing import Final, final

from mypy_extensions import i64

from leveret.broker.filters.filter import Filter
from leveret.broker.queue.consumers import Consumer
from leveret.broker.stream.arguments import ReadOptions
from leveret.broker.stream.chunk_reader import ChunkReader
from leveret.broker.stream.deliveries import StreamSubqueue
from leveret.broker.stream.messages import MessageMaker
from leveret.broker.stream.records import Records
from leveret.broker.stream.state import StreamState
from leveret.broker.stream.tracker import OffsetTracker
from leveret.runtime.future import Future
from leveret.runtime.scheduler import NEVER
from leveret.storage.entry import QueueEntry
from leveret.storage.stream.chunk_filter import ChunkFilter

_WORK_PER_CHUNK: Final = 4


@final
class MessageReader(ChunkReader):
    """Reads for one consumer, as its credit allows."""

    def __init__(
        self, stream: StreamState, consumer: Consumer, options: ReadOptions, offset: i64
    ) -> None:
        values = options.filter_values
        chunk_filter = None if values is None else ChunkFilter(values, options.match_unfiltered)
        super().__init__(stream, offset, consumer.resume, chunk_filter, options.name)
        self.consumer = consumer
        self._wanted = None if values is None else set(values)
        if self._wanted is not None and options.match_unfiltered:
            self._wanted.add(b"")
        self._position = offset  # Every message before it has been delivered or skipped.
        self._records: Records | None = None
        self._maker = MessageMaker(stream.queue.name)
        self._deliveries = StreamSubqueue(None)
        self.is_waiting = False  # The last `deliver` has run out of messages.
        self.drain_until: i64 = 0  # Where the stream ended when the consumer last asked to drain.

    def next_offset(self) -> i64:
        return self._position

    def track_from(self, offset: i64) -> None:
        """Go on from an offset that is stored, and keep that up to date."""
        self.move_to(offset)
        self._deliveries = StreamSubqueue(OffsetTracker(self.stream, self.name, offset))

    def store_offset(self) -> Future | None:
        tracker = self._deliveries.tracker
        return None if tracker is None else tracker.store()

    def finish_tracking(self) -> Future:
        """Return when all deliveries are settled and the offset is stored. Deliver no more."""
        tracker = self._deliveries.tracker
        return Future(done=True) if tracker is None else tracker.finish()

    def move_to(self, offset: i64) -> None:
        super().move_to(offset)
        self._position = offset

    def deliver(self, work_max: i64) -> i64:
        """Deliver until credit, messages or `work_max` run out. Return the work done."""
        consumer, deliveries = self.consumer, self._deliveries
        throttle = self.stream.queue.throttle
        work: i64 = 0
        self.is_waiting = False
        if self._position < self.start_offset():  # What it holds may be purged or expired.
            self.move_to(self.start_offset())
        while work < work_max and consumer.active_ring is not None and consumer.credit():
            records = self._records
            if records is None:
                work += _WORK_PER_CHUNK + self._open_chunk()
                if self.is_waiting:
                    break
                continue
            has_record = records.advance()
            self._position = max(self._position, records.next_offset)
            if records.unpacked_bytes:
                work += records.unpacked_bytes >> 8
                records.unpacked_bytes = 0
            if not has_record:
                self._finish_chunk()
                continue
            if consumer.filter is not None:
                work += consumer.filter.cost(records.end - records.at)
                if not self._matches(consumer.filter, records):
                    continue
            message = self._maker.make(records)
            work += 1 + (message.size() >> 10)
            if deliveries.tracker is not None:
                deliveries.tracker.on_delivered(records.offset)
            entry = QueueEntry(deliveries, records.offset, message.size(), NEVER)
            consumer.deliver(entry, message, False)
            if throttle is not None:  # The readers take turns, one message each.
                throttle.count(1, 0)
                break
        if deliveries.tracker is not None:
            deliveries.tracker.on_read_until(self._position)
        self._hold_chunk()
        return work

    def _matches(self, condition: Filter, records: Records) -> bool:
        now_ms = self.stream.queue.scheduler.wall_ms()
        if records.chunk.file is not None:
            return condition.matches(self._maker.make(records), now_ms)
        return condition.matches_encoded(records.data, records.at, records.end, now_ms)

    def _open_chunk(self) -> i64:
        """Take the next chunk if there is one, and return the work of skipping through it."""
        chunk = self.peek()
        if chunk is None:
            self.is_waiting = True
            self._position = max(self._position, super().next_offset())  # Past filtered chunks.
            return 0
        self._position = max(self._position, self.start_offset())
        self._records = Records(chunk, self._position, self._wanted)
        return chunk.entry_count >> 4

    def _hold_chunk(self) -> None:
        """Keep what is left to read, for as long as the node has the memory to spare."""
        if self._records is not None and self._position >= self._records.chunk.end_offset:
            self._finish_chunk()
        records = self._records
        if records is None and not self.fetched_bytes:
            self.held_chunks.forget(self)
        else:
            buffers = [] if records is None else [records.chunk.data, records.data]
            self.held_chunks.hold(self, buffers, self.fetched_bytes)

    def _finish_chunk(self) -> None:
        self._records = None
        self.advance()

    def release_buffer(self) -> None:
        self._records = None  # The log bounds what its own reader keeps.
        super().release_buffer()
