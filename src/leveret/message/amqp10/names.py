"""The annotations, headers and addresses that have a meaning in the conversion."""

from typing import Final

from mypy_extensions import i64

from leveret.message.amqp10.reading import is_ascii
from leveret.message.scan_cache import slice_equals

# Names are short strings: a length, and the text.
EXCHANGE: Final = b"\x0ax-exchange"
ROUTING_KEY: Final = b"\x0dx-routing-key"
BASIC_TYPE: Final = b"\x0cx-basic-type"
BASIC_PROPERTIES: Final = b"\x12x-basic-properties"  # In a stream: what 1.0 cannot say exactly.
DATA_SECTIONS: Final = b"\x0fx-data-sections"  # In a stream: the prefixes of a joined body.
CC_ANNOTATION: Final = b"\x04x-cc"
DEATHS_ANNOTATION: Final = b"\x0cx-opt-deaths"
RECEIVED_TIME: Final = b"\x1cx-opt-rabbitmq-received-time"
DELIVERY_TIME: Final = b"\x13x-opt-delivery-time"
DELIVERY_DELAY: Final = b"\x14x-opt-delivery-delay"

CC: Final = b"\x02CC"
BCC: Final = b"\x03BCC"
TIMESTAMP_IN_MS: Final = b"\x0ftimestamp_in_ms"
SUBJECT: Final = b"\x09x-subject"
MESSAGE_ID: Final = b"\x0cx-message-id"
CORRELATION_ID: Final = b"\x10x-correlation-id"
RESPONSE_TOPIC: Final = b"\x10x-reply-to-topic"
IS_UTF8: Final = b"\x16x-mqtt-payload-is-utf8"
MQTT_PREFIX: Final = b"x-mqtt-"

ENCODED_TYPE: Final = b"\x08amqp-1.0"  # The `type` of a message whose body is encoded sections.
QUEUE_ADDRESS: Final = b"/queues/"
TOPIC_ADDRESS: Final = b"/exchanges/amq.topic/"


def is_at(data: bytes, at: i64, text: bytes) -> bool:
    """Return whether `data` has `text` at an offset."""
    end = at + len(text)
    return end <= len(data) and data[at] == text[0] and slice_equals(data, at, end, text)


def is_annotation(data: bytes, at: i64) -> bool:
    """Return whether the header with the name at `at` is an annotation in 1.0."""
    length: i64 = data[at]
    if length >= 2 and data[at + 1] == ord("x") and data[at + 2] == ord("-"):
        return is_ascii(data, at + 3, at + 1 + length)  # Its key would be a symbol.
    return (length == 2 and is_at(data, at, CC)) or is_at(data, at, TIMESTAMP_IN_MS)
