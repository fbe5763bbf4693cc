"""Topics as routing keys, and filters as binding keys.

The two separators trade places, and so do the two wildcards for one level. A `.` inside a level
thus becomes a `/` inside a word, and no character is needed for escaping.
"""

import re
from typing import Final, final

from librt.strings import BytesWriter
from mypy_extensions import i64, u8

from leveret.message.message import make_address
from leveret.message.table import to_bytes, to_text
from leveret.protocols.mqtt.codes import (
    TOPIC_FILTER_INVALID,
    TOPIC_NAME_INVALID,
    MqttError,
    malformed,
    protocol_error,
)
from leveret.protocols.mqtt.fields import is_text

EXCHANGE: Final = "amq.topic"
TOPIC_BYTES_MAX: Final = 255  # That of a routing key.
KEY_AT: Final = 11  # In an address on `EXCHANGE`.
DOLLAR: Final = 0x24

_ADDRESS_START: Final = make_address(EXCHANGE, "")[:-1]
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
    """Refuses what is no topic name."""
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
    """The word of a routing key that stands for the level `client_id`.

    An id with a separator or a wildcard would reach other clients' topics, so it gets a word that
    no topic or filter can hold.
    """
    level = client_id.encode()
    return "\0" if b"/" in level or _is_wild(level) else _swap(level).decode()


def address_of(key: bytes) -> bytes:
    """Nothing if the key is too long."""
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
    """For any key. What a topic cannot hold is percent-encoded, and an empty key is `%`."""
    topic = _swap_if_plain(key)
    if len(topic):
        return topic
    words = [b"*" if word == b"+" else word for word in key.split(b".")]
    text = to_text(b".".join(words).translate(_SEPARATORS_SWAPPED))
    return _NOT_FOR_TOPICS.sub(_percent_encode, text).encode() or b"%"


@final
class Filter:
    def __init__(self, text: bytes) -> None:
        """Takes a valid string, and refuses what is no topic filter."""
        self.group = ""  # Of a shared subscription.
        if text.startswith(_SHARE):
            group, _, text = text[len(_SHARE) :].partition(b"/")
            if not len(group) or b"+" in group or b"#" in group:
                raise _invalid_filter("a shared subscription needs a name without wildcards")
            self.group = group.decode()
        if not len(text):
            raise _invalid_filter("a topic filter is empty")
        levels = text.split(b"/")
        if b"#" in text[:-1] or any([len(level) > 1 and _is_wild(level) for level in levels]):
            raise _invalid_filter("a wildcard must be a whole level, and '#' the last")
        self.is_too_long = len(text) > TOPIC_BYTES_MAX
        self.key = _swap(text).decode()


def starts_with_wildcard(binding_key: str) -> bool:
    return binding_key.partition(".")[0] in ("*", "#")


def _swap_if_plain(text: bytes) -> bytes:
    for index in range(i64(len(text))):
        if not _PLAIN[text[index]]:
            return b""
    return text.translate(_SEPARATORS_SWAPPED)


def _swap(text: bytes) -> bytes:
    words = text.translate(_SEPARATORS_SWAPPED).split(b".")
    return b".".join([b"+" if word == b"*" else b"*" if word == b"+" else word for word in words])


def _is_wild(level: bytes) -> bool:
    return b"+" in level or b"#" in level


def _percent_encode(found: re.Match[str]) -> str:
    return "".join([f"%{byte:02X}" for byte in to_bytes(found[0])])


def _invalid_filter(detail: str) -> MqttError:
    return MqttError(TOPIC_FILTER_INVALID, detail)
