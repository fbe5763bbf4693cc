"""The output of a forwarding link, which its client side and its server side share."""

from typing import Final, final

from librt.strings import BytesWriter
from mypy_extensions import i64

from leveret.broker.broker import Broker
from leveret.broker.link import Link
from leveret.broker.queue.consumers import Throttle
from leveret.cluster.forwarding import frames
from leveret.message.message import Message
from leveret.protocols.common.output_buffer import OutputBuffer
from leveret.runtime.scheduler import STORE, PhaseTask
from leveret.storage.queue.backlog import Backlog

_MESSAGE_OVERHEAD_BYTES: Final = 320
_SETTLEMENTS_PER_FRAME_MAX: Final = 4096
# Each consumer's credit allows one message of any size, and there may be very many consumers, so
# deliveries also stop at this limit. Publishes alone stay below it, and cannot starve deliveries.
_STOP_DELIVERIES_BYTES: Final = 64 << 20
_RESUME_DELIVERIES_BYTES: Final = 48 << 20


def credit_cost(message: Message) -> i64:
    """Return the bytes of credit that a message uses. Both ends of a link must agree on this."""
    return message.size() + message.property_bytes() + _MESSAGE_OVERHEAD_BYTES


@final
class FrameWriter:
    """Buffers the frames for one peer. It merges settlements, and sends a fan-out's body once."""

    def __init__(self, broker: Broker, link: Link) -> None:
        self.throttle = Throttle()  # Stops all deliveries to the peer while too much is unsent.
        self.output = OutputBuffer(broker, link, self._on_flushed)
        self.peer_revision: i64 = 0
        self.turn: i64 = 0  # Rises after each turn in which a message was sent.
        self._last_message: Message | None = None
        # A run of settlements with consecutive tags and one outcome, which one frame will cover.
        self._run_consumer_id: i64 = 0
        self._run_first_tag: i64 = 0
        self._run_count: i64 = 0
        self._run_outcome: i64 = 0
        self._end_of_turn = PhaseTask(broker.scheduler, STORE, self._on_end_of_turn)

    def begin(self) -> BytesWriter:
        """Return the buffer for the next frame, which one of the `frames.write_*` then fills."""
        self._write_settlements()
        return self.output.begin()

    def prepare_message(self, message: Message, source: Backlog | None) -> Message | None:
        """Return the payload for a frame that carries `message`: None if the peer just got it.

        Call this before `begin`, since a body file goes first. `source` is told if that is damaged.
        """
        if message is self._last_message:
            return None
        if self._last_message is None:
            self._end_of_turn.schedule()
        self._last_message = message
        if message.file is not None:
            frames.write_body_start(self.begin(), message.size())
            self.output.send_framed_body(message, source, frames.frame_body_chunk)
        return message

    def settle(self, consumer_id: i64, tag: i64, outcome: i64) -> None:
        """Send a settlement, in the same frame as the one before if it continues that."""
        if not (
            0 < self._run_count < _SETTLEMENTS_PER_FRAME_MAX
            and consumer_id == self._run_consumer_id
            and outcome == self._run_outcome
            and tag == self._run_first_tag + self._run_count
        ):
            self._write_settlements()
            self._run_consumer_id = consumer_id
            self._run_first_tag = tag
            self._run_outcome = outcome
            self._end_of_turn.schedule()
        self._run_count += 1

    def peer_reports_deliveries(self) -> bool:
        """Return whether the peer sends and reads delivery reports. Release 0.1 does not."""
        return self.peer_revision >= frames.REVISION_WITH_REPORTS

    def peer_has_link_credit(self) -> bool:
        """Return whether the peer knows of consumers with link credit. Release 0.1 does not."""
        return self.peer_revision >= frames.REVISION_WITH_LINK_CREDIT

    def throttle_if_behind(self) -> None:
        if self.output.unsent_bytes() > _STOP_DELIVERIES_BYTES:
            self.throttle.is_closed = True

    def close(self) -> None:
        """Discard all frames, including later ones, since the link is lost."""
        self._end_of_turn.close()
        self._last_message = None
        self.output.discard()

    def _on_flushed(self) -> None:
        if self.throttle.is_closed and self.output.unsent_bytes() < _RESUME_DELIVERIES_BYTES:
            self.throttle.open()

    def _write_settlements(self) -> None:
        count = self._run_count
        if count:
            self._run_count = 0
            frames.write_settle(
                self.output.begin(),
                self._run_consumer_id,
                self._run_first_tag,
                count,
                self._run_outcome,
            )

    def _on_end_of_turn(self) -> None:
        self._write_settlements()
        if self._last_message is not None and self._last_message.file is not None:
            frames.write_release_message(self.begin())
        self._last_message = None
        self.turn += 1
