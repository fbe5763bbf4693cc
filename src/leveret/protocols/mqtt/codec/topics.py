"""Maps topic names to routing keys, topic filters to binding keys, and sessions to queue names.

The separators `/` and `.` are swapped, and so are the single-level wildcards `+` and `*`. A `.`
inside a level thus becomes a `/` inside a word, and no escape character is needed.
"""

import re
from hashlib import sha256
from typing import Final, final

from librt.strings import BytesWriter
from mypy_extensions import i64, u8

from leveret.message.message import make_address
from leveret.message.table import to_bytes, to_text
from leveret.protocols.mqtt.codec.codes import (
    TOPIC_FILTER_INVALID,
    TOPIC_NAME_INVALID,
    MqttError,
    malformed,
    protocol_error,
)
from leveret.protocols.mqtt.codec.fields import is_text

EXCHANGE: Final = "amq.topic"
SESSION_QUEUE_PREFIX: Final = "mqtt-subscription-"
TOPIC_BYTES_MAX: Final = 255  # The limit of a routing key.
KEY_AT: Final = 11  # Where the routing key starts in an address on `EXCHANGE`.
DOLLAR: Final = 0x24

_ADDRESS_START: Final = make_address(EXCHANGE, "")[:-1]
_NAME_BYTES_MAX: Final = 255
_SHARE: Final = b"$share/"
_SEPARATORS_SWAPPED: Final = bytes.maketrans(b"./", b"/.")
# What each byte becomes in either direction, or 0 if it needs a closer look.
_PLAIN: Final = bytes(
    [_SEPARATORS_SWAPPED[n] if 0x20 <= n < 0x7F and n not in b"+#*" else 0 for n in range(256)]
)
# Control characters and noncharacters make some clients drop their connection (MQTT 5, 5.4.9).
_UNSAFE: Final = "\\x00-\\x1f\\x7f-\\x9f\\ufdd0-\\ufdef" + "".join(
    [chr(plane << 16 | 0xFFFE) + chr(plane << 16 | 0xFFFF) for plane in range(17)]
)
_UNSAFE_CHARACTER: Final = re.compile(f"[{_UNSAFE}]")
_NOT_FOR_TOPICS: Final = re.compile(f"[{_UNSAFE}+#\\udc80-\\udcff]")


def key_of(topic: bytes) -> bytes:
    """Return the routing key for a topic name, or refuse an invalid name."""
    key = _swap_if_plain(topic)
    if len(key):
        return key
    if not len(topic):
        raise protocol_error("a topic name is empty")
    if not is_text(topic) or _UNSAFE_CHARACTER.search(topic.decode()):
        raise malformed("a topic name is not UTF-8, or holds a control character")
    if b"+" in topic or b"#" in topic:
        raise MqttError(TOPIC_NAME_INVALID, "a topic name holds a wildcard")
    return _swap(topic)


def word_of(client_id: str) -> str:
    """Return the word of a routing key that stands for the topic level `client_id`.

    An id with a separator or a wildcard would reach other clients' topics, so it gets a word that
    no topic or filter can hold.
    """
    level = client_id.encode()
    return "\0" if b"/" in level or _has_wildcard(level) else _swap(level).decode()


def address_of(key: bytes) -> bytes:
    """Return the address of a routing key on `EXCHANGE`, or nothing if the key is too long."""
    if len(key) > TOPIC_BYTES_MAX:
        return b""
    out = BytesWriter()
    out.write(_ADDRESS_START)
    out.append(u8(len(key)))
    out.write(key)
    return out.getvalue()


def topic_too_long() -> MqttError:
    return MqttError(TOPIC_NAME_INVALID, f"a topic name may have {TOPIC_BYTES_MAX} bytes")


def topic_of(key: bytes) -> bytes:
    """Return the topic name for any routing key.

    What a topic name cannot hold is percent-encoded, and an empty key becomes `%`.
    """
    topic = _swap_if_plain(key)
    if len(topic):
        return topic
    words = [b"*" if word == b"+" else word for word in key.split(b".")]
    text = to_text(b".".join(words).translate(_SEPARATORS_SWAPPED))
    return _NOT_FOR_TOPICS.sub(_percent_encode, text).encode() or b"%"


@final
class TopicFilter:
    """A topic filter as a binding key, with its share name if it has one."""

    def __init__(self, text: bytes) -> None:
        """Parse a valid MQTT string, or refuse it if it is not a topic filter."""
        self.share_name = ""  # The share name, or empty.
        if text.startswith(_SHARE):
            share_name, _, text = text[len(_SHARE) :].partition(b"/")
            if not len(share_name) or b"+" in share_name or b"#" in share_name:
                raise _invalid_filter("a shared subscription needs a name without wildcards")
            self.share_name = share_name.decode()
        if not len(text):
            raise _invalid_filter("a topic filter is empty")
        levels = text.split(b"/")
        if b"#" in text[:-1] or any([len(level) > 1 and _has_wildcard(level) for level in levels]):
            raise _invalid_filter("a wildcard must be a whole level, and '#' the last")
        self.is_too_long = len(text) > TOPIC_BYTES_MAX
        self.key = _swap(text).decode()


def queue_name(client_id: str, qos: int) -> str:
    """Return the name of a session's queue. QoS 2 uses the queue of QoS 1."""
    return _shorten(f"{SESSION_QUEUE_PREFIX}{client_id}qos{min(qos, 1)}")


def shared_queue_name(shared: TopicFilter) -> str:
    return _shorten(f"mqtt-shared-{shared.share_name}/{shared.key}")


def starts_with_wildcard(binding_key: str) -> bool:
    return binding_key.partition(".")[0] in ("*", "#")


def _shorten(name: str) -> str:
    """Shorten a long name with a hash. Only such names have the maximum length, so none collide."""
    encoded = name.encode()
    if len(encoded) < _NAME_BYTES_MAX:
        return name
    start = encoded[:190].decode(errors="ignore")
    return start + sha256(encoded).hexdigest().rjust(_NAME_BYTES_MAX - len(start.encode()), "~")


def _swap_if_plain(text: bytes) -> bytes:
    """Swap the separators in printable ASCII without wildcards. Return nothing for other text."""
    for index in range(i64(len(text))):
        if not _PLAIN[text[index]]:
            return b""
    return text.translate(_SEPARATORS_SWAPPED)


def _swap(text: bytes) -> bytes:
    words = text.translate(_SEPARATORS_SWAPPED).split(b".")
    return b".".join([b"+" if word == b"*" else b"*" if word == b"+" else word for word in words])


def _has_wildcard(level: bytes) -> bool:
    return b"+" in level or b"#" in level


def _percent_encode(found: re.Match[str]) -> str:
    return "".join([f"%{byte:02X}" for byte in to_bytes(found[0])])


def _invalid_filter(detail: str) -> MqttError:
    return MqttError(TOPIC_FILTER_INVALID, detail)
