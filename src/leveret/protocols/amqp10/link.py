"""What all links have in common, and the parts of a connection and a session that they use."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Coroutine
from functools import partial
from typing import Any, Final

from mypy_extensions import i64

from leveret.broker.broker import Broker
from leveret.broker.link import Link as Socket
from leveret.broker.session.session import Session
from leveret.message.amqp10.fields import FieldReader
from leveret.message.amqp10.reading import ABSENT
from leveret.protocols.amqp10 import errors
from leveret.protocols.amqp10.errors import AmqpError, as_amqp_error
from leveret.protocols.amqp10.frames import FRAME_BYTES_MAX, UINT_MAX
from leveret.protocols.amqp10.holding import HoldingConnection
from leveret.protocols.amqp10.performatives import Detach, Error, frame
from leveret.protocols.amqp10.sender import TransferSender
from leveret.protocols.amqp10.termini import Node, Nodes
from leveret.protocols.amqp10.transfers import FlowFields, TransferFields, transaction_named_by
from leveret.protocols.common.connection import OPEN
from leveret.runtime.future import Future, wait_all

# Link credit is what bounds a publisher, so the window only has to be able to close.
INCOMING_WINDOW: Final = 1 << 16

_DESCRIPTION_BYTES_MAX: Final = 2048
_SMALL_FRAME_BYTES: Final = 4096
_SMALL_DESCRIPTION_BYTES_MAX: Final = 300


class LinkConnection(HoldingConnection):
    """The part of a connection that its sessions and links use."""

    def __init__(self, broker: Broker, link: Socket) -> None:
        super().__init__(broker, link)
        self.frame_bytes_max: i64 = FRAME_BYTES_MAX  # Of the frames that the client is sent.
        self.fields = FieldReader()  # Of the frame that is being handled.
        self.link_count: i64 = 0
        self.waiting_reply_bytes: i64 = 0
        self.partial_bytes: i64 = 0  # Of the messages of which only some frames have arrived.
        self.partial_memory_bytes: i64 = 0
        self.unfinished_senders: dict[TransferSender, None] = {}  # They may wait for the socket.

    @abstractmethod
    def on_frame(self, data: bytes, start: i64, end: i64) -> None:
        """Handle the whole frame `data[start:end]`."""

    @abstractmethod
    def remove_session(self, session: LinkSession) -> None:
        """Free the channel of a session that has ended."""

    def send(self, channel: i64, performative: object) -> None:
        encoded = frame(channel, performative)
        if len(encoded) <= self.frame_bytes_max:
            self.output.send(encoded)
        else:
            name = type(performative).__name__.lower()
            detail = f"the {name} needs a frame of {len(encoded)} bytes; raise max-frame-size"
            self.fail(AmqpError(errors.FRAME_SIZE_TOO_SMALL, detail))

    def error_for(self, failure: Exception) -> Error:
        """Return a refusal as the field of a performative, cut to fit the client's frames."""
        error = as_amqp_error(failure)
        is_small = self.frame_bytes_max < _SMALL_FRAME_BYTES
        size = _SMALL_DESCRIPTION_BYTES_MAX if is_small else _DESCRIPTION_BYTES_MAX
        description = error.detail.encode(errors="replace")[:size].decode(errors="ignore")
        return Error(error.condition, description, None if is_small else error.info)


class LinkSession:
    """The part of a session that its links use: its handles, its windows and its flow frames."""

    def __init__(
        self, connection: LinkConnection, nodes: Nodes, core: Session, next_incoming_id: i64
    ) -> None:
        self.connection = connection
        self.nodes = nodes
        self.core = core
        self.channel = core.number
        self.sender = TransferSender(connection, core.number, connection.frame_bytes_max)
        core.uses_link_credit, core.window = True, self.sender.throttle
        self.has_ended = False
        self.links: dict[int, Link] = {}  # By the client's handle, until it has detached.
        self.own_handles: dict[int, Link] = {}  # By the broker's, until both have detached.
        self.next_incoming_id = next_incoming_id
        self.window_end = next_incoming_id + INCOMING_WINDOW  # The furthest that was granted.
        self.client_window_end: i64 = 0  # Of its outgoing window, which is only for the HTTP API.
        self.taken_back_through: i64 = 0  # Up to this tag, the broker may have requeued unasked.
        self.publisher_count: i64 = 0
        self.congested_links: i64 = 0  # They hold so much that the window must stay closed.
        self.is_window_open = True
        self._flow = FlowFields()

    def drop_frame(self, data: bytes, at: i64, end: i64) -> None:
        """Pass over the frame body `data[at:end]`. Its transaction, if any, can then not commit."""
        self.connection.work += 1
        txn_id = transaction_named_by(data, at, end)
        if txn_id is not None:
            self.nodes.transactions.fail(txn_id, "a link or a session has ended before its work")

    def update_window(self) -> None:
        """Close the incoming window while publishers must wait, or open it again."""
        is_blocked = self.connection.broker.flow_control.alarm is not None
        is_open = not (self.congested_links or (is_blocked and self.publisher_count))
        if is_open != self.is_window_open and not self.has_ended:
            self.is_window_open = is_open
            self.send_flow(ABSENT, ABSENT, ABSENT)

    def send_flow(
        self,
        handle: i64,
        delivery_count: i64,
        link_credit: i64,
        available: i64 = ABSENT,
        drain: bool = False,
        properties: bytes = b"",
    ) -> None:
        """Tell the client the state of the session, and of a link unless `handle` is `ABSENT`."""
        flow = self._flow
        flow.next_incoming_id, flow.incoming_window = self.next_incoming_id, 0
        if self.is_window_open:
            flow.incoming_window = INCOMING_WINDOW
            self.window_end = self.next_incoming_id + INCOMING_WINDOW
        flow.next_outgoing_id, flow.outgoing_window = self.sender.next_id, UINT_MAX >> 1
        flow.handle, flow.delivery_count, flow.link_credit = handle, delivery_count, link_credit
        flow.available, flow.drain = available, drain
        flow.write(self.connection.output.begin(), self.channel, properties)


class Link:
    """The broker's end of a link. A refused link is a plain `Link`, of no subclass."""

    def __init__(self, session: LinkSession, name: str, handle: i64, node: Node | None) -> None:
        self.session = session
        self.connection = session.connection
        self.name = name
        self.handle = handle  # The broker's own.
        self.node = node
        self.is_attached = True  # False once it has stopped its work.
        self._has_sent_detach = False
        self._has_received_detach = False
        self._tasks: list[Future[object]] = []

    def on_transfer(self, transfer: TransferFields, data: bytes, at: i64, end: i64) -> None:
        """Handle the transfer `data[at:end]`, whose fields have been read."""
        self.fail(AmqpError(errors.ILLEGAL_STATE, "the receiver of a link has sent a transfer"))

    def on_flow(self, flow: FlowFields) -> None:
        """Handle a flow that names this link."""

    def caught_up(self) -> Future | None:
        """Return what to wait for, if messages that the client has sent are still held."""
        return None

    def stop(self) -> Future | None:
        """Free what a subclass holds. Return the future of its deliveries being requeued."""
        return None

    def on_detach(self, closed: bool) -> None:
        """End the link for its client, after all that the client sent on it."""
        self._has_received_detach = True
        if self._has_sent_detach:
            self._forget()
        else:
            self.connection.spawn(self._answer_detach(closed))

    def fail(self, failure: Exception) -> None:
        """End the link with an error."""
        if self.is_attached:
            error = as_amqp_error(failure)
            self.connection.log_refusal(f"the link {self.name[:100]!r}", error)
            self.end(False)
            self._send_detach(Detach(self.handle, True, self.connection.error_for(error)))

    def fail_from_callback(self, failure: Exception) -> None:
        self.connection.call_contained(partial(self.fail, failure))

    def end(self, closed: bool) -> list[Future | None]:
        """Stop the link's work, without a frame. Return the futures of that taking effect."""
        if not self.is_attached:
            return []
        return [self.halt(), None if self.node is None else self.node.release(closed)]

    def halt(self) -> Future | None:
        """Stop the work of an attached link, and leave it to the caller to release its node."""
        self.is_attached = False
        for task in self._tasks[:]:
            task.cancel()
        return self.stop()

    def run(self, work: Coroutine[Any, Any, None]) -> Future:
        """Start a coroutine that ends with the link, and whose refusal ends the link."""
        task = self.connection.spawn(work)
        if not self.is_attached:
            task.cancel()
        self._tasks.append(task)
        task.then(partial(self._on_task_done, task))
        return task

    def _on_task_done(self, task: Future) -> None:
        self._tasks.remove(task)
        if task.error is not None:
            self.fail_from_callback(task.error)

    async def _answer_detach(self, closed: bool) -> None:
        await wait_all([self.caught_up()])
        endings = self.end(closed)
        await wait_all(endings)
        if not self._has_sent_detach:
            failures = [each.error for each in endings if each is not None and each.error]
            error = self.connection.error_for(failures[0]) if failures else None
            self._send_detach(Detach(self.handle, closed, error))

    def _send_detach(self, detach: Detach) -> None:
        self._has_sent_detach = True
        if not self.session.has_ended and self.connection.state == OPEN:
            self.connection.send(self.session.channel, detach)
        if self._has_received_detach:
            self._forget()

    def _forget(self) -> None:
        if self.session.own_handles.pop(self.handle, None) is not None:
            self.connection.link_count -= 1
