"""The forwarding link to one other node.

The link is never left unread for more than a turn, or one slow queue would hold up all the others.
Credit bounds what the peer can send instead.
"""

from collections.abc import Callable
from typing import Final, final

from mypy_extensions import i64

from leveret.broker.broker import Broker
from leveret.broker.link import Link
from leveret.cluster.forwarding import frames
from leveret.cluster.forwarding.client.peer_client import PeerClient
from leveret.cluster.forwarding.delivered_positions import DeliveredPositions
from leveret.cluster.forwarding.frame_writer import FrameWriter
from leveret.cluster.forwarding.frames import FrameDecoder
from leveret.cluster.forwarding.message_reader import MessageReader
from leveret.cluster.forwarding.server.peer_server import PeerServer
from leveret.cluster.forwarding.server.served_queues import ServedQueues
from leveret.message.table import MalformedError
from leveret.protocols.common.connection import WORK_PER_TURN
from leveret.protocols.common.input_buffer import InputBuffer
from leveret.runtime.scheduler import WORK, PhaseTask

_WORK_PER_REQUEST: Final = 16


@final
class ForwardingLink:
    """Reads a peer's frames, within a budget for each turn, and hands them to the link's sides."""

    def __init__(
        self,
        broker: Broker,
        node: str,
        link: Link,
        queues: ServedQueues,
        delivered_positions: DeliveredPositions,
        on_lost: Callable[[str], None],
    ) -> None:
        self._broker = broker
        self._link = link
        self._on_lost = on_lost
        self.writer = FrameWriter(broker, link)
        self.client = PeerClient(broker.scheduler, node, self.writer, delivered_positions)
        self.server = PeerServer(broker, queues, self.writer)
        self._messages = MessageReader(broker.store.bodies)
        self._decoder = FrameDecoder(self.client, self.server, self._messages)
        self._input = InputBuffer()
        self._work: i64 = 0
        self._is_reading = True
        self._resume = PhaseTask(broker.scheduler, WORK, self._on_next_turn)
        frames.write_revision(self.writer.begin())

    def feed(self, data: bytes) -> None:
        """Handle bytes from the socket."""
        if self.client.is_up:
            self._input.add(data)
            self._read_frames()

    def drained(self) -> None:
        """Resume writing, since the socket's buffer has emptied."""
        self.writer.output.drained()

    def lost(self) -> None:
        """End all that is under way on the link, since its socket has closed."""
        if self.client.is_up:
            self._on_lost(self.client.node)
            self._resume.close()
            self.writer.close()
            self._messages.release()
            self._input = InputBuffer()
            self.client.on_link_lost()
            self.server.on_link_lost()

    def abort(self) -> None:
        self._link.abort()
        self.lost()

    def _on_next_turn(self) -> None:
        self._work = 0
        self._read_frames()

    def _read_frames(self) -> None:
        work_before = self._work
        try:
            while self._work < WORK_PER_TURN and self.client.is_up and self._read_frame():
                pass
        except MalformedError as error:
            self._broker.connection_log.warning(
                "Dropped the link with %r: %s.", self.client.node, error
            )
            self.abort()
        if not self.client.is_up:
            return
        self.server.publishes.confirm_received()
        self._broker.dispatcher.run(self._work - work_before)
        is_reading = self._work < WORK_PER_TURN
        if not is_reading:
            self._resume.schedule()
        if is_reading != self._is_reading:
            self._is_reading = is_reading
            self._link.set_reading(is_reading)

    def _read_frame(self) -> bool:
        """Handle the next frame. Return False if it has not arrived in full."""
        source = self._input
        if not source.ensure(frames.HEADER_BYTES):
            return False
        payload_bytes = frames.payload_length(source.data, source.offset)
        if not source.ensure(frames.HEADER_BYTES + payload_bytes):
            return False
        data, offset = source.data, source.offset
        source.offset = offset + frames.HEADER_BYTES + payload_bytes
        if frames.is_request(data, offset):
            # A request must see the effects of the frames before it, however they were batched.
            self._work += _WORK_PER_REQUEST
            self._broker.dispatcher.run(self._work)
        operations = self._decoder.decode(data, offset, payload_bytes)
        self._work += operations + (payload_bytes >> 8)
        return True
