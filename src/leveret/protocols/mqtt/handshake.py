"""Parses CONNECT, and builds the replies whose form depends on it."""

from typing import Final, final

from mypy_extensions import i64

from leveret.protocols.mqtt.codec import codes
from leveret.protocols.mqtt.codec.codes import V5, V31, V311, MqttError, malformed, protocol_error
from leveret.protocols.mqtt.codec.fields import VARINT_MAX, PacketReader, packet, with_varint_length
from leveret.protocols.mqtt.codec.mapping import to_amqp
from leveret.protocols.mqtt.codec.properties import (
    AUTHENTICATION_DATA,
    AUTHENTICATION_METHOD,
    IN_CONNECT,
    IN_WILL,
    MAXIMUM_PACKET_SIZE,
    REASON_STRING,
    RECEIVE_MAXIMUM,
    REQUEST_PROBLEM_INFORMATION,
    SESSION_EXPIRY,
    TOPIC_ALIAS_MAXIMUM,
    WILL_DELAY,
    Properties,
    read_properties,
    string_property,
)
from leveret.protocols.mqtt.codec.topics import TOPIC_BYTES_MAX, key_of, topic_too_long
from leveret.protocols.mqtt.state.records import MessageRecord, WillRecord

_PACKET_BYTES_MAX: Final = VARINT_MAX + 5
_CLIENT_ID_BYTES_MAX: Final = 1024
_REASON_CHARACTERS_MAX: Final = 1000
_PROTOCOL_NAMES: Final = {V31: b"MQIsdp", V311: b"MQTT", V5: b"MQTT"}
_V3_RETURN_CODES: Final = {
    codes.UNSUPPORTED_VERSION: 1,
    codes.CLIENT_ID_NOT_VALID: 2,
    codes.BAD_CREDENTIALS: 4,
    codes.NOT_AUTHORIZED: 5,
}
_V3_SERVER_UNAVAILABLE: Final = 3
_NOT_FOR_CONNACK: Final = (
    codes.ADMINISTRATIVE_ACTION,
    codes.KEEP_ALIVE_TIMEOUT,
    codes.SESSION_TAKEN_OVER,
    codes.SHUTTING_DOWN,
)

# The flags of CONNECT.
_RESERVED: Final = 1
_CLEAN_START: Final = 2
_WILL: Final = 4
_WILL_QOS: Final = 0x18
_WILL_RETAIN: Final = 0x20
_PASSWORD: Final = 0x40
_USER_NAME: Final = 0x80


@final
class Handshake:
    """The version, options, credentials and will message in a client's CONNECT."""

    def __init__(self) -> None:
        self.version: i64 = 0  # It is 0 until CONNECT is read.
        self.is_v5 = False
        self.client_id = ""
        self.clean_start = True
        self.keep_alive_seconds: i64 = 0
        self.expiry_seconds = 0
        self.receive_max: i64 = 0xFFFF
        self.packet_bytes_max: i64 = _PACKET_BYTES_MAX
        self.aliases_max: i64 = 0
        self.wants_reasons = True
        self.will: WillRecord | None = None
        self.user_name: str | None = None
        self.password: bytes | None = None

    def read(self, reader: PacketReader) -> None:
        self._read_version(reader)
        flags = reader.byte()
        self._check_flags(flags)
        self.clean_start = flags & _CLEAN_START != 0
        self.keep_alive_seconds = reader.two_bytes()
        properties = read_properties(reader, IN_CONNECT, is_present=self.is_v5)
        self._apply_properties(properties.numbers)
        client_id = reader.string()
        self.client_id = client_id.decode()
        if flags & _WILL:
            self._read_will(reader, flags)
        # Version 3.1 lets the packet end before the fields that its flags announce.
        if flags & _USER_NAME and (reader.has_more() or self.version != V31):
            self.user_name = reader.string().decode()
        if flags & _PASSWORD and (reader.has_more() or self.version != V31):
            self.password = reader.binary()
        reader.require_end()
        _refuse_enhanced_authentication(properties)
        if len(client_id) > _CLIENT_ID_BYTES_MAX:
            raise _bad_client_id(f"a client id may have {_CLIENT_ID_BYTES_MAX} bytes")
        if not self.client_id and not self.is_v5 and (self.version == V31 or not self.clean_start):
            raise _bad_client_id("an empty client id needs a clean session, and version 3.1.1")

    def packet_with_reason(
        self, first_byte: int, start: bytes, detail: str, end: bytes = b""
    ) -> bytes:
        """Build an MQTT 5 packet, with `detail` as its Reason String if the client accepts that."""
        if detail and (self.wants_reasons or first_byte in (codes.CONNACK, codes.DISCONNECT)):
            text = detail[:_REASON_CHARACTERS_MAX].encode(errors="replace").replace(b"\0", b"?")
            whole = packet(
                first_byte, start + with_varint_length(string_property(REASON_STRING, text)) + end
            )
            if len(whole) <= self.packet_bytes_max:
                return whole
        return packet(first_byte, start + b"\0" + end)

    def refusing_connack(self, reason: int, detail: str) -> bytes:
        """Return the CONNACK for a refusal, or nothing if this version has no code for it."""
        if self.is_v5:
            code = codes.SERVER_UNAVAILABLE if reason in _NOT_FOR_CONNACK else reason
            return self.packet_with_reason(codes.CONNACK, bytes([0, code]), detail)
        if not self.version or reason in (codes.MALFORMED_PACKET, codes.PROTOCOL_ERROR):
            return b""
        return packet(
            codes.CONNACK, bytes([0, _V3_RETURN_CODES.get(reason, _V3_SERVER_UNAVAILABLE)])
        )

    def _read_version(self, reader: PacketReader) -> None:
        name, version = reader.binary(), int(reader.byte())
        if name not in _PROTOCOL_NAMES.values():
            raise malformed("the protocol's name is neither MQTT nor MQIsdp")
        if _PROTOCOL_NAMES.get(version) != name:
            self.version = V311
            raise MqttError(codes.UNSUPPORTED_VERSION, f"protocol level {version} is not served")
        self.version, self.is_v5 = version, version == V5

    def _check_flags(self, flags: i64) -> None:
        has_stray_will = not flags & _WILL and flags & (_WILL_QOS | _WILL_RETAIN) != 0
        has_stray_password = flags & (_USER_NAME | _PASSWORD) == _PASSWORD and not self.is_v5
        if flags & _WILL_QOS == _WILL_QOS or (
            self.version != V31 and (flags & _RESERVED or has_stray_will or has_stray_password)
        ):
            raise malformed("the flags of CONNECT are not valid")

    def _apply_properties(self, numbers: dict[int, int]) -> None:
        self.expiry_seconds = numbers.get(SESSION_EXPIRY, 0)
        if not self.is_v5 and not self.clean_start:
            self.expiry_seconds = codes.NEVER_EXPIRES
        self.receive_max = numbers.get(RECEIVE_MAXIMUM, 0xFFFF)
        self.packet_bytes_max = min(
            numbers.get(MAXIMUM_PACKET_SIZE, _PACKET_BYTES_MAX), _PACKET_BYTES_MAX
        )
        self.aliases_max = numbers.get(TOPIC_ALIAS_MAXIMUM, 0)
        self.wants_reasons = numbers.get(REQUEST_PROBLEM_INFORMATION, 1) == 1

    def _read_will(self, reader: PacketReader, flags: i64) -> None:
        properties = read_properties(reader, IN_WILL, is_present=self.is_v5)
        key = key_of(reader.binary())
        if len(key) > TOPIC_BYTES_MAX:
            raise topic_too_long()
        retain = flags & _WILL_RETAIN != 0
        encoded = to_amqp((flags & _WILL_QOS) >> 2 | (flags & _WILL_RETAIN) >> 5, properties)
        message = MessageRecord(key, encoded, reader.binary(), "")
        self.will = WillRecord(message, retain, "", properties.numbers.get(WILL_DELAY, 0))


def _refuse_enhanced_authentication(properties: Properties) -> None:
    if AUTHENTICATION_METHOD in properties.strings:
        raise MqttError(codes.BAD_AUTHENTICATION_METHOD, "log in with a password or a certificate")
    if AUTHENTICATION_DATA in properties.strings:
        raise protocol_error("authentication data needs a method")


def _bad_client_id(detail: str) -> MqttError:
    return MqttError(codes.CLIENT_ID_NOT_VALID, detail)
