"""The client's side of an AMQP 1.0 connection with one session: SASL, open, begin and attach.

The handshake runs by itself and ends with `Opened`. After that, each attach gets one `Reply`.
"""

import math
import secrets
from abc import abstractmethod
from typing import Final

from leveret import __version__
from leveret.broker.errors import ReplyCode
from leveret.client.base_protocol import BaseProtocol
from leveret.client.errors import ClientError
from leveret.client.events import Event, Opened, Reply
from leveret.client.uri import Uri
from leveret.message.amqp10.fields import FieldReader
from leveret.message.table import MalformedError, to_bytes
from leveret.protocols.amqp10 import errors, frames
from leveret.protocols.amqp10 import performatives as amqp
from leveret.protocols.amqp10.performatives import Attach, Error, frame

ATTACH_REPLY_ID: Final = 0x12
WINDOW_FRAMES: Final = (1 << 31) - 1  # Link credit and the socket limit what the broker sends.

_CODES: Final[dict[str, int]] = {
    errors.NOT_FOUND: ReplyCode.NOT_FOUND,
    errors.UNAUTHORIZED_ACCESS: ReplyCode.ACCESS_REFUSED,
    errors.CONNECTION_FORCED: ReplyCode.CONNECTION_FORCED,
}


class SessionProtocol(BaseProtocol):
    """Opens and closes everything. A subclass handles flow, transfer and disposition."""

    close_reply_id = frames.CLOSE

    def __init__(self, uri: Uri, name: str) -> None:
        has_sasl = uri.mechanism != "NONE"
        header = frames.SASL_HEADER if has_sasl else frames.AMQP_HEADER
        super().__init__(header, uri.heartbeat_s)
        self.frame_bytes_max = frames.FRAME_BYTES_MAX
        self.begin = amqp.Begin(0, 0, 0, 0)  # The broker's, once it has come.
        self.attaches: dict[str, Attach] = {}  # The broker's, by the names of their links.
        self.unparsed = b""
        self._uri, self._name = uri, name
        self._expected_header: bytes | None = header
        self._fields = FieldReader()
        self._is_closing = False
        self._next_handle = 0
        self._handles: dict[str, int] = {}  # Ours, by the names of their links.
        if not has_sasl:
            self._send_open()

    def attach(self, attach: Attach) -> None:
        """Attach a link under the next handle. A `Reply` or a `ClientError` follows."""
        attach.handle = self._handles[attach.name] = self._next_handle
        self._next_handle += 1
        self.output += frame(0, attach)

    def send_heartbeat(self) -> None:
        self.output += frames.EMPTY_FRAME

    def close(self) -> None:
        self.is_open, self._is_closing = False, True
        self.output += frame(0, amqp.Close())

    def feed(self, data: bytes, events: list[Event]) -> None:
        data, at = self.unparsed + data, 0
        try:
            while len(data) - at >= frames.HEADER_BYTES:
                if self._expected_header is not None:
                    self._on_header(data[at : at + frames.HEADER_BYTES])
                    at += frames.HEADER_BYTES
                    continue
                size, body_at = int.from_bytes(data[at : at + 4], "big"), at + 4 * data[at + 4]
                if not frames.HEADER_BYTES <= body_at - at <= size <= frames.FRAME_BYTES_MAX:
                    raise MalformedError("a frame has a wrong size")
                if at + size > len(data):
                    break
                at += size
                if body_at < at:
                    self._on_frame(data, body_at, at, events)
        except MalformedError as error:
            self.is_open = False
            raise ClientError(f"the server does not speak AMQP 1.0: {error}") from None
        finally:
            self.unparsed, self._fields.data = data[at:], b""

    @abstractmethod
    def _on_traffic(self, kind: int, fields: FieldReader, end: int, events: list[Event]) -> None:
        """Handle a flow, a transfer or a disposition, whose frame ends at `end`."""

    def _on_header(self, header: bytes) -> None:
        if header != self._expected_header:
            wish = {frames.SASL_HEADER: "needs SASL", frames.AMQP_HEADER: "takes only sasl=none"}
            raise ClientError(f"the server {wish.get(header, 'does not speak AMQP 1.0')}")
        self._expected_header = None

    def _on_frame(self, data: bytes, at: int, end: int, events: list[Event]) -> None:
        kind = self._fields.open(data, at, end)
        if frames.FLOW <= kind <= frames.DISPOSITION:
            self._on_traffic(kind, self._fields, end, events)
            return
        match body := amqp.decode(data, at, end)[0]:
            case amqp.SaslMechanisms(offered):
                self._log_in(offered)
            case amqp.SaslOutcome(code):
                if code != amqp.SASL_OK:
                    raise ClientError("the login was refused", ReplyCode.ACCESS_REFUSED)
                self._expected_header = frames.AMQP_HEADER
                self.output += frames.AMQP_HEADER
                self._send_open()
            case amqp.Open():
                self._on_open(body)
            case amqp.Begin():
                self.begin, self.is_open = body, True
                events.append(Opened())
            case Attach():
                self.attaches[body.name] = body
                # Without its terminus the link is refused, and a detach will say why.
                if (body.source if body.role == amqp.SENDER else body.target) is not None:
                    events.append(Reply(ATTACH_REPLY_ID))
            case amqp.Detach():
                self._on_detach(body)
            case amqp.Close(None) if self._is_closing:
                events.append(Reply(frames.CLOSE))
            case amqp.Close(error) | amqp.End(error):
                if self.is_open:
                    self.close()
                raise _client_error(error, "the broker closed the connection")
            case _:
                raise MalformedError(f"it has sent {type(body).__name__}")

    def _log_in(self, offered: tuple[str, ...]) -> None:
        uri = self._uri
        if uri.mechanism not in offered:
            raise ClientError(f"the broker does not take the mechanism {uri.mechanism}")
        secret = (
            to_bytes("\0{}\0{}".format(*uri.credentials())) if uri.mechanism == "PLAIN" else b""
        )
        self.output += frame(0, amqp.SaslInit(uri.mechanism, secret, uri.host or None))

    def _send_open(self) -> None:
        uri = self._uri
        hostname = f"vhost:{uri.vhost}"
        if uri.host:  # Other brokers expect their own name.
            hostname = uri.query.get("hostname", hostname if uri.path[1:] else uri.host)
        name = to_bytes(self._name).decode(errors="replace")
        opening = amqp.Open(
            f"{name} {secrets.token_hex(4)}",
            hostname=to_bytes(hostname).decode(errors="replace"),
            max_frame_size=frames.FRAME_BYTES_MAX,
            channel_max=0,
            idle_time_out=1000 * (uri.heartbeat_s or 0) or None,
            properties={"product": "Leveret client", "version": __version__}
            | {"connection_name": name},
        )
        self.output += frame(0, opening)
        self.output += frame(0, amqp.Begin(None, 0, WINDOW_FRAMES, WINDOW_FRAMES))

    def _on_open(self, opening: amqp.Open) -> None:
        """Take the broker's limits. Of the two ends' time-outs, the shorter sets the pace."""
        self.frame_bytes_max = min(opening.max_frame_size, frames.FRAME_BYTES_MAX)
        if self.frame_bytes_max < frames.FRAME_BYTES_MIN:
            raise MalformedError("its max-frame-size is too small")
        ours, theirs = self._uri.heartbeat_s or math.inf, (opening.idle_time_out or math.inf) / 1000
        if min(ours, theirs) < math.inf:
            self.heartbeat_s = max(min(ours, theirs), 0.1)
            self.silent_heartbeats_max *= ours / self.heartbeat_s

    def _on_detach(self, detach: amqp.Detach) -> None:
        for name, attach in list(self.attaches.items()):
            if attach.handle == detach.handle and name in self._handles:
                del self.attaches[name]
                self.output += frame(0, amqp.Detach(self._handles.pop(name), detach.closed))
        raise _client_error(detach.error, "the broker detached the link")


def _client_error(error: Error | None, otherwise: str) -> ClientError:
    if error is None:
        return ClientError(otherwise)
    code = _CODES.get(error.condition, ReplyCode.PRECONDITION_FAILED)
    return ClientError(describe(error), code)


def describe(error: Error) -> str:
    return f"{error.condition} - {error.description or 'no description'}"[:1000]
