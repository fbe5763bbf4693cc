"""A connection of any protocol: its states, the pacing of its input, and its closing.

It stops reading its socket while it has used up its share of a turn, while it waits for the
broker, or while its client reads no replies. So what a client can make it buffer is bounded.
"""

from abc import ABC, abstractmethod
from typing import Final

from mypy_extensions import i64

from leveret.broker.access.logins import Login
from leveret.broker.broker import Broker
from leveret.broker.errors import RefusalError, ReplyCode
from leveret.broker.session.client import Client
from leveret.protocols.common.heartbeats import Heartbeats
from leveret.protocols.common.input_buffer import InputBuffer
from leveret.protocols.common.link import Link
from leveret.protocols.common.output_buffer import OutputBuffer
from leveret.runtime.future import Future
from leveret.runtime.scheduler import WORK, PhaseTask, Timer

# The states of a connection, in the only order in which they come.
OPENING: Final = 0
OPEN: Final = 1
CLOSING: Final = 2  # It has said that it closes, and waits for the client's answer.
CLOSED: Final = 3

WORK_PER_TURN: Final = 8192  # One unit is about the cost of routing or queueing a message.
WORK_PER_REQUEST: Final = 32  # For anything but a publish or an ack.


_WARM_WORK: Final = 1024
_HANDSHAKE_MS: Final = 10_000
_CLOSE_MS: Final = 3000


class DisconnectError(Exception):
    """Drop the socket, and tell only the log why."""


class BaseConnection(ABC):
    def __init__(self, broker: Broker, link: Link) -> None:
        self.broker = broker
        self.link = link
        self.state: i64 = OPENING
        self.client: Client | None = None
        self.login: Login | None = None  # While it is being checked, no input is taken.
        self.input = InputBuffer()
        self.work: i64 = 0
        self.body_bytes_max: i64 = broker.limits.body_bytes_max
        self.inline_bytes_max: i64 = broker.store.limits.inline_body_bytes_max
        self.link_lost = False
        self._work_dispatched: i64 = 0
        self._is_blocked = False
        self.output = OutputBuffer(broker, link, self._output_eased)
        self.heartbeats = Heartbeats(broker.scheduler, self.output, self.on_heartbeat_timeout)
        self._resume = PhaseTask(broker.scheduler, WORK, self._next_turn)
        self._deadline = Timer(broker.scheduler, self._deadline_passed, steady=True)
        self._deadline.set(broker.scheduler.now_ms + _HANDSHAKE_MS)

    # What a protocol supplies

    @abstractmethod
    def parse(self) -> bool:
        """Act on `input`, as far as it may. True if it stopped for want of more."""

    @abstractmethod
    def finish_login(self, login: Login) -> None:
        """`login.user` is None if it was refused."""

    @abstractmethod
    def refuse(self, refusal: RefusalError) -> None:
        """Call `end`, and tell the client why."""

    @abstractmethod
    def release(self) -> None:
        """It ends, whatever the cause. Its client is closed next. Break reference cycles here."""

    @abstractmethod
    def is_waiting(self) -> bool:
        """Whether input that has arrived waits for the broker."""

    def on_input_while_closing(self, data: bytes) -> None:  # noqa: B027
        """What arrives while it is `CLOSING`."""

    def send_blocked(self, alarm: str | None) -> None:  # noqa: B027
        """An alarm has begun or ceased to block this publisher."""

    # Called by the socket

    def feed(self, data: bytes) -> None:
        self.heartbeats.silent_ticks = 0
        self.work += len(data) >> 8
        self.input.add(data)
        self._pump()

    def drained(self) -> None:
        self.output.drained()

    def lost(self) -> None:
        """Frames that arrived whole are still acted on, unless an alarm blocks them."""
        self.link_lost = True
        self._deadline.close()
        self.output.discard()
        self._output_eased()
        self._pump()

    def shut_down(self, reason: str) -> None:
        self.fail(RefusalError(ReplyCode.CONNECTION_FORCED, reason))

    def fail(self, refusal: RefusalError) -> None:
        if self.state <= OPEN:
            if refusal.code != ReplyCode.CONNECTION_FORCED:
                self.log_refusal("the connection", refusal)
            self.refuse(refusal)

    # Called by the protocol

    def await_login(self, login: Login) -> None:
        """`finish_login` follows."""
        self.login = login
        login.decided.then(self.wake)

    def open(self, client: Client) -> None:
        """The handshake is over. This refuses a client that is past a limit on connections."""
        client.connect(self.link.endpoint, self._alarm_changed, self.shut_down)
        self.client, self.state = client, OPEN
        self._deadline.cancel()

    def admit_publish(self) -> Future | None:
        """Return None if the client may publish, or else what to wait for before asking again."""
        client = self.client
        if client is not None and not client.has_published:
            client.has_published = True
            self._alarm_changed()
        flow_control = self.broker.flow_control
        return flow_control.next_change() if flow_control.blocks_publishers() else None

    def dispatch(self) -> None:
        """Let what its frames have done so far take effect."""
        if self.work > self._work_dispatched:
            self.broker.dispatcher.run(self.work - self._work_dispatched)
            self._work_dispatched = self.work

    def dispatch_if_due(self) -> None:
        """Messages cost less to deliver before they have left the processor's cache."""
        if self.work - self._work_dispatched >= _WARM_WORK:
            self.dispatch()

    def wake(self) -> None:
        self._resume.schedule()

    def log_refusal(self, what: str, refusal: RefusalError) -> None:
        self.broker.connection_log.warning(
            "Closed %s of %s: %r", what, self.link.endpoint.peer(), str(refusal)
        )

    def disconnect(self, reason: str) -> None:
        self.broker.connection_log.warning("Dropped %s: %s.", self.link.endpoint.peer(), reason)
        self.end(CLOSED)
        self.close_link()

    def end(self, state: i64) -> None:
        """Take no more requests, and give back what it holds. The socket stays open."""
        was_live, self.state = self.state <= OPEN, state
        if not was_live:
            return
        self.heartbeats.stop()
        self._deadline.cancel()
        if self.login is not None:
            self.login.abandoned = True
        if self.client is not None:
            self.client.writable = False
        self.release()
        if self.client is not None:
            self.client.close()
        self.input = InputBuffer()
        self._resume.schedule()

    def close_link(self) -> None:
        """After all that was sent so far."""
        self.output.close()
        self.start_close_timeout()

    def start_close_timeout(self) -> None:
        """Cut the socket if it is still open in a few seconds."""
        if not self.link_lost:
            self._deadline.set(self.broker.scheduler.now_ms + _CLOSE_MS)

    # Input

    def _next_turn(self) -> None:
        self.work = self._work_dispatched = 0
        self._pump()

    def _pump(self) -> None:
        starved = False
        try:
            login = self.login
            if login is not None and login.decided.done and self.state == OPENING:
                self.login = None
                self.finish_login(login)
            if self.state <= OPEN:
                starved = self.parse()
        except RefusalError as refusal:
            self.fail(refusal)
        except DisconnectError as reason:
            self.disconnect(str(reason))
        if self.state >= CLOSING:
            late = self.input.take_all()
            if self.state == CLOSING:
                self.on_input_while_closing(late)
            starved = True
        self.dispatch()
        if self.work >= WORK_PER_TURN:
            starved = False
            self._resume.schedule()
        if self.link_lost:
            if (starved and not self.is_waiting()) or self.broker.flow_control.alarm is not None:
                self.end(CLOSED)
                self._resume.close()
                self.output.release()
        elif starved != self.heartbeats.is_reading:
            self.heartbeats.is_reading = starved
            self.link.set_reading(starved)

    # Events

    def _output_eased(self) -> None:
        if self.client is not None:
            self.client.set_writable(self.output.wants_deliveries() and not self.link_lost)
        if self.state == OPEN and (
            self.link_lost or not self.heartbeats.is_reading or self.is_waiting()
        ):
            self._resume.schedule()

    def _alarm_changed(self) -> None:
        alarm = self.broker.flow_control.alarm
        is_publisher = self.client is not None and self.client.has_published
        if is_publisher and self.state == OPEN and self._is_blocked != (alarm is not None):
            self._is_blocked = alarm is not None
            self.heartbeats.set_blocked(self._is_blocked)
            self.send_blocked(alarm)

    def on_heartbeat_timeout(self) -> None:
        self.disconnect("it missed its heartbeats")
        self.link.abort()

    def _deadline_passed(self) -> None:
        if self.state == OPENING:
            self.disconnect(f"it did not finish its handshake in {_HANDSHAKE_MS // 1000} s")
        self.link.abort()
