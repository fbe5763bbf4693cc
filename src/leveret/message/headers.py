"""The headers that the broker reads or writes: CC, BCC and the history of a dead letter."""

from typing import Final

from librt.strings import read_u32_be

from leveret.message.message import Message, make_address
from leveret.message.properties import EXPIRATION, Properties
from leveret.message.table import (
    Fields,
    Timestamp,
    decode_value,
    encode_table,
    encode_value,
    is_integer,
    join_array,
    join_table,
    long_string,
    split_array,
    split_table,
    to_bytes,
    to_text,
)

REJECTED: Final = "rejected"
EXPIRED: Final = "expired"
MAXLEN: Final = "maxlen"
DELIVERY_LIMIT: Final = "delivery_limit"

_COUNT_MAX: Final = 1 << 62
_ALL_DEATHS: Final = (1 << 31) - 1
_KEY_HISTORY_BYTES_MAX: Final = 16 << 10


def with_headers(message: Message, added: Fields) -> Message:
    properties = Properties(message.properties)
    properties.set_headers(properties.headers() | added)
    return message.copy_with(message.address, properties.encode())


def without_headers(message: Message, names: list[str]) -> Message:
    """Return a scanned copy without those headers. It counts as republished."""
    properties = Properties(message.properties)
    headers = properties.headers()
    if any(name in headers for name in names):
        properties.set_headers({name: headers[name] for name in headers if name not in names})
    copy = message.copy_with(message.address, properties.encode())
    copy.scan()
    if "x-death" in headers:
        mark_as_republished(copy)
    return copy


def mark_as_republished(message: Message) -> None:
    """Leave its present `x-death` entries out of cycle detection. The header does not change.

    How many of the oldest entries to leave out is kept as an integer after the BCC array, which is
    stored and sent to other nodes with the message. Readers of that array pass over an integer.
    """
    message.bcc = _with_earlier_deaths(_bcc_array(message), _ALL_DEATHS)


def last_death(message: Message) -> tuple[str | None, bytes]:
    """The queue that it last died in, if any, and the address that it had there."""
    for death in _deaths(Properties(message.properties).headers())[:1]:
        queue, exchange = death.get("queue", b""), death.get("exchange", b"")
        keys = _strings_in(death.get("routing-keys", b""))
        if queue.startswith(b"S"):
            fits = (
                exchange.startswith(b"S")
                and keys
                and max(len(exchange) - 5, len(to_bytes(keys[0]))) < 256
            )
            address = make_address(to_text(exchange[5:]), keys[0]) if fits else message.address
            return to_text(queue[5:]), address
    return None, message.address


def cc_routing_keys(message: Message) -> list[str]:
    """The routing keys in CC and BCC."""
    visible = Properties(message.properties).headers().get("CC", b"")
    return list(dict.fromkeys(_strings_in(visible) + _strings_in(message.bcc)))


def make_dead_letter(
    message: Message, queue: str, reason: str, exchange: str, key: str | None, now_ms: int
) -> Message:
    """The message as it leaves `queue` for `exchange`: `x-death` added, `expiration` removed."""
    properties = Properties(message.properties)
    headers = properties.headers()
    death: dict[str, object] = {
        "count": 1,
        "reason": reason,
        "queue": queue,
        "time": Timestamp(now_ms // 1000),
        "exchange": message.exchange(),
        "routing-keys": [message.routing_key(), *_strings_in(headers.get("CC", b""))],
    }
    expiration = properties.text(EXPIRATION)
    if expiration is not None:
        death["original-expiration"] = expiration
        properties.set_text(EXPIRATION, None)
    newest = split_table(encode_table(death))
    is_first = "x-death" not in headers
    deaths = _deaths(headers)
    earlier = min(_earlier_deaths(message), len(deaths))
    if _index_of_repeat(deaths, newest) >= len(deaths) - earlier:
        earlier -= 1  # That entry moves to the front.
    headers["x-death"] = _record_death(deaths, newest)
    for field in ("reason", "queue", "exchange"):
        if is_first:
            headers[f"x-first-death-{field}"] = newest[field]
        headers[f"x-last-death-{field}"] = newest[field]
    if key is not None:
        headers.pop("CC", None)
    properties.set_headers(headers)
    address = make_address(exchange, message.routing_key() if key is None else key)
    letter = message.copy_with(address, properties.encode())
    letter.bcc = _with_earlier_deaths(_bcc_array(message) if key is None else b"", earlier)
    letter.scan()
    return letter


def queues_in_cycle(letter: Message) -> list[str]:
    """The queues that it died in since it was last published or rejected.

    To re-enter one would be a loop that no client takes part in.
    """
    queues: list[str] = []
    deaths = _deaths(Properties(letter.properties).headers())
    for death in deaths[: max(len(deaths) - _earlier_deaths(letter), 0)]:
        if death.get("reason") == encode_value(REJECTED):
            break
        queues.append(to_text(death.get("queue", b"")[5:]))
    return queues


def _deaths(headers: Fields) -> list[Fields]:
    """A client may have written this header, so anything else than tables is passed over."""
    value = headers.get("x-death", b"")
    items = split_array(value) if value.startswith(b"A") else []
    return [split_table(item[5:]) for item in items if item.startswith(b"F")]


def _bcc_array(message: Message) -> bytes:
    hidden = message.bcc
    return hidden[: 5 + int(read_u32_be(hidden, 1))] if hidden.startswith(b"A") else b""


def _earlier_deaths(message: Message) -> int:
    """How many of the oldest `x-death` entries it had already when it was last published."""
    value = message.bcc[len(_bcc_array(message)) :]
    count = decode_value(value) if len(value) else None
    return count if isinstance(count, int) else 0


def _with_earlier_deaths(bcc_array: bytes, count: int) -> bytes:
    return bcc_array + encode_value(count) if count else bcc_array


def _index_of_repeat(deaths: list[Fields], newest: Fields) -> int:
    """The index of the entry with the same queue and reason, or -1."""
    for index, death in enumerate(deaths):
        if death.get("queue") == newest["queue"] and death.get("reason") == newest["reason"]:
            return index
    return -1


def _record_death(deaths: list[Fields], newest: Fields) -> bytes:
    index = _index_of_repeat(deaths, newest)
    if index >= 0:
        newest = deaths.pop(index)
        value = newest.get("count", b"V")
        count = decode_value(value) if is_integer(value) else None
        newest["count"] = encode_value(min(count, _COUNT_MAX) + 1 if isinstance(count, int) else 2)
    # Each entry repeats CC, and all properties must fit in one frame.
    key_bytes = 0
    for death in [newest, *deaths]:
        keys = death.get("routing-keys", b"")
        key_bytes += len(keys)
        if key_bytes > _KEY_HISTORY_BYTES_MAX and keys.startswith(b"A"):
            death["routing-keys"] = join_array(split_array(keys)[:1])
    return join_array([b"F" + long_string(join_table(death)) for death in [newest, *deaths]])


def _strings_in(value: bytes) -> list[str]:
    items = split_array(value) if value.startswith(b"A") else []
    return [to_text(item[5:]) for item in items if item.startswith(b"S")]
