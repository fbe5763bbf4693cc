"""The compiled path of an AMQP 1.0 connection, which has one session and publishes or consumes."""

from typing import Final, final

from librt.strings import read_u32_be
from mypy_extensions import i64

from leveret.client.perf.consumer import Consumer
from leveret.client.perf.fast_path import OutputBuffer
from leveret.client.perf.publisher import Publisher, Template
from leveret.client.perf.tracker import MessageTracker, PublisherRecord
from leveret.client.perf.workload import Workload
from leveret.message.amqp10 import codes
from leveret.message.amqp10.fields import FieldReader
from leveret.message.amqp10.reading import (
    ABSENT,
    content_end,
    content_start,
    read_descriptor,
    skip,
)
from leveret.message.amqp10.sections import section_value
from leveret.message.table import MalformedError
from leveret.protocols.amqp10 import frames
from leveret.protocols.amqp10.frames import UINT_MAX, serial_difference
from leveret.protocols.amqp10.transfers import (
    ACCEPTED_STATE,
    DispositionFields,
    FlowFields,
    TransferFields,
    write_disposition,
)

_WINDOW_FRAMES: Final = (1 << 31) - 1
_UNLIMITED_CREDIT: Final = 65535


@final
class Amqp10Publisher(Publisher):
    """Publishes on one link, within its credit and the session's window."""

    def __init__(
        self,
        output: OutputBuffer,
        workload: Workload,
        template: Template,
        tracker: MessageTracker,
        record: PublisherRecord,
        frames_each: i64,
        window: i64,
    ) -> None:
        super().__init__(output, 0, workload, template, tracker, record)
        self.is_blocked = False
        self._frames_each = frames_each
        # The first frame and the first message for which the broker has no room.
        self._window_end = window
        self._credit_end: i64 = 0
        self._remote_handle: i64 = ABSENT  # Of the session's first link. Any other is a probe.

    def capacity(self, in_flight_room: i64) -> i64:
        end = min(self._credit_end, self._window_end // self._frames_each)
        return min(super().capacity(in_flight_room), end - self._record.published)

    def on_flow(self, flow: FlowFields) -> None:
        published = self._record.published
        sent = published * self._frames_each
        unseen = serial_difference(sent & UINT_MAX, max(flow.next_incoming_id, i64(0)))
        self._window_end = sent - unseen + flow.incoming_window
        self.is_blocked = flow.incoming_window == 0
        if flow.handle != ABSENT and self._remote_handle in (ABSENT, flow.handle):
            self._remote_handle = flow.handle
            unseen = serial_difference(published & UINT_MAX, max(flow.delivery_count, i64(0)))
            self._credit_end = published - unseen + flow.link_credit

    def on_disposition(self, disposition: DispositionFields, now_ns: i64) -> None:
        published = self._record.published
        first = published - serial_difference(published & UINT_MAX, disposition.first)
        last = first + serial_difference(disposition.last, disposition.first)
        if first < 0 or last >= published:
            raise MalformedError
        count: i64 = 0
        for number in range(first, last + 1):
            count += self._answer(number, disposition.state != frames.ACCEPTED)
        self._record_answers(count, now_ns)


@final
class ReceivingLink:
    """The link to one queue."""

    def __init__(self, handle: i64, queue: i64, delivery_count: i64) -> None:
        self.handle = handle
        self.queue = queue
        self.delivery_count = delivery_count
        self.credit: i64 = 0


@final
class Amqp10Consumer(Consumer):
    """Receives on a link for each of its queues, and renews their credit when half is used."""

    def __init__(
        self, output: OutputBuffer, workload: Workload, tracker: MessageTracker, index: int
    ) -> None:
        super().__init__(output, 0, workload, tracker, index)
        self.links: dict[int, ReceivingLink] = {}  # By the broker's handles.
        self._credit: i64 = _UNLIMITED_CREDIT
        if workload.prefetch and workload.ack != "auto":
            self._credit = workload.prefetch
        self._link = ReceivingLink(0, 0, 0)
        self._remote_handle: i64 = ABSENT
        self._is_within_message = False

    def on_transfer(self, transfer: TransferFields, data: bytes, end: i64) -> ReceivingLink:
        """Handle a frame, and return its link. The stamp must be in a message's first frame."""
        at = transfer.payload_at
        if not self._is_within_message:
            if transfer.handle != self._remote_handle:
                self._link, self._remote_handle = self.links[transfer.handle], transfer.handle
            self._queue, self._tag = self._link.queue, transfer.delivery_id
            self._is_redelivered = False
            while read_descriptor(data, at) != codes.DATA:
                at = skip(data, section_value(data, at, end), end)
            at = section_value(data, at, end)
            self.on_header(content_end(data, at) - content_start(data, at))
            at = content_start(data, at)
        self.on_body(data, at, end - at)
        self._is_within_message = transfer.has_more
        return self._link

    def renew(self, link: ReceivingLink, flow: FlowFields) -> None:
        """Send the link's credit, if half is used. `flow` has the session's state."""
        if 2 * link.credit <= self._credit:
            flow.handle, flow.delivery_count = link.handle, link.delivery_count
            flow.link_credit = link.credit = self._credit
            flow.write(self.output.writer(), 0)

    def _ack(self, tag: i64, is_multiple: bool) -> None:
        first = tag
        if is_multiple:
            first -= self._unacked - 1
        write_disposition(self.output.writer(), 0, True, first, tag, True, ACCEPTED_STATE)


@final
class Amqp10Parser:
    """Splits a session's input into frames, and handles flow, transfer and disposition."""

    def __init__(self, next_incoming_id: i64, unparsed: bytes) -> None:
        self.publisher: Amqp10Publisher | None = None
        self.consumer: Amqp10Consumer | None = None
        self._partial_frame = unparsed
        self._fields, self._transfer = FieldReader(), TransferFields()
        self._disposition, self._their_flow = DispositionFields(), FlowFields()
        self._flow = FlowFields()
        self._flow.next_incoming_id = next_incoming_id
        self._flow.incoming_window = self._flow.outgoing_window = _WINDOW_FRAMES

    def start_consumer(self) -> None:
        if self.consumer is not None:
            for link in self.consumer.links.values():
                self.consumer.renew(link, self._flow)

    def feed(self, data: bytes, now_ns: i64) -> bytes:
        """Parse input, and return the other frames.

        Invalid input raises `MalformedError` or `LookupError`.
        """
        other_frames = b""
        if len(self._partial_frame):
            data = self._partial_frame + data
        at: i64 = 0
        end: i64 = len(data)
        while at + frames.HEADER_BYTES <= end:
            size, offset = i64(read_u32_be(data, at)), 4 * i64(data[at + 4])
            if not frames.HEADER_BYTES <= offset <= size <= frames.FRAME_BYTES_MAX:
                raise MalformedError
            if at + size > end:
                break
            if offset < size and not self._on_frame(data, at + offset, at + size, now_ns):
                other_frames += data[at : at + size]
            at += size
        self._partial_frame = data[at:]
        return other_frames

    def _on_frame(self, data: bytes, at: i64, end: i64, now_ns: i64) -> bool:
        fields, publisher, consumer = self._fields, self.publisher, self.consumer
        kind = fields.open(data, at, end)
        if kind == frames.TRANSFER and consumer is not None:
            self._transfer.read(fields)
            self._flow.next_incoming_id += 1
            link = consumer.on_transfer(self._transfer, data, end)
            if not self._transfer.has_more:
                consumer.end_content_frame(now_ns)
                link.delivery_count += 1
                link.credit -= 1
                consumer.renew(link, self._flow)
        elif kind == frames.DISPOSITION and publisher is not None:
            self._disposition.read(fields)
            publisher.on_disposition(self._disposition, now_ns)
        elif kind == frames.FLOW:
            if publisher is not None:
                self._their_flow.read(fields)
                publisher.on_flow(self._their_flow)
        else:
            return False
        return True
