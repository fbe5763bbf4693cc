"""The properties of version 5's packets."""

from typing import Final, final

from leveret.protocols.mqtt.codes import malformed, protocol_error
from leveret.protocols.mqtt.fields import Reader, reader_of, sized, varint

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

# What a client may send in each packet, beside user properties.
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
    def __init__(self, encoded: bytes, allowed: frozenset[int]) -> None:
        self.numbers: dict[int, int] = {}
        self.strings: dict[int, bytes] = {}  # And binary data.
        self.user: list[tuple[bytes, bytes]] = []
        reader = reader_of(encoded)
        while reader.has_more():
            which = int(reader.byte())
            if which == USER_PROPERTY:
                self.user.append((reader.string(), reader.string()))
            elif which not in allowed:
                error = protocol_error if which == SUBSCRIPTION_ID else malformed
                raise error(f"property {which} is not allowed in this packet")
            elif which in self.numbers or which in self.strings:
                raise protocol_error(f"property {which} is given twice")
            elif which in _WIDTHS or which == SUBSCRIPTION_ID:
                self.numbers[which] = _read_number(reader, which)
            else:
                self.strings[which] = reader.binary() if which in _BINARY else reader.string()

    def forwarded(self) -> bytes:
        """Those of a message that reach its subscribers unchanged."""
        parts = [number(which, n) for which, n in self.numbers.items() if which in FORWARDED]
        parts += [string(which, value) for which, value in self.strings.items()]
        return b"".join(parts + [user_property(name, value) for name, value in self.user])


def read_properties(reader: Reader, is_present: bool, allowed: frozenset[int]) -> Properties:
    return Properties(reader.take(reader.varint()) if is_present else b"", allowed)


def number(which: int, value: int) -> bytes:
    encoded = varint(value) if which == SUBSCRIPTION_ID else value.to_bytes(_WIDTHS[which], "big")
    return bytes([which]) + encoded


def string(which: int, value: bytes) -> bytes:
    return bytes([which]) + sized(value)


def user_property(name: bytes, value: bytes) -> bytes:
    return string(USER_PROPERTY, name) + sized(value)


def _read_number(reader: Reader, which: int) -> int:
    width = _WIDTHS.get(which, 0)
    value = int.from_bytes(reader.take(width), "big") if width else int(reader.varint())
    if (width == 1 and value > 1) or (not value and which in _NEVER_ZERO):
        raise protocol_error(f"property {which} cannot be {value}")
    return value
