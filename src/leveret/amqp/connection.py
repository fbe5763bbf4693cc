"""One AMQP connection: bytes in, frames to their channels, and its opening and closing.

It stops reading its socket while it has used up its share of a turn, while its channels hold too
many frames, or while its client reads no replies. So what a client can make it buffer is bounded.
"""

from collections import deque
from typing import Final, final

from librt.strings import read_u16_be, read_u32_be
from mypy_extensions import i64

from leveret.amqp import methods
from leveret.amqp.channel import Channel
from leveret.amqp.content import HalfSent
from leveret.amqp.frames import (
    BODY,
    FRAME_END,
    HEADER,
    HEARTBEAT,
    METHOD,
    OVERHEAD_BYTES,
    PREFIX_BYTES,
    PROTOCOL_HEADER,
    frame_error,
    unexpected_frame,
    without_octets,
)
from leveret.amqp.handshake import Handshake, HangUpError, Peer
from leveret.amqp.link import Link
from leveret.amqp.liveness import Liveness
from leveret.amqp.methods import close_frame
from leveret.amqp.output import Output
from leveret.broker.broker import Broker
from leveret.broker.client import Client
from leveret.broker.errors import Code, RefusalError
from leveret.runtime.scheduler import WORK, Task, Timer

# The states of a connection, in the only order in which they come.
_OPENING: Final = 0
_OPEN: Final = 1
_CLOSING: Final = 2  # We have sent `connection.close`, and wait for the answer.
_CLOSED: Final = 3

_HANDSHAKE_MS: Final = 10_000
_CLOSE_MS: Final = 3000
_WORK_PER_TURN: Final = 8192  # One unit is about the cost of routing or queueing a message.
_WORK_PER_CONTROL_FRAME: Final = 32
_HELD_BYTES_MAX: Final = 256 << 10
_HELD_FRAME_OVERHEAD: Final = 48
_CLOSE_OK_FRAME: Final = methods.CONNECTION_CLOSE_OK.frame(0)
_CLOSE_METHOD: Final = b"\x00\x0a\x00\x32"


@final
class Connection:
    def __init__(self, broker: Broker, link: Link) -> None:
        self._broker = broker
        self._link = link
        self._state: i64 = _OPENING
        self._client: Client | None = None
        self.peer = Peer()
        self.output = Output(broker, link, self._output_eased)
        self.half_sent = HalfSent()
        self.channels: dict[int, Channel] = {}
        self.waiting: dict[Channel, None] = {}  # Channels that wait, or hold frames.
        self.work: i64 = 0
        self._work_dispatched: i64 = 0
        self.body_bytes_max: i64 = broker.limits.body_bytes_max
        self.inline_bytes_max: i64 = broker.store.limits.inline_body_bytes_max
        self._recent: Channel | None = None
        self._input = b""
        self._at: i64 = 0
        self._rest = b""  # Follows `_input`, from `_rest_at`.
        self._rest_at: i64 = 0
        self._held_bytes: i64 = 0
        self._told_blocked = False
        self._link_lost = False
        self._handshake: Handshake | None = Handshake(broker, link.endpoint, self.output, self.peer)
        self._liveness = Liveness(broker.scheduler, self.output, self._fell_silent)
        self._resume = Task(broker.scheduler, WORK, self._next_turn)
        self._deadline = Timer(broker.scheduler, self._deadline_passed)
        self._deadline.set(broker.scheduler.now_ms + _HANDSHAKE_MS)

    # Called by the socket

    def feed(self, data: bytes) -> None:
        self._liveness.silent_ticks = 0
        self.work += len(data) >> 8
        if not self._input:
            self._input = data
        elif self._state == _OPEN and self._liveness.listening and self._cut_bytes() > PREFIX_BYTES:
            # Only the frame that the last read cut is copied together, not this whole read.
            size = i64(read_u32_be(self._input, self._at + 3)) + OVERHEAD_BYTES
            self._rest, self._rest_at = data, min(size - self._cut_bytes(), i64(len(data)))
            halves = [memoryview(self._input)[self._at :], memoryview(data)[: self._rest_at]]
            self._input, self._at = b"".join(halves), 0
        else:
            self._input, self._at, self._rest = self._unparsed() + data, 0, b""
        self._pump()

    def drained(self) -> None:
        self.output.drained()

    def lost(self) -> None:
        """Frames that arrived whole are still acted on, unless an alarm blocks them."""
        self._link_lost = True
        self._deadline.retire()
        self.output.discard()
        self._output_eased()
        self._pump()

    def shut_down(self, reason: str) -> None:
        self.fail(RefusalError(Code.CONNECTION_FORCED, reason), 0)

    # Called by its channels

    def fail(self, refusal: RefusalError, method_id: i64) -> None:
        if self._state >= _CLOSING:
            return
        if refusal.code != Code.CONNECTION_FORCED:
            self.log_refusal("the connection", refusal)
        self._end(_CLOSING)
        self.output.send(close_frame(0, refusal, method_id))

    def log_refusal(self, what: str, refusal: RefusalError) -> None:
        text = without_octets(str(refusal))  # A quoted frame may hold a password.
        self._broker.connection_log.warning(
            "Closed %s of %s: %r", what, self._link.endpoint.peer(), text
        )

    def hold(self, channel: Channel, frame: bytes, first: bool) -> None:
        if channel.held is None:
            channel.held = deque()
        channel.held.insert(0 if first else len(channel.held), frame)
        self._held_bytes += len(frame) + _HELD_FRAME_OVERHEAD

    def dispatch(self) -> None:
        """Let what its frames have done so far take effect."""
        if self.work > self._work_dispatched:
            self._broker.dispatcher.run(self.work - self._work_dispatched)
            self._work_dispatched = self.work

    def wake(self) -> None:
        self._resume.schedule()

    def forget(self, channel: Channel) -> None:
        del self.channels[channel.number]
        self._recent = None

    def note_publisher(self) -> None:
        assert self._client is not None
        self._client.has_published = True
        self._alarm_changed()

    # Input

    def _next_turn(self) -> None:
        self.work = self._work_dispatched = 0
        self._pump()

    def _pump(self) -> None:
        starved = True
        try:
            handshake = self._handshake
            if handshake is not None and self._state == _OPENING:
                login = handshake.login
                if login is not None and login.decided.done:
                    handshake.finish_login(login)
            if self.waiting:
                self._run_held_frames()
            if self._state <= _OPEN:
                starved = self._parse()
        except RefusalError as refusal:
            self.fail(refusal, 0)
        except HangUpError as reason:
            self._hang_up(str(reason))
        if self._state >= _CLOSING:
            self._await_close_ok()
            starved = True
        self.dispatch()
        if self.work >= _WORK_PER_TURN:
            starved = False
            self._resume.schedule()
        if self._link_lost:
            if (starved and not self.waiting) or self._broker.gate.alarm is not None:
                self._end(_CLOSED)
                self._resume.retire()
                self.output.retire()
        elif starved != self._liveness.listening:
            self._liveness.listening = starved
            self._link.set_reading(starved)

    def _parse(self) -> bool:
        """Act on whole frames, as far as it may. True if it stopped for want of input."""
        if self._handshake is not None and not self._read_protocol_header(self._handshake):
            return True
        data, at = self._input, self._at
        end: i64 = len(data)
        while at + PREFIX_BYTES <= end and self._state <= _OPEN:
            kind: i64 = data[at]
            size = i64(read_u32_be(data, at + 3))
            # Like RabbitMQ, this forgives a client that does not count the framing's 8 bytes.
            if size > self.peer.frame_bytes_max:
                allowed = self.peer.frame_bytes_max - OVERHEAD_BYTES
                raise frame_error(kind, b"", f"{{frame_too_large,{size},{allowed}}}")
            stop = at + PREFIX_BYTES + size
            if stop >= end:
                break
            if (
                self.work >= _WORK_PER_TURN
                or self._held_bytes > _HELD_BYTES_MAX
                or (kind == METHOD and self._must_pause(data, at, size))
            ):
                self._at = at
                return False
            self._take_frame(kind, data, at, stop)
            at = stop + 1
        rest, self._rest = self._rest, b""
        if self._rest_at < len(rest):
            self._input, self._at = rest, self._rest_at
            return self._parse()
        if 4 * (end - at) > end:  # Most of it is still needed, so a copy would free little.
            self._at = at
        else:
            self._input, self._at = data[at:], 0
        return True

    def _cut_bytes(self) -> i64:
        return len(self._input) - self._at

    def _unparsed(self) -> bytes:
        return self._input[self._at :] + self._rest[self._rest_at :]

    def _must_pause(self, data: bytes, at: i64, size: i64) -> bool:
        if self.output.is_backed_up():
            return True
        if self._handshake is not None and self._handshake.login is not None:
            return True
        # What a client sent before `connection.close` is not to be dropped by it.
        return (
            len(self.waiting) > 0
            and size >= 4
            and i64(read_u32_be(data, at + PREFIX_BYTES)) == methods.CONNECTION_CLOSE.id
        )

    def _take_frame(self, kind: i64, data: bytes, start: i64, stop: i64) -> None:
        at = start + PREFIX_BYTES
        if data[stop] != FRAME_END:
            raise frame_error(kind, data[at:stop], f"{{invalid_frame_end_marker,{data[stop]}}}")
        number = i64(read_u16_be(data, start + 1))
        if not (
            kind == BODY
            or (kind == METHOD and stop - at >= 4)
            or (kind == HEADER and stop - at >= 12)
        ):
            if kind != HEARTBEAT or stop > at:
                raise frame_error(kind, data[at:stop], "unknown_frame")
            if number:
                raise unexpected_frame(kind, b"")
            return
        channel = self._recent
        if channel is None or channel.number != number:
            channel = self._recent = self.channels.get(number)
        if channel is None:
            self._take_channelless(kind, number, data[at:stop])
        elif channel.holds_frames:
            self.hold(channel, data[start : stop + 1], False)
        else:
            channel.receive(kind, data, at, stop)

    def _run_held_frames(self) -> None:
        for channel in list(self.waiting):
            held = channel.held
            while held and channel.awaited is None and self._state == _OPEN:
                if self.work >= _WORK_PER_TURN or self.output.is_backed_up():
                    return
                frame = held.popleft()
                self._held_bytes -= len(frame) + _HELD_FRAME_OVERHEAD
                channel.holds_frames = False
                self._take_frame(frame[0], frame, 0, len(frame) - 1)
                channel.holds_frames = True
            if channel.awaited is None:
                channel.holds_frames, channel.held = False, None
                self.waiting.pop(channel, None)

    def _read_protocol_header(self, handshake: Handshake) -> bool:
        if handshake.expected is None:
            if not PROTOCOL_HEADER.startswith(self._input[: len(PROTOCOL_HEADER)]):
                self.output.send(PROTOCOL_HEADER)
                raise HangUpError("it does not speak AMQP 0-9-1")
            if len(self._input) < len(PROTOCOL_HEADER):
                return False
            self._at = len(PROTOCOL_HEADER)
            handshake.start()
        return True

    def _take_channelless(self, kind: i64, number: i64, payload: bytes) -> None:
        """A frame on channel 0, or on a channel that is not open."""
        self.work += _WORK_PER_CONTROL_FRAME
        client = self._client
        if (client is None and number) or (kind != METHOD and not number):
            raise unexpected_frame(kind, payload)
        if kind != METHOD:
            raise RefusalError(
                Code.UNEXPECTED_FRAME, "expected method frame, got non method frame instead"
            )
        method_id = i64(read_u32_be(payload, 0))
        try:
            if not number and method_id == methods.CONNECTION_CLOSE.id:
                self._close_as_asked()
            elif client is None:
                self._shake_hands(method_id, payload)
            elif number:
                self._open_channel(client, number, method_id)
            elif method_id == methods.CONNECTION_UPDATE_SECRET.id:
                # A password does not expire, so there is nothing to renew. RabbitMQ agrees.
                methods.CONNECTION_UPDATE_SECRET.decode(payload)
                self.output.send(methods.CONNECTION_UPDATE_SECRET_OK.frame(0))
            else:
                raise RefusalError(
                    Code.CHANNEL_ERROR, "unexpected method in connection state running"
                )
        except RefusalError as refusal:
            self.fail(refusal, method_id)

    def _shake_hands(self, method_id: i64, payload: bytes) -> None:
        handshake = self._handshake
        assert handshake is not None
        client = handshake.receive(method_id, payload)
        if handshake.login is not None:
            handshake.login.decided.then(self.wake)
        if client is not None:
            client.connect(self._link.endpoint, self._alarm_changed, self.shut_down)
            self._client, self._state, self._handshake = client, _OPEN, None
            self.output.send(methods.CONNECTION_OPEN_OK.frame(0, ""))
            self.output.body_frame_bytes = self.peer.frame_bytes_max - OVERHEAD_BYTES
            self._deadline.cancel()
            self._liveness.start(1000 * self._link.endpoint.heartbeat_seconds)

    def _open_channel(self, client: Client, number: i64, method_id: i64) -> None:
        if method_id != methods.CHANNEL_OPEN.id:
            raise RefusalError(Code.CHANNEL_ERROR, "expected 'channel.open'")
        count = len(self.channels)
        if count >= self._link.endpoint.channels_max:
            detail = (
                f"number of channels opened ({count}) has reached the negotiated channel_max"
                f" ({count})"
            )
            self.fail(RefusalError(Code.NOT_ALLOWED, detail), 0)
            return
        self.channels[number] = Channel(self, client, number)
        self.output.send(methods.CHANNEL_OPEN_OK.frame(number, b""))

    # Events

    def _output_eased(self) -> None:
        if self._client is not None:
            self._client.set_writable(self.output.wants_deliveries() and not self._link_lost)
        if (self.waiting or not self._liveness.listening) and self._state == _OPEN:
            self._resume.schedule()

    def _alarm_changed(self) -> None:
        alarm = self._broker.gate.alarm
        is_publisher = self._client is not None and self._client.has_published
        if is_publisher and self._state == _OPEN and self._told_blocked != (alarm is not None):
            self._told_blocked = alarm is not None
            self._liveness.set_blocked(self._told_blocked)
            if self.peer.can("connection.blocked"):
                self.output.send(
                    methods.CONNECTION_UNBLOCKED.frame(0)
                    if alarm is None
                    else methods.CONNECTION_BLOCKED.frame(0, alarm)
                )

    def _fell_silent(self) -> None:
        self._hang_up("it missed its heartbeats")
        self._link.abort()

    def _deadline_passed(self) -> None:
        if self._state == _OPENING:
            self._hang_up(f"it did not finish its handshake in {_HANDSHAKE_MS // 1000} s")
        self._link.abort()

    # Closing

    def _hang_up(self, reason: str) -> None:
        self._broker.connection_log.warning("Dropped %s: %s.", self._link.endpoint.peer(), reason)
        self._end(_CLOSED)
        self.output.close()

    def _close_as_asked(self) -> None:
        self.dispatch()
        self._end(_CLOSED)
        self._deadline.cancel()
        if self._client is None:
            self._send_close_ok()
        else:
            self._client.close().then(self._send_close_ok)

    def _send_close_ok(self) -> None:
        """The client closes the socket. Some take an end that comes first for a failure."""
        self.output.send(_CLOSE_OK_FRAME)
        if not self._link_lost:
            self._deadline.set(self._broker.scheduler.now_ms + _CLOSE_MS)

    def _await_close_ok(self) -> None:
        """The frames may have lost their bounds, so this looks for the answer among the bytes."""
        data = self._unparsed()
        self._input, self._at, self._rest = b"", 0, b""
        if self._state == _CLOSING:
            if _CLOSE_OK_FRAME in data:
                self._state = _CLOSED
                self.output.close()
            elif _CLOSE_METHOD in data:  # The client's own close crossed ours.
                self._state = _CLOSED
                self._send_close_ok()

    def _end(self, state: i64) -> None:
        was_live, self._state = self._state <= _OPEN, state
        if not was_live:
            return
        self._liveness.stop()
        if self._handshake is not None and self._handshake.login is not None:
            self._handshake.login.abandoned = True
        if not self._link_lost:
            self._deadline.set(self._broker.scheduler.now_ms + _CLOSE_MS)
        if self._client is not None:
            self._client.writable = False
            for channel in [*self.channels.values(), *self.waiting]:
                channel.end()
            self._client.close()
        self.channels, self.waiting, self._recent = {}, {}, None
        self._input, self._at, self._rest, self._held_bytes = b"", 0, b"", 0
        self._resume.schedule()
