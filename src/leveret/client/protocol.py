"""The client's side of AMQP 0-9-1, for one channel. Bytes go in and events come out.

The handshake runs by itself and ends with `Opened`. After that, each request gets one `Reply`.
"""

import struct

from leveret import __version__
from leveret.broker.errors import RefusalError, ReplyCode
from leveret.broker.section_relay import SectionRelay
from leveret.client.base_protocol import BaseProtocol
from leveret.client.errors import ClientError
from leveret.client.events import (
    Blocked,
    BodyPart,
    Cancelled,
    Confirm,
    Delivery,
    Event,
    Flow,
    Opened,
    Reply,
    Returned,
    Unblocked,
)
from leveret.message.message import make_address
from leveret.message.table import MalformedError, encode_table, to_bytes
from leveret.protocols.amqp091 import methods
from leveret.protocols.amqp091.frames import (
    BASIC_CLASS,
    BODY,
    FRAME_END,
    HEADER,
    HEARTBEAT,
    HEARTBEAT_FRAME,
    METHOD,
    OVERHEAD_BYTES,
    PREFIX_BYTES,
    PROTOCOL_HEADER,
)
from leveret.protocols.amqp091.methods import Method

_CHANNEL = 1
_FRAME_BYTES_MAX = 131072
_PREFIX = struct.Struct(">BHI")
_CONTENT_HEADER = struct.Struct(">HHQ")
_END = bytes([FRAME_END])
_PUBLISH = methods.PUBLISH_ID.to_bytes(4, "big") + b"\0\0"
_HEADER_START = struct.Struct(">BHIHHQ")
_ACK = Method(60, 80, "qb")
_CAPABILITIES = ("authentication_failure_close", "connection.blocked", "consumer_cancel_notify")


def _frame(kind: int, payload: bytes) -> bytes:
    return _PREFIX.pack(kind, _CHANNEL, len(payload)) + payload + _END


class ClientProtocol(BaseProtocol):
    """The state of one connection and its channel."""

    close_reply_id = methods.CONNECTION_CLOSE_OK.id

    def __init__(
        self,
        user: str,
        password: str,
        vhost: str,
        heartbeat_s: int | None,
        *,
        mechanism: str = "PLAIN",
        connection_name: str = "",
    ) -> None:
        super().__init__(PROTOCOL_HEADER, heartbeat_s)
        self.relay: SectionRelay | None = None  # Only for a broker in this process.
        self.channels_max = 1  # A caller that asks for more must open and read them itself.
        self.frame_bytes_max = _FRAME_BYTES_MAX
        self.server_properties = b""
        self._mechanism = mechanism
        self._connection_name = connection_name
        self._has_channel = True
        self._login = to_bytes(f"\0{user}\0{password}")
        self._vhost = vhost
        self._input = b""
        self._incoming: Delivery | Returned | None = None
        self._body_parts: list[bytes] = []
        self._body_bytes_left = 0
        self._is_streaming = False
        self._last_publish = b"", False, b""  # The address, mandatory flag and method frame.

    def request(self, method: Method, *values: object, channel: int = _CHANNEL) -> None:
        """Write a method frame, unless the broker has closed the channel."""
        if self._has_channel:
            self.output += method.frame(channel, *values)

    def publish(
        self, exchange: str, key: str, is_mandatory: bool, properties: bytes, bodies: list[bytes]
    ) -> None:
        """Write one message for each of `bodies`."""
        address = make_address(exchange, key)
        for body in bodies:
            self.begin_publish(address, is_mandatory, properties, len(body))
            self.send_body(body)

    def begin_publish(self, address: bytes, mandatory: bool, properties: bytes, size: int) -> None:
        """Write a message's method and header frames.

        Only `send_body` and `send_heartbeat` may follow until `size` bytes of body are written.
        """
        room, taken = self.frame_bytes_max - OVERHEAD_BYTES, _CONTENT_HEADER.size + len(properties)
        if taken > room:
            problem = f"the properties do not fit in a frame of {room} bytes"
            raise ClientError(problem, ReplyCode.PRECONDITION_FAILED)
        last_address, last_mandatory, method = self._last_publish
        if address != last_address or mandatory != last_mandatory:
            method = _frame(METHOD, _PUBLISH + address + bytes([mandatory]))
            self._last_publish = address, mandatory, method
        header = _HEADER_START.pack(HEADER, _CHANNEL, taken, BASIC_CLASS, 0, size)
        self.output += method + header + properties + _END

    def begin_forward(self, message: Delivery, wants_confirm: bool) -> None:
        self.begin_publish(message.address, wants_confirm, message.properties, message.size)
        if self.relay is not None:
            self.relay.published.append(message.sections)

    def send_body(self, data: bytes) -> None:
        room = self.frame_bytes_max - OVERHEAD_BYTES
        for at in range(0, len(data), room):
            self.output += _frame(BODY, data[at : at + room])

    def ack(self, tag: int) -> None:
        self.request(_ACK, tag, False)

    def ack_through(self, tag: int) -> None:
        self.request(_ACK, tag, True)

    def cancel(self, consumer_tag: str) -> None:
        self.request(methods.BASIC_CANCEL, consumer_tag, False)

    def open_channel(self) -> None:
        """Open the channel, at first or after the broker has closed it. `Opened` follows."""
        self._has_channel = True
        self.request(methods.CHANNEL_OPEN, "")

    def send_heartbeat(self) -> None:
        self.output += HEARTBEAT_FRAME

    def close(self) -> None:
        self.is_open = False
        self.output += methods.CONNECTION_CLOSE.frame(0, 200, "Goodbye", 0, 0)

    def feed(self, data: bytes, events: list[Event]) -> None:
        data, at = self._input + data, 0
        try:
            while len(data) - at >= OVERHEAD_BYTES:
                kind, _, size = _PREFIX.unpack_from(data, at)
                if kind not in (METHOD, HEADER, BODY, HEARTBEAT) or size > 2 * _FRAME_BYTES_MAX:
                    raise MalformedError
                end = at + PREFIX_BYTES + size
                if end >= len(data):
                    break
                if data[end] != FRAME_END:
                    raise MalformedError
                payload, at = data[at + PREFIX_BYTES : end], end + 1
                if kind == HEARTBEAT:
                    continue
                if kind == METHOD:
                    event = self._on_method(payload)
                else:
                    event = self._on_content(kind, payload)
                if event is not None:
                    events.append(event)
        except (MalformedError, RefusalError, IndexError, struct.error):
            self.is_open = False
            raise ClientError("the server does not speak AMQP 0-9-1") from None
        finally:
            self._input = data[at:]

    def _on_content(self, kind: int, payload: bytes) -> Event | None:
        message = self._incoming
        if message is None:
            raise MalformedError
        if kind == HEADER and not self._body_bytes_left:
            left = _CONTENT_HEADER.unpack_from(payload)[2]
            self._is_streaming = left > self.whole_body_bytes_max
            if isinstance(message, Delivery):
                message.properties, message.size = payload[_CONTENT_HEADER.size :], left
        elif kind == BODY and self._body_bytes_left >= max(len(payload), 1):
            left = self._body_bytes_left - len(payload)
        else:
            raise MalformedError
        self._body_bytes_left = left
        if not left:
            self._incoming = None
        if self._is_streaming:
            if kind == HEADER:
                return message
            return BodyPart(payload) if payload and isinstance(message, Delivery) else None
        if kind == BODY and payload:
            self._body_parts.append(payload)
        if left:
            return None
        message.body = b"".join(self._body_parts)
        self._body_parts.clear()
        return message

    def _on_method(self, payload: bytes) -> Event | None:
        method_id = int.from_bytes(payload[:4], "big")
        if self._incoming is not None and method_id >> 16 == BASIC_CLASS:
            raise MalformedError
        match method_id:
            case methods.DELIVER_ID:  # Decoded by hand, as a routing key need not be UTF-8.
                at = 5 + payload[4]
                tag = int.from_bytes(payload[at : at + 8], "big")
                self._incoming = Delivery(tag, payload[at + 8] != 0, payload[at + 9 :])
                if self.relay is not None:
                    self._incoming.sections = self.relay.delivered.popleft()
            case methods.ACK_ID | methods.NACK_ID:
                tag, is_multiple = _ACK.decode(payload)
                return Confirm(tag, is_multiple, method_id == methods.ACK_ID)
            case methods.RETURN_ID:
                self._incoming = Returned(payload[7 + payload[6] :])
            case methods.BASIC_CANCEL.id:
                return Cancelled()
            case methods.CONNECTION_BLOCKED.id:
                return Blocked(methods.CONNECTION_BLOCKED.decode(payload)[0])
            case methods.CONNECTION_UNBLOCKED.id:
                return Unblocked()
            case methods.CHANNEL_FLOW.id:
                (is_active,) = methods.CHANNEL_FLOW.decode(payload)
                return Flow(is_active)
            case methods.CONNECTION_START.id:
                self.server_properties, mechanisms = methods.CONNECTION_START.decode(payload)[2:4]
                self._log_in(mechanisms)
            case methods.CONNECTION_TUNE.id:
                self._tune(*methods.CONNECTION_TUNE.decode(payload))
            case methods.CONNECTION_OPEN_OK.id:
                self.is_open = True
                self.open_channel()
            case methods.CHANNEL_OPEN_OK.id:
                return Opened()
            case methods.CHANNEL_CLOSE.id | methods.CONNECTION_CLOSE.id:
                if method_id == methods.CHANNEL_CLOSE.id:
                    self.request(methods.CHANNEL_CLOSE_OK)
                else:
                    self.is_open = False
                    self.output += methods.CONNECTION_CLOSE_OK.frame(0)
                self._has_channel = False
                text = payload[7 : 7 + payload[6]].decode(errors="replace")
                raise ClientError(text, int.from_bytes(payload[4:6], "big"))
            case _:
                return Reply(method_id, payload)
        return None

    def _log_in(self, mechanisms: bytes) -> None:
        is_plain = self._mechanism == "PLAIN"
        if self._mechanism.encode() not in mechanisms.split():
            what = "passwords" if is_plain else "this certificate"
            raise ClientError(f"the broker does not take {what} (the mechanism {self._mechanism})")
        properties: dict[str, object] = {
            "product": "Leveret client",
            "version": __version__,
            "capabilities": dict.fromkeys(_CAPABILITIES, True),
        }
        if self._connection_name:
            properties["connection_name"] = self._connection_name
        response = self._login if is_plain else b""
        self.output += methods.CONNECTION_START_OK.frame(
            0, encode_table(properties), self._mechanism, response, "en_US"
        )

    def _tune(self, channels_max: int, frame_bytes_max: int, heartbeat_s: int) -> None:
        if 0 < channels_max < self.channels_max:
            raise ClientError(f"the broker allows {channels_max} channels on a connection")
        if OVERHEAD_BYTES < frame_bytes_max < _FRAME_BYTES_MAX:
            self.frame_bytes_max = frame_bytes_max
        if self.heartbeat_s is None:
            self.heartbeat_s = heartbeat_s
        self.output += methods.CONNECTION_TUNE_OK.frame(
            0, self.channels_max, self.frame_bytes_max, int(self.heartbeat_s)
        )
        self.output += methods.CONNECTION_OPEN.frame(0, self._vhost, "", False)
