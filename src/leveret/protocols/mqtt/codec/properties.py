"""Reads and writes the properties of MQTT 5 packets."""

from typing import Final, final

from leveret.protocols.mqtt.codec.codes import malformed, protocol_error
from leveret.protocols.mqtt.codec.fields import PacketReader, reader_of, varint, with_length

PAYLOAD_FORMAT: Final = 1
MESSAGE_EXPIRY: Final = 2
CONTENT_TYPE: Final = 3
RESPONSE_TOPIC: Final = 8
CORRELATION_DATA: Final = 9
SUBSCRIPTION_ID: Final = 11
SESSION_EXPIRY: Final = 17
ASSIGNED_CLIENT_ID: Final = 18
AUTHENTICATION_METHOD: Final = 21
AUTHENTICATION_DATA: Final = 22
REQUEST_PROBLEM_INFORMATION: Final = 23
WILL_DELAY: Final = 24
REQUEST_RESPONSE_INFORMATION: Final = 25
SERVER_REFERENCE: Final = 28
REASON_STRING: Final = 31
RECEIVE_MAXIMUM: Final = 33
TOPIC_ALIAS_MAXIMUM: Final = 34
TOPIC_ALIAS: Final = 35
USER_PROPERTY: Final = 38
MAXIMUM_PACKET_SIZE: Final = 39

# The properties that a client may send in each packet, besides user properties.
FORWARDED: Final = frozenset([PAYLOAD_FORMAT, CONTENT_TYPE, RESPONSE_TOPIC, CORRELATION_DATA])
IN_PUBLISH: Final = FORWARDED | {MESSAGE_EXPIRY, TOPIC_ALIAS}
IN_WILL: Final = FORWARDED | {MESSAGE_EXPIRY, WILL_DELAY}
IN_CONNECT: Final = frozenset(
    [
        SESSION_EXPIRY,
        AUTHENTICATION_METHOD,
        AUTHENTICATION_DATA,
        REQUEST_PROBLEM_INFORMATION,
        REQUEST_RESPONSE_INFORMATION,
        RECEIVE_MAXIMUM,
        TOPIC_ALIAS_MAXIMUM,
        MAXIMUM_PACKET_SIZE,
    ]
)
IN_ACK: Final = frozenset([REASON_STRING])
IN_SUBSCRIBE: Final = frozenset([SUBSCRIPTION_ID])
IN_UNSUBSCRIBE: Final[frozenset[int]] = frozenset()
IN_DISCONNECT: Final = frozenset([SESSION_EXPIRY, REASON_STRING, SERVER_REFERENCE])

_WIDTHS: Final = {
    PAYLOAD_FORMAT: 1,
    REQUEST_PROBLEM_INFORMATION: 1,
    REQUEST_RESPONSE_INFORMATION: 1,
    RECEIVE_MAXIMUM: 2,
    TOPIC_ALIAS_MAXIMUM: 2,
    TOPIC_ALIAS: 2,
    MESSAGE_EXPIRY: 4,
    SESSION_EXPIRY: 4,
    WILL_DELAY: 4,
    MAXIMUM_PACKET_SIZE: 4,
}
_BINARY: Final = frozenset([CORRELATION_DATA, AUTHENTICATION_DATA])
_NEVER_ZERO: Final = frozenset([SUBSCRIPTION_ID, RECEIVE_MAXIMUM, MAXIMUM_PACKET_SIZE])


@final
class Properties:
    """The decoded properties of one packet, by identifier."""

    def __init__(self, encoded: bytes, allowed: frozenset[int]) -> None:
        self.numbers: dict[int, int] = {}
        self.strings: dict[int, bytes] = {}  # This holds binary data too.
        self.user: list[tuple[bytes, bytes]] = []
        reader = reader_of(encoded)
        while reader.has_more():
            identifier = int(reader.byte())
            if identifier == USER_PROPERTY:
                self.user.append((reader.string(), reader.string()))
            elif identifier not in allowed:
                error = protocol_error if identifier == SUBSCRIPTION_ID else malformed
                raise error(f"property {identifier} is not allowed in this packet")
            elif identifier in self.numbers or identifier in self.strings:
                raise protocol_error(f"property {identifier} is given twice")
            elif identifier in _WIDTHS or identifier == SUBSCRIPTION_ID:
                self.numbers[identifier] = _read_number(reader, identifier)
            else:
                self.strings[identifier] = (
                    reader.binary() if identifier in _BINARY else reader.string()
                )

    def forwarded(self) -> bytes:
        """Encode those properties of a message that reach its subscribers unchanged."""
        parts = [
            number_property(identifier, value)
            for identifier, value in self.numbers.items()
            if identifier in FORWARDED
        ]
        parts += [string_property(identifier, value) for identifier, value in self.strings.items()]
        return b"".join(parts + [user_property(name, value) for name, value in self.user])


def read_properties(
    reader: PacketReader, allowed: frozenset[int], *, is_present: bool
) -> Properties:
    return Properties(reader.take(reader.varint()) if is_present else b"", allowed)


def number_property(identifier: int, value: int) -> bytes:
    encoded = (
        varint(value)
        if identifier == SUBSCRIPTION_ID
        else value.to_bytes(_WIDTHS[identifier], "big")
    )
    return bytes([identifier]) + encoded


def string_property(identifier: int, value: bytes) -> bytes:
    return bytes([identifier]) + with_length(value)


def user_property(name: bytes, value: bytes) -> bytes:
    return string_property(USER_PROPERTY, name) + with_length(value)


def _read_number(reader: PacketReader, identifier: int) -> int:
    width = _WIDTHS.get(identifier, 0)
    value = int.from_bytes(reader.take(width), "big") if width else int(reader.varint())
    if (width == 1 and value > 1) or (not value and identifier in _NEVER_ZERO):
        raise protocol_error(f"property {identifier} cannot be {value}")
    return value
