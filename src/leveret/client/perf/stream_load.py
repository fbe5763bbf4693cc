"""The compiled path of the stream protocol: publishing, confirms, and reading chunks."""

from collections import deque
from typing import Final, final

from librt.strings import read_i64_be, read_u16_be, read_u32_be, write_i64_be, write_u32_be
from mypy_extensions import i64, u32
from zlib_ng.zlib_ng import crc32

from leveret.client.perf.fast_path import OutputBuffer
from leveret.client.perf.pacer import PacedPublisher
from leveret.client.perf.tracker import (
    NUMBER_BITS,
    STAMP_BYTES,
    MessageTracker,
    PublisherRecord,
    SeenNumbers,
)
from leveret.client.perf.workload import Workload, WorkloadError
from leveret.message.table import MalformedError
from leveret.protocols.common.input_buffer import InputBuffer
from leveret.protocols.stream.codec import keys
from leveret.protocols.stream.codec.fields import frame

_UNCONFIRMED_MAX: Final = 50_000  # As many as RabbitMQ takes from one connection.
_WRITE_BYTES: Final = 1 << 16
_FRAME_BYTES_MAX: Final = 1 << 30
_PUBLISH_START: Final = frame(keys.PUBLISH, b"\0")[4:]  # Each connection has one publisher, 0.
_PUBLISH_HEADER_BYTES: Final = 9
_CHUNK_HEADER_BYTES: Final = 48
_ONE_CREDIT: Final = frame(keys.CREDIT, b"\0\0\1")  # And it has one subscription, 0.


def _data_section_head(size: int) -> bytes:
    """Return what precedes a body in a message that is one data section of AMQP 1.0."""
    return b"\0\x53\x75" + (
        b"\xa0" + size.to_bytes(1) if size < 256 else b"\xb0" + size.to_bytes(4)
    )


@final
class StreamPublisher(PacedPublisher):
    """Publishes to one stream. A message's publishing id is its number."""

    def __init__(
        self,
        output: OutputBuffer,
        workload: Workload,
        frame_bytes_max: int,
        tracker: MessageTracker,
        record: PublisherRecord,
    ) -> None:
        self._output = output
        self._tracker = tracker
        self._record = record
        head = _data_section_head(workload.size)
        self._before_stamp = (len(head) + workload.size).to_bytes(4) + head
        self._after_stamp = bytes(workload.size - STAMP_BYTES)
        entry_bytes: int = 8 + len(self._before_stamp) + workload.size
        fitting: int = (frame_bytes_max - _PUBLISH_HEADER_BYTES - 4) // entry_bytes
        if not fitting:
            raise WorkloadError(f"--size does not fit in the broker's frames of {frame_bytes_max}")
        per_frame: int = min(workload.batch, fitting)
        self._entry_bytes: i64 = entry_bytes
        self._per_frame: i64 = per_frame
        self.batch_size = per_frame * max(1, _WRITE_BYTES // (per_frame * entry_bytes))
        self._unanswered_max: i64 = workload.confirm or _UNCONFIRMED_MAX
        self._answered: i64 = 0
        self._answers = SeenNumbers()
        # For each unanswered batch: the number after its last message, and when it was due.
        self._batches: deque[tuple[int, int]] = deque()

    def capacity(self, in_flight_room: i64) -> i64:
        if self._output.is_backed_up:
            return 0
        return min(in_flight_room, self._unanswered_max - self._record.published + self._answered)

    def publish(self, count: i64, due_ns: i64, interval_ns: i64) -> None:
        record, out = self._record, self._output.writer()
        before_stamp, after_stamp = self._before_stamp, self._after_stamp
        number, end = record.published, record.published + count
        self._batches.append((int(end), int(due_ns)))
        while number < end:
            in_frame = min(self._per_frame, end - number)
            write_u32_be(out, u32(_PUBLISH_HEADER_BYTES + in_frame * self._entry_bytes))
            out.write(_PUBLISH_START)
            write_u32_be(out, u32(in_frame))
            for _ in range(in_frame):
                write_i64_be(out, number)
                out.write(before_stamp)
                write_i64_be(out, due_ns)
                write_i64_be(out, (record.index << NUMBER_BITS) + number)
                out.write(after_stamp)
                number += 1
                due_ns += interval_ns
        record.published = end
        self._tracker.published += count

    def on_answers(self, data: bytes, at: i64, is_error: bool, now_ns: i64) -> None:
        """Handle a PublishConfirm or a PublishError, whose count is at `at`."""
        tracker, reached = self._tracker, self._answered
        step: i64 = 10 if is_error else 8
        for index in range(i64(read_u32_be(data, at))):
            number = read_i64_be(data, at + 4 + index * step)
            if not 0 <= number < self._record.published:
                raise MalformedError
            if self._answers.add(number):
                reached += 1
                if is_error:
                    tracker.nacked += 1
                    tracker.record_refusal(self._record, number)
        tracker.answered += reached - self._answered
        self._answered = tracker.record_confirm_latency(
            self._batches, self._answered, reached, now_ns
        )


@final
class StreamConsumer:
    """Reads one stream, and checks each chunk. With no tracker, it only follows the offsets."""

    def __init__(
        self, output: OutputBuffer, size: int, tracker: MessageTracker | None, index: i64
    ) -> None:
        """`index` tells this consumer from the others of its stream."""
        self._output = output
        self._tracker = tracker
        self._index = index
        self._head_bytes: i64 = len(_data_section_head(size))
        self._message_bytes: i64 = self._head_bytes + size
        self.next_offset: i64 = 0
        self.is_subscribed = False

    def on_chunk(self, data: bytes, at: i64, end: i64, now_ns: i64) -> None:
        if not self.is_subscribed:
            return
        self._output.writer().write(_ONE_CREDIT)
        offset = read_i64_be(data, at + 24)
        wanted, self.next_offset = self.next_offset, offset + i64(read_u32_be(data, at + 4))
        tracker = self._tracker
        if tracker is None:
            return
        count, checksum = i64(read_u16_be(data, at + 2)), int(read_u32_be(data, at + 32))
        at += _CHUNK_HEADER_BYTES
        if crc32(memoryview(data)[at:end]) != checksum:
            raise MalformedError
        for _ in range(count):
            size = i64(read_u32_be(data, at))
            if at + 4 + size > end:
                raise MalformedError
            if offset >= wanted:  # The first chunk may begin before the subscription does.
                self._on_message(tracker, data, at + 4, size, now_ns)
            offset += 1
            at += 4 + size

    def _on_message(
        self, tracker: MessageTracker, data: bytes, at: i64, size: i64, now_ns: i64
    ) -> None:
        sent_ns: i64 = -1
        message_id: i64 = -1
        if size == self._message_bytes:
            sent_ns = read_i64_be(data, at + self._head_bytes)
        if 0 <= sent_ns <= now_ns:
            message_id = read_i64_be(data, at + self._head_bytes + 8)
        if tracker.record_delivery(message_id, self._index, 0, False):
            tracker.latency_ns.record(now_ns - sent_ns, 1)


@final
class StreamParser:
    """Splits a connection's input into frames, for its publisher or its consumer."""

    def __init__(self) -> None:
        self.publisher: StreamPublisher | None = None
        self.consumer: StreamConsumer | None = None
        self._input = InputBuffer()

    def feed(self, received: bytes, now_ns: i64) -> list[bytes]:
        """Parse input, and return the other frames, each from its key on.

        Invalid input raises `MalformedError` or `IndexError`.
        """
        source = self._input
        source.add(received)
        others: list[bytes] = []
        while source.ensure(4):
            size = i64(read_u32_be(source.data, source.offset))
            if not 4 <= size <= _FRAME_BYTES_MAX:
                raise MalformedError
            if not source.ensure(4 + size):
                break
            data, at = source.data, source.offset + 4
            source.offset = at + size
            key = i64(read_u16_be(data, at))
            if key == keys.DELIVER and self.consumer is not None:
                self.consumer.on_chunk(data, at + 5, at + size, now_ns)
            elif keys.PUBLISH_CONFIRM <= key <= keys.PUBLISH_ERROR and self.publisher is not None:
                self.publisher.on_answers(data, at + 5, key == keys.PUBLISH_ERROR, now_ns)
            else:
                others.append(data[at : at + size])
        return others
