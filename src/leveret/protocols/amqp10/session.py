"""One session: its frames in order, its incoming window, and its end.

While an `attach` or a large settlement waits, the session holds its later frames, and the
connection's other sessions go on.
"""

from collections.abc import Coroutine
from typing import Any, final

from mypy_extensions import i64

from leveret.broker.errors import RefusalError
from leveret.broker.session.client import Client
from leveret.broker.session.session import Session as BrokerSession
from leveret.message.amqp10.fields import FieldReader
from leveret.message.amqp10.reading import ABSENT, map_value
from leveret.protocols.amqp10 import errors
from leveret.protocols.amqp10.attaching import SESSION_HANDLE_MAX, attach_link, choose_handle
from leveret.protocols.amqp10.consumer_link import SessionSink
from leveret.protocols.amqp10.dispositions import apply_disposition
from leveret.protocols.amqp10.errors import AmqpError, as_amqp_error
from leveret.protocols.amqp10.frames import DISPOSITION, FLOW, TRANSFER, UINT_MAX
from leveret.protocols.amqp10.holding import FrameHolder
from leveret.protocols.amqp10.link import INCOMING_WINDOW, Link, LinkConnection, LinkSession
from leveret.protocols.amqp10.performatives import Attach, Begin, Detach, End, decode
from leveret.protocols.amqp10.termini import Node, Nodes
from leveret.protocols.amqp10.transfers import DispositionFields, FlowFields, TransferFields
from leveret.protocols.common.connection import OPEN, WORK_PER_REQUEST
from leveret.runtime.future import Future, wait_all


@final
class Session(LinkSession):
    """Passes the frames of one channel to its links. Both ends use the same channel number."""

    def __init__(
        self, connection: LinkConnection, client: Client, nodes: Nodes, channel: i64, begin: Begin
    ) -> None:
        sink = SessionSink(connection.output)
        core = BrokerSession(client, sink, channel)
        super().__init__(connection, nodes, core, begin.next_outgoing_id)
        self._sink = sink
        sink.session, sink.on_failure = self, self._fail
        self.holder = FrameHolder(connection, self._replay)
        self._client_handle_max: i64 = begin.handle_max
        self._has_sent_end = False
        self._has_received_end = False
        self._is_over = False  # Both ends have sent their `end`.
        self._request: Future | None = None
        self._released = Future(done=True)  # Of deleting the queues of its links.
        self._transfer = TransferFields()
        self._disposition = DispositionFields()
        self._received_flow = FlowFields()
        self._last_handle: i64 = ABSENT
        self._last_link: Link | None = None
        self.sender.set_window(0, begin.incoming_window)
        self.client_window_end = begin.next_outgoing_id + begin.outgoing_window
        reply = Begin(channel, 0, INCOMING_WINDOW, UINT_MAX >> 1, SESSION_HANDLE_MAX)
        connection.send(channel, reply)

    def receive(self, kind: i64, data: bytes, at: i64, end: i64) -> None:
        """Handle the body `data[at:end]` of a frame, which the connection's `fields` have opened.

        A `MalformedError` is left to end the connection.
        """
        fields = self.connection.fields
        try:
            if kind != TRANSFER and kind != DISPOSITION and kind != FLOW:
                self._on_performative(data, at, fields.end)
            elif self.has_ended:  # The client had not seen the broker's `end` yet.
                self.drop_frame(data, at, end)
            elif kind == TRANSFER:
                self._on_transfer(fields, data, at, end)
            elif kind == DISPOSITION:
                self._disposition.read(fields)
                if self._disposition.is_from_receiver:
                    self.holder.wait_for(
                        apply_disposition(self, self._sink, self._disposition, data)
                    )
            else:
                self._on_flow(fields)
        except RefusalError as refusal:
            self.drop_frame(data, at, end)
            self._fail(refusal)

    def hold(self, frame: bytes) -> None:
        """Keep a whole frame until the session has stopped waiting."""
        self.holder.hold(frame)
        if not self._has_received_end:
            self.holder.block_commits()

    def _replay(self, frame: bytes) -> None:
        if self._is_over:  # The frame is for the next session on this channel.
            self.connection.remove_session(self)
            self.connection.on_frame(frame, 0, len(frame))
        else:
            at, end = 4 * i64(frame[4]), i64(len(frame))
            self.receive(self.connection.fields.open(frame, at, end), frame, at, end)

    def _link(self, handle: i64) -> Link:
        link = self._last_link
        if link is None or handle != self._last_handle:
            link = self.links.get(handle)
            if link is None:
                raise AmqpError(errors.UNATTACHED_HANDLE, f"the handle {handle} is not attached")
            self._last_handle, self._last_link = handle, link
        return link

    def _on_transfer(self, fields: FieldReader, data: bytes, at: i64, end: i64) -> None:
        transfer = self._transfer
        transfer.read(fields)
        self.next_incoming_id += 1
        if self.window_end - self.next_incoming_id < INCOMING_WINDOW >> 1:
            if self.next_incoming_id > self.window_end:
                raise AmqpError(
                    errors.WINDOW_VIOLATION, "a transfer is beyond the session's window"
                )
            if self.is_window_open:
                self.send_flow(ABSENT, ABSENT, ABSENT)
        link = self._link(transfer.handle)
        if link.is_attached:
            link.on_transfer(transfer, data, at, end)
        if not link.is_attached:
            self.drop_frame(data, at, end)

    def _on_flow(self, fields: FieldReader) -> None:
        flow = self._received_flow
        flow.read(fields)
        self.connection.work += 2
        link = None if flow.handle == ABSENT else self._link(flow.handle)
        self.sender.set_window(flow.next_incoming_id, flow.incoming_window)
        self.client_window_end = self.next_incoming_id + flow.outgoing_window
        if link is not None and map_value(fields.data, fields.next(), b"txn-id") != ABSENT:
            link.fail(
                AmqpError(errors.NOT_IMPLEMENTED, "messages cannot be acquired in a transaction")
            )
        elif link is not None and link.is_attached:
            link.on_flow(flow)
        elif flow.echo and link is None:
            self.send_flow(ABSENT, ABSENT, ABSENT)

    def _on_performative(self, data: bytes, at: i64, end: i64) -> None:
        connection = self.connection
        connection.work += 4 * WORK_PER_REQUEST + ((end - at) >> 2)
        connection.dispatch()
        performative = decode(data, at, end)[0]
        if isinstance(performative, End):
            self._has_received_end = True
            self.holder.unblock_commits()  # The end may have to wait for a commit.
            self.holder.wait_for(connection.spawn(self._answer_end()))
        elif not isinstance(performative, Attach | Detach):
            name = type(performative).__name__.lower()
            detail = f"{name} is out of place on channel {self.channel}, which has a session"
            connection.fail(AmqpError(errors.ILLEGAL_STATE, detail))
        elif self.has_ended:
            pass
        elif isinstance(performative, Detach):
            link = self._link(performative.handle)
            del self.links[performative.handle]
            self._last_link = None
            link.on_detach(performative.closed)
        elif performative.handle > SESSION_HANDLE_MAX:
            detail = f"the handle {performative.handle} is above handle-max, {SESSION_HANDLE_MAX}"
            connection.fail(AmqpError(errors.FRAMING_ERROR, detail))
        else:
            handle = choose_handle(self, performative, self._client_handle_max)
            self._run(attach_link(self, self._sink, performative, handle, end - at))

    def _run(self, work: Coroutine[Any, Any, None]) -> None:
        """Run a request, and hold the later frames if it waits. It is cancelled at the end."""
        request = self.connection.spawn(work)
        if self.has_ended:
            request.cancel()
        elif not request.done:
            self._request = request
            self.holder.wait_for(request)

    # Ending

    def end(self) -> Future:
        """End the links. The future is done when the session's deliveries are requeued."""
        if not self.has_ended:
            self.has_ended = True
            if self._request is not None:
                self._request.cancel()
            links = list(self.own_handles.values())
            self.connection.link_count -= len(links)
            self.links, self.own_handles, self._last_link, self._request = {}, {}, None, None
            self._sink.session = self._sink.on_failure = None
            owners: list[Node] = []
            for link in links:
                if link.is_attached and link.node is not None and link.node.owns_queue:
                    link.halt()
                    owners.append(link.node)
                else:
                    link.end(False)
            self._released = self.connection.broker.scheduler.spawn(self._release(owners))
        return self.core.close().join(self._released)

    async def _release(self, nodes: list[Node]) -> None:
        for node in nodes:
            await self.core.client.pace_closing()
            node.release(False)

    def _fail(self, failure: Exception) -> None:
        if not self.has_ended:
            error = as_amqp_error(failure)
            self.connection.log_refusal(f"session {self.channel}", error)
            self.end()
            self._has_sent_end = True
            self.connection.send(self.channel, End(self.connection.error_for(error)))

    async def _answer_end(self) -> None:
        await wait_all([link.caught_up() for link in self.own_handles.values()])
        await self.end().wait()
        if self.connection.state == OPEN:
            if not self._has_sent_end:
                self.connection.send(self.channel, End())
            self._is_over = True
            self.holder.caught_up().then(self._forget)

    def _forget(self) -> None:
        self.connection.remove_session(self)
        self.holder.close()
