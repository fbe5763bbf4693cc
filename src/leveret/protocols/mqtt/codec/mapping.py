"""Converts between MQTT's flags and properties and AMQP's, with RabbitMQ's header names."""

from typing import Final, final

from mypy_extensions import i64

from leveret.broker.errors import RefusalError
from leveret.broker.named_properties import join_within_limits, scalar_text
from leveret.message import properties as amqp
from leveret.message.amqp10.kept import has_text_body
from leveret.message.amqp10.reading import is_utf8
from leveret.message.message import TTL_MS_MAX, Message
from leveret.message.properties import (
    DELIVERY_MODE,
    EXPIRATION,
    HEADERS,
    SHORT_BYTES_MAX,
    PropertyValues,
    split_properties,
)
from leveret.message.table import (
    Fields,
    decode_value,
    encode_value,
    is_integer,
    join_table,
    long_string,
    split_table,
    to_bytes,
)
from leveret.protocols.mqtt.codec.codes import DUP, RETAIN
from leveret.protocols.mqtt.codec.fields import STRING_BYTES_MAX, VARINT_MAX, is_text
from leveret.protocols.mqtt.codec.properties import (
    CONTENT_TYPE,
    CORRELATION_DATA,
    FORWARDED,
    MESSAGE_EXPIRY,
    PAYLOAD_FORMAT,
    RESPONSE_TOPIC,
    Properties,
    number_property,
    string_property,
    user_property,
)
from leveret.protocols.mqtt.codec.topics import key_of, topic_of

_HEADER_PREFIX: Final = "x-mqtt-"
_QOS: Final = "x-mqtt-publish-qos"
_DUP: Final = "x-mqtt-dup"
_RETAIN: Final = "x-mqtt-retain"
_IS_TEXT: Final = "x-mqtt-payload-is-utf8"
# This holds the encoded MQTT properties when AMQP's cannot represent them exactly.
_ORIGINAL: Final = "x-mqtt-properties"
# This marks a retained message's copy for a new subscription, and holds its identifier or 0.
_REPLAYED: Final = "x-mqtt-retained-for"
_RESPONSE_TOPIC: Final = "x-reply-to-topic"
_CORRELATION: Final = "x-correlation-id"
_CLIENT_ID: Final = "x-opt-mqtt-client-id"
_RESERVED: Final = frozenset([_RESPONSE_TOPIC, _CORRELATION, _CLIENT_ID, "CC", "BCC"])
_TRUE: Final = encode_value(True)


def to_amqp(flags: i64, properties: Properties) -> bytes:
    """Return the AMQP properties for a PUBLISH with these flags and properties."""
    qos = flags >> 1 & 3
    values: PropertyValues = {DELIVERY_MODE: b"\x02" if qos else b"\x01"}
    headers: Fields = {_QOS: b"b" + bytes([qos]), _DUP: encode_value(flags & DUP != 0)}
    if flags & RETAIN:
        headers[_RETAIN] = _TRUE
    if MESSAGE_EXPIRY in properties.numbers:
        values[EXPIRATION] = b"%d" % min(1000 * properties.numbers[MESSAGE_EXPIRY], TTL_MS_MAX)
    if PAYLOAD_FORMAT in properties.numbers:
        headers[_IS_TEXT] = encode_value(properties.numbers[PAYLOAD_FORMAT] == 1)
    is_exact = True
    for identifier, value in properties.strings.items():
        fits = len(value) <= SHORT_BYTES_MAX
        if identifier == RESPONSE_TOPIC:
            headers[_RESPONSE_TOPIC] = _text_field(key_of(value))
        elif identifier == CORRELATION_DATA and fits and is_text(value):
            values[amqp.CORRELATION_ID] = value
        elif identifier == CORRELATION_DATA:
            headers[_CORRELATION] = _text_field(value)
        elif fits:
            values[amqp.CONTENT_TYPE] = value
        else:
            is_exact = False
    for encoded_name, value in properties.user:
        name = encoded_name.decode()
        if len(encoded_name) > SHORT_BYTES_MAX or name in headers or _is_reserved(name):
            is_exact = False
        else:
            headers[name] = _text_field(value)
    if not is_exact:
        headers[_ORIGINAL] = encode_value(properties.forwarded())
    values[HEADERS] = join_table(headers)
    return join_within_limits(values)


def with_client_id(properties: bytes, client_id: str) -> bytes:
    """Return the properties with the header that names their publisher."""
    amended = amqp.Properties(properties)
    amended.set_headers(amended.headers() | {_CLIENT_ID: encode_value(client_id)})
    return amended.encode()


def as_replayed(properties: bytes, qos_max: i64, subscription_id: i64) -> bytes:
    """Return the properties for the copy of a retained message that a new subscription gets."""
    amended = amqp.Properties(properties)
    headers = amended.headers()
    headers[_QOS] = b"b" + bytes([min(qos_max, _integer(headers, _QOS, 2, 2))])
    headers[_REPLAYED] = encode_value(int(subscription_id))
    amended.set_headers(headers)
    return amended.encode()


@final
class PublishMetadata:
    """The QoS, retain flag and MQTT properties of a message from any protocol."""

    def __init__(self) -> None:
        self._properties = b""
        self._is_string = False
        self.qos: i64 = 2  # Without a QoS of its own, a message gets that of the subscription.
        self.retain = False
        self.replayed_for: i64 = -1
        self.expires = False
        self.forwarded = b""  # The properties that an MQTT 5 subscriber is sent, encoded.

    def update(self, message: Message, *, is_v5: bool) -> None:
        """Describe `message`. The work is skipped if it has the last message's properties."""
        encoded = message.properties
        is_string = is_v5 and len(message.hidden_fields) > 0 and _is_amqp_string(message)
        if encoded == self._properties and is_string == self._is_string:
            return
        self._properties, self._is_string = encoded, is_string
        if not is_v5 and b"x-mqtt-" not in encoded:
            self.qos, self.retain, self.replayed_for = 2, False, -1
            return
        values = split_properties(encoded)
        headers = split_table(values.get(HEADERS, b""))
        self.qos = _integer(headers, _QOS, 2, 2)
        self.retain = headers.get(_RETAIN) == _TRUE
        self.replayed_for = _integer(headers, _REPLAYED, VARINT_MAX, -1)
        if is_v5:
            if is_string:
                headers[_IS_TEXT] = _TRUE
            self.expires = EXPIRATION in values
            self.forwarded = _original_properties(headers) or _translate(values, headers)


def _is_amqp_string(message: Message) -> bool:
    """Return whether a body came as an AMQP 1.0 string, and is known to be UTF-8."""
    body = message.body
    return has_text_body(message) and message.file is None and is_utf8(body, 0, len(body))


def _original_properties(headers: Fields) -> bytes:
    """Return the original MQTT properties, if stored. Any AMQP client can forge them, so check."""
    if _ORIGINAL not in headers:
        return b""
    try:
        properties = Properties(headers[_ORIGINAL][5:], FORWARDED)
        key_of(properties.strings.get(RESPONSE_TOPIC, b"/"))
    except RefusalError:
        return b""
    return properties.forwarded()


def _translate(values: PropertyValues, headers: Fields) -> bytes:
    parts: list[bytes] = []
    if _IS_TEXT in headers:
        parts.append(number_property(PAYLOAD_FORMAT, int(headers[_IS_TEXT] == _TRUE)))
    content_type = values.get(amqp.CONTENT_TYPE)
    if content_type is not None and is_text(content_type):
        parts.append(string_property(CONTENT_TYPE, content_type))
    response_key = _bytes_in(headers, _RESPONSE_TOPIC)
    if response_key is not None and is_text(topic := topic_of(response_key)):
        parts.append(string_property(RESPONSE_TOPIC, topic))
    correlation = values.get(amqp.CORRELATION_ID, _bytes_in(headers, _CORRELATION))
    if correlation is not None:
        parts.append(string_property(CORRELATION_DATA, correlation))
    for name, field in headers.items():
        value = None if _is_reserved(name) else _as_text(field)
        if value is not None and is_text(value) and is_text(to_bytes(name)):
            parts.append(user_property(to_bytes(name), value))
    return b"".join(parts)


def _as_text(field: bytes) -> bytes | None:
    """Return a header's value as text, or None for a table, an array or binary data."""
    if field.startswith(b"S"):
        return field[5:]
    if field[0] in b"FAx":
        return None
    return b"" if field.startswith(b"V") else scalar_text(field)


def _bytes_in(headers: Fields, name: str) -> bytes | None:
    field = headers.get(name, b"V")
    return field[5:] if field[0] in b"Sx" and len(field) - 5 <= STRING_BYTES_MAX else None


def _integer(headers: Fields, name: str, highest: int, default: int) -> int:
    field = headers.get(name, b"V")
    value = decode_value(field) if is_integer(field) else None
    return value if isinstance(value, int) and 0 <= value <= highest else default


def _is_reserved(name: str) -> bool:
    return name.startswith(_HEADER_PREFIX) or name in _RESERVED


def _text_field(value: bytes) -> bytes:
    return b"S" + long_string(value)
