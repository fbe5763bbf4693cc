"""The frames that this node sends to one other."""

from typing import Final, final

from librt.strings import BytesWriter, write_i64_be, write_u32_be
from mypy_extensions import i64, u8, u32

from leveret.broker.broker import Broker
from leveret.broker.errors import RefusalError
from leveret.broker.queue.consumers import Throttle
from leveret.broker.queue.receipt import Receipt
from leveret.cluster.forwarding import frames
from leveret.message.message import Message
from leveret.message.table import to_bytes
from leveret.protocols.common.link import Link
from leveret.protocols.common.output_buffer import OutputBuffer
from leveret.runtime.scheduler import STORE, PhaseTask
from leveret.storage.message_codec import message_length, write_message
from leveret.storage.queue.backlog import Backlog

_RUN_MAX: Final = 4096
# Every feed may be sent one message whatever its size, and there may be very many feeds. Offers
# alone stay below these, so they cannot starve deliveries.
_BACKLOG_BYTES_MAX: Final = 64 << 20
_BACKLOG_BYTES_EASED: Final = 48 << 20


def cost_of(message: Message) -> i64:
    return message.size() + len(message.properties) + frames.MESSAGE_OVERHEAD


def flags_of(receipt: Receipt) -> i64:
    flags: i64 = 0
    if receipt.wants_commit:
        flags |= frames.WANTS_COMMIT
    if receipt.is_move:
        flags |= frames.IS_MOVE
    if receipt.sender_keeps_copy:
        flags |= frames.FOLLOWS if receipt.refuse_after_refusal else frames.IS_OWED
    if receipt.refuse_if_full:
        flags |= frames.SPARES
    return flags


def _write_header(out: BytesWriter, kind: i64, tail: i64, a: i64, b: i64, c: i64) -> None:
    out.append(u8(kind))
    write_u32_be(out, u32(tail))
    write_i64_be(out, a)
    write_i64_be(out, b)
    write_i64_be(out, c)


def _as_piece(piece: bytes) -> list[bytes | memoryview]:
    header = BytesWriter()
    _write_header(header, frames.PIECE, len(piece), 0, 0, 0)
    return [header.getvalue(), piece]


@final
class FrameWriter:
    def __init__(self, broker: Broker, link: Link) -> None:
        self.throttle = Throttle()
        self.output = OutputBuffer(broker, link, self._eased)
        self.turn: i64 = 0  # Rises after each turn in which a message was sent.
        self._message: Message | None = None
        # Settlements in a row, which one frame will cover.
        self._run_feed: i64 = 0
        self._run_first: i64 = 0
        self._run_count: i64 = 0
        self._run_outcome: i64 = 0
        self._task = PhaseTask(broker.scheduler, STORE, self._end_turn)

    def send(self, kind: i64, a: i64, b: i64, c: i64, tail: bytes = b"") -> None:
        self._begin(kind, len(tail), a, b, c).write(tail)

    def send_refusal(self, question: i64, refusal: RefusalError) -> None:
        self.send(frames.REFUSAL, question, int(refusal.code), 0, to_bytes(refusal.detail))

    def send_message(
        self, kind: i64, a: i64, b: i64, c: i64, message: Message, source: Backlog | None
    ) -> None:
        """`source` is told of a damaged body file."""
        if message is self._message:
            self._begin(kind, 0, a, b, c)
            return
        if self._message is None:
            self._task.schedule()
        self._message = message
        if message.file is not None:
            self._begin(frames.FILE, 0, message.size(), 0, 0)
            self.output.send_framed_body(message, source, _as_piece)
        write_message(self._begin(kind, message_length(message), a, b, c), message)

    def throttle_if_behind(self) -> None:
        if self.output.unsent_bytes() > _BACKLOG_BYTES_MAX:
            self.throttle.is_closed = True

    def settle(self, feed: i64, tag: i64, outcome: i64) -> None:
        if not (
            0 < self._run_count < _RUN_MAX
            and feed == self._run_feed
            and outcome == self._run_outcome
            and tag == self._run_first + self._run_count
        ):
            self._end_run()
            self._run_feed, self._run_first, self._run_outcome = feed, tag, outcome
            self._task.schedule()
        self._run_count += 1

    def stop(self) -> None:
        """The link is gone. Whatever is sent from now on is thrown away."""
        self._task.close()
        self._message = None
        self.output.discard()

    def _eased(self) -> None:
        if self.throttle.is_closed and self.output.unsent_bytes() < _BACKLOG_BYTES_EASED:
            self.throttle.open()

    def _begin(self, kind: i64, tail: i64, a: i64, b: i64, c: i64) -> BytesWriter:
        self._end_run()
        out = self.output.begin()
        _write_header(out, kind, tail, a, b, c)
        return out

    def _end_run(self) -> None:
        if self._run_count:
            packed = (self._run_count << frames.LOW_BITS) | self._run_outcome
            self._run_count = 0
            out = self.output.begin()
            _write_header(out, frames.SETTLE, 0, self._run_feed, self._run_first, packed)

    def _end_turn(self) -> None:
        self._end_run()
        if self._message is not None and self._message.file is not None:
            self._begin(frames.FORGET, 0, 0, 0, 0)
        self._message = None
        self.turn += 1
