"""RabbitMQ's destinations, and the exchanges and routing keys that they stand for."""

import re
from typing import Final, final

from leveret.message.message import make_address
from leveret.message.properties import SHORT_BYTES_MAX
from leveret.protocols.stomp.codec.client_frame import text_of
from leveret.protocols.stomp.codec.errors import StompError, quoted

QUEUE: Final = b"/queue/"
TOPIC: Final = b"/topic/"
EXCHANGE: Final = b"/exchange/"
EXISTING_QUEUE: Final = b"/amq/queue/"
TEMP_QUEUE: Final = b"/temp-queue/"
REPLY_QUEUE: Final = b"/reply-queue/"

_KINDS: Final = (QUEUE, TOPIC, EXCHANGE, EXISTING_QUEUE, TEMP_QUEUE, REPLY_QUEUE)
_TOPIC_EXCHANGE: Final = b"amq.topic"
_NEEDS_ENCODING: Final = re.compile(rb"[/%\0-\x1f\x80-\xff]")


@final
class Destination:
    """A parsed `destination` header. For a queue, `exchange` is empty and `key` is its name."""

    def __init__(self, text: bytes) -> None:
        self.kind = _kind_of(text)
        exchange, key = _split(text, self.kind)
        if max(len(exchange), len(key)) > SHORT_BYTES_MAX:
            raise _invalid(text, f"a name or a key may have {SHORT_BYTES_MAX} bytes")
        self.exchange = text_of(b"destination", exchange)
        self.key = text_of(b"destination", key)
        self.address = make_address(self.exchange, self.key)


def destination_of(address: bytes) -> bytes:
    """Return the `destination` header for a MESSAGE with this exchange and routing key."""
    exchange, key = address[1 : 1 + address[0]], _percent_encode(address[2 + address[0] :])
    if not exchange:
        return QUEUE + key
    if exchange == _TOPIC_EXCHANGE:
        return TOPIC + key
    return EXCHANGE + _percent_encode(exchange) + (b"/" + key if key else b"")


def _kind_of(text: bytes) -> bytes:
    if not text.startswith(b"/"):  # RabbitMQ takes a bare name for a queue.
        return QUEUE
    for kind in _KINDS:
        if text.startswith(kind) or text == kind[:-1]:
            return kind
    raise StompError(
        "Unknown destination",
        f"{quoted(text)} is not a valid destination.\nValid destination types are:"
        " /temp-queue, /exchange, /topic, /queue, /amq/queue, /reply-queue/.",
    )


def _split(text: bytes, kind: bytes) -> tuple[bytes, bytes]:
    """Return the exchange and the routing key of a destination."""
    if kind == TEMP_QUEUE:
        raise _invalid(text, "a temporary queue can be named only in reply-to")
    rest = text[len(kind) :] if text.startswith(b"/") else text
    is_literal = kind == REPLY_QUEUE or not text.startswith(b"/")
    # Like RabbitMQ, this decodes nothing else: "%20" is three characters of a name.
    parts = [rest] if is_literal else [part.replace(b"%2F", b"/") for part in rest.split(b"/", 2)]
    if not parts[0]:
        raise _invalid(text, "it has no name")
    if len(parts) > (2 if kind == EXCHANGE else 1):
        raise _invalid(text, "write a / in a name as %2F")
    if kind == EXCHANGE:
        return parts[0], parts[1] if len(parts) > 1 else b""
    return _TOPIC_EXCHANGE if kind == TOPIC else b"", parts[0]


def _invalid(text: bytes, problem: str) -> StompError:
    return StompError(
        "Invalid destination", f"{quoted(text)} is not a valid destination: {problem}"
    )


def _percent_encode(name: bytes) -> bytes:
    return (
        name if _NEEDS_ENCODING.search(name) is None else _NEEDS_ENCODING.sub(_encode_match, name)
    )


def _encode_match(match: re.Match[bytes]) -> bytes:
    return b"%%%02X" % match[0][0]
