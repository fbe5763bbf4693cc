"""A channel that publishes from a template, and handles confirms, commits and returns."""

from collections import deque
from typing import Final, final

from librt.strings import BytesWriter, read_i64_be, write_i64_be, write_u32_be
from mypy_extensions import i64, u8, u32

from leveret.client.perf.fast_path import ChannelHandler, OutputBuffer
from leveret.client.perf.pacer import PacedPublisher
from leveret.client.perf.tracker import (
    NUMBER_BITS,
    NUMBER_MASK,
    MessageTracker,
    PublisherRecord,
    SeenNumbers,
)
from leveret.client.perf.workload import Workload
from leveret.message.table import MalformedError
from leveret.protocols.amqp091 import methods

# The kinds of slot in a template, which are filled in anew for each message.
QUEUE: Final = 0
KEY: Final = 1
NUMBER: Final = 2
PRIORITY: Final = 3
DELIVERY_ID: Final = 4

_WRITE_BYTES: Final = 1 << 16
_SHARED_BYTES_MIN: Final = 1 << 15
_FOUR_DIGITS: Final = [b"%04d" % number for number in range(10_000)]


@final
class Template:
    """An encoded publish with gaps.

    A message consists of a piece before each slot, the last piece, the stamp, and `rest`.
    """

    def __init__(self, pieces: list[bytes], slots: bytes, rest: bytes, size: i64) -> None:
        self.pieces = pieces
        self.slots = slots
        self.rest = rest
        self.size = size


class Publisher(ChannelHandler, PacedPublisher):
    """Publishes on one channel. A message is "answered" by a confirm, a nack or a commit."""

    def __init__(
        self,
        output: OutputBuffer,
        channel: i64,
        workload: Workload,
        template: Template,
        tracker: MessageTracker,
        record: PublisherRecord,
    ) -> None:
        super().__init__(output)
        self.batch_size = max(1, _WRITE_BYTES // workload.channels // int(template.size))
        self._channel = channel
        self._template = template
        self._tracker = tracker
        self._record = record
        self._keys: i64 = workload.keys
        self._priorities: i64 = workload.priority + 1
        self._unanswered_max: i64 = workload.confirm or workload.tx
        self._commit = methods.TX_COMMIT.frame(channel) if workload.tx else None
        self._is_committing = False
        self._is_paused = False
        self._answered: i64 = 0
        self._confirms = SeenNumbers()
        # For each unanswered batch: the number after its last message, and when it was due.
        self._batches: deque[tuple[int, int]] = deque()

    def capacity(self, in_flight_room: i64) -> i64:
        if self.output.is_backed_up or self._is_committing or self._is_paused:
            return 0
        if not self._unanswered_max:
            return in_flight_room
        unanswered = self._record.published - self._answered
        if self._commit is not None and unanswered:  # A begun transaction must be finished.
            return self._unanswered_max - unanswered
        return min(in_flight_room, self._unanswered_max - unanswered)

    def publish(self, count: i64, due_ns: i64, interval_ns: i64) -> None:
        record, template, out = self._record, self._template, self.output.writer()
        pieces, slots, rest = template.pieces, template.slots, template.rest
        slot_count: i64 = len(slots)
        before_stamp = pieces[slot_count]
        first_id = (record.index << NUMBER_BITS) + record.published
        for step in range(count):
            for slot in range(slot_count):
                out.write(pieces[slot])
                self._fill_slot(out, slots[slot], record.published + step, step)
            out.write(before_stamp)
            write_i64_be(out, due_ns + step * interval_ns)
            write_i64_be(out, first_id + step)
            if len(rest) < _SHARED_BYTES_MIN:
                out.write(rest)
            else:
                self.output.write_shared(rest)
        record.published += count
        self._tracker.published += count
        if self._unanswered_max:
            self._batches.append((int(record.published), int(due_ns)))
            if record.published - self._answered == self._unanswered_max:
                self.commit()

    def commit(self) -> None:
        """Commit the open transaction, if there is one."""
        is_begun = self._record.published > self._answered and not self._is_committing
        if self._commit is not None and is_begun:
            self._is_committing = True
            self.output.writer().write(self._commit)

    def _fill_slot(self, out: BytesWriter, kind: i64, number: i64, step: i64) -> None:
        streams = self._record.streams
        if kind == DELIVERY_ID:
            write_u32_be(out, u32(number & 0xFFFFFFFF))
        elif kind == QUEUE:
            _write_eight_digits(out, streams[number % len(streams)].queue)
        elif kind == KEY:
            _write_eight_digits(out, number % self._keys)
        elif kind == PRIORITY:
            out.append(u8(number % self._priorities))
        else:
            serial = self._tracker.published + step
            out.write(_FOUR_DIGITS[serial // 100_000_000 % 10_000])
            _write_eight_digits(out, serial)

    def on_method(self, method_id: i64, data: bytes, at: i64, now_ns: i64) -> bool:
        if method_id == methods.ACK_ID or method_id == methods.NACK_ID:
            is_multiple, is_nack = data[at + 8] & 1 == 1, method_id == methods.NACK_ID
            self._record_answers(self._confirm(read_i64_be(data, at), is_multiple, is_nack), now_ns)
        elif method_id == methods.TX_COMMIT_OK.id:
            self._is_committing = False
            self._record_answers(self._record.published - self._answered, now_ns)
        elif method_id == methods.CHANNEL_FLOW.id:
            self._is_paused = data[at] & 1 == 0
            answer = methods.CHANNEL_FLOW_OK.frame(self._channel, not self._is_paused)
            self.output.writer().write(answer)
        else:
            return method_id == methods.RETURN_ID
        return True

    def on_message(self, now_ns: i64) -> None:
        """Handle a message that the broker has returned as unroutable."""
        record, number = self._record, self.message_id & NUMBER_MASK
        if self.message_id >> NUMBER_BITS == record.index and number < record.published:
            self._tracker.returned += 1
            self._tracker.record_refusal(record, number)
        else:
            self._tracker.unexpected += 1

    def _confirm(self, tag: i64, is_multiple: bool, is_nack: bool) -> i64:
        """Handle an ack or nack, in any order, and return how many messages it newly answers."""
        if is_multiple and not tag:
            tag = self._record.published
        if not 0 < tag <= self._record.published:
            raise MalformedError
        if not is_multiple:
            return self._answer(tag - 1, is_nack)
        count: i64 = 0
        if self._confirms.skipped:
            for earlier in [gap for gap in self._confirms.skipped if gap < tag]:
                count += self._answer(earlier, is_nack)
        for number in range(self._confirms.next, tag):
            count += self._answer(number, is_nack)
        return count

    def _answer(self, number: i64, is_nack: bool) -> i64:
        if not self._confirms.add(number):
            return 0
        if is_nack:
            self._tracker.nacked += 1
            self._tracker.record_refusal(self._record, number)
        return 1

    def _record_answers(self, count: i64, now_ns: i64) -> None:
        self._tracker.answered += count
        self._answered = self._tracker.record_confirm_latency(
            self._batches, self._answered, self._answered + count, now_ns
        )


def _write_eight_digits(out: BytesWriter, number: i64) -> None:
    out.write(_FOUR_DIGITS[number // 10_000 % 10_000])
    out.write(_FOUR_DIGITS[number % 10_000])
