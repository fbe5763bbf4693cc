"""Parses the addresses of termini, and of a message's `to` field."""

import re
from dataclasses import dataclass
from enum import Enum, auto
from urllib.parse import quote, unquote_to_bytes

from leveret.message.properties import SHORT_BYTES_MAX
from leveret.message.table import short_string, to_bytes
from leveret.protocols.amqp10.errors import INVALID_FIELD, AmqpError

MANAGEMENT = "/management"
# Qpid JMS learns this from `open`, and puts it before the name of every topic.
TOPIC_PREFIX = "/topics/"

_TOPIC_EXCHANGE = "amq.topic"
_LENGTH_MAX = 2048
_SHOWN_MAX = 300
_BAD_ESCAPE = re.compile(r"%(?![0-9A-Fa-f]{2})")


class Kind(Enum):
    QUEUE = auto()  # It must exist.
    DECLARED_QUEUE = auto()  # Attaching to it creates it.
    EXCHANGE = auto()
    TOPIC = auto()  # An exchange, but it is no failure if a message has no subscriber.


@dataclass(frozen=True, slots=True)
class Address:
    """An exchange and a routing key. A queue is the default exchange, with its name as the key."""

    kind: Kind
    exchange: str
    key: str | None  # None stands for the `subject` of each message.

    def is_queue(self) -> bool:
        return self.kind in (Kind.QUEUE, Kind.DECLARED_QUEUE)

    def encode(self, subject: str | None = None) -> bytes:
        """Return the value for `Message.address`."""
        key = require_short("subject", subject or "") if self.key is None else self.key
        return short_string(self.exchange) + short_string(key)


def parse_address(text: str, *, is_topic: bool = False) -> Address:
    """Parse an address of version 2 or 1. A bare name is a queue, or with `is_topic` a topic."""
    if not text or len(text) > _LENGTH_MAX:
        raise _invalid(text)
    if not text.startswith("/"):
        return _topic(text) if is_topic else _queue(Kind.DECLARED_QUEUE, _unescape(text), text)
    if text.startswith(TOPIC_PREFIX):
        return _topic(text.removeprefix(TOPIC_PREFIX))
    match text.split("/")[1:]:
        case ["queues", *parts] if parts:
            return _queue(Kind.QUEUE, percent_decode("/".join(parts)), text)
        case ["exchanges", name]:
            address = _exchange(percent_decode(name), "", text)
        case ["exchanges", name, key]:
            address = _exchange(percent_decode(name), percent_decode(key), text)
        case ["queue"]:
            return Address(Kind.EXCHANGE, "", None)
        case ["queue", name]:
            return _queue(Kind.DECLARED_QUEUE, _unescape(name), text)
        case ["amq", "queue", name]:
            return _queue(Kind.QUEUE, _unescape(name), text)
        case ["exchange", name]:
            address = _exchange(_unescape(name), None, text)
        case ["exchange", name, key]:
            address = _exchange(_unescape(name), _unescape(key) or None, text)
        case ["topic", key]:
            address = _exchange(_TOPIC_EXCHANGE, _unescape(key) or None, text)
        case _:
            raise _invalid(text)
    return Address(Kind.TOPIC, address.exchange, address.key) if is_topic else address


def queue_address(name: str) -> str:
    return "/queues/" + percent_encode(name)


def exchange_address(name: str, key: str) -> str:
    return f"/exchanges/{percent_encode(name)}/{percent_encode(key)}"


def percent_encode(text: str) -> str:
    return quote(to_bytes(text), safe="")


def percent_decode(text: str) -> str:
    if _BAD_ESCAPE.search(text):
        raise invalid_field(f"'{text[:_SHOWN_MAX]}' is not percent-encoded")
    try:
        return unquote_to_bytes(to_bytes(text)).decode()
    except UnicodeDecodeError:
        raise invalid_field(f"'{text[:_SHOWN_MAX]}' does not encode UTF-8") from None


def require_short(what: str, text: str) -> str:
    """Return a name or a routing key, unless it is too long to be one."""
    if len(to_bytes(text)) > SHORT_BYTES_MAX:
        raise invalid_field(f"a {what} may have {SHORT_BYTES_MAX} bytes")
    return text


def require_valid_name(kind: str, name: str) -> str:
    if "\n" in name or "\r" in name:
        raise invalid_field(f"a {kind} name may not contain a line feed or a carriage return")
    return require_short(f"{kind} name", name)


def invalid_field(detail: str) -> AmqpError:
    return AmqpError(INVALID_FIELD, detail)


def _queue(kind: Kind, name: str, text: str) -> Address:
    if not name:
        raise _invalid(text)
    return Address(kind, "", require_valid_name("queue", name))


def _exchange(name: str, key: str | None, text: str) -> Address:
    if name in ("", "amq.default"):
        raise invalid_field(f"'{text[:_SHOWN_MAX]}' names the default exchange; use /queues/NAME")
    require_short("routing key", key or "")
    return Address(Kind.EXCHANGE, require_valid_name("exchange", name), key)


def _topic(name: str) -> Address:
    """Return a topic, whose name is a key of `amq.topic` or else the address of an exchange."""
    if name.startswith(("/exchanges/", "/exchange/", "/topic/")):
        return parse_address(name, is_topic=True)
    return Address(Kind.TOPIC, _TOPIC_EXCHANGE, require_short("topic name", name))


def _unescape(text: str) -> str:
    """Decode a part of an address of version 1, in which only a slash is escaped."""
    return text.replace("%2F", "/")


def _invalid(text: str) -> AmqpError:
    return invalid_field(
        f"invalid address '{text[:_SHOWN_MAX]}'; use /queues/NAME or /exchanges/NAME/KEY"
    )
