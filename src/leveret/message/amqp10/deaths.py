"""Converts a dead letter's history between the header `x-death` and `x-opt-deaths`."""

from leveret.message.amqp10 import codes
from leveret.message.amqp10.field_values import SECONDS_MAX, TTL_MS_MAX
from leveret.message.amqp10.types import Array, Symbol, Timestamp, UInt, ULong
from leveret.message.amqp10.values import encode
from leveret.message.table import Timestamp as Seconds
from leveret.message.table import (
    decode_value,
    encode_value,
    join_array,
    join_table,
    long_string,
    split_array,
    split_table,
    to_bytes,
)


def deaths_annotation(header: bytes) -> bytes:
    """Return the encoded annotation for an `x-death` array, which a client may have written."""
    entries = [decode_value(item) for item in split_array(header) if item.startswith(b"F")]
    return encode(Array(codes.MAP32, [_death(one) for one in entries if isinstance(one, dict)]))


def _death(entry: dict[str, object]) -> dict[object, object]:
    count, time, keys = entry.get("count"), entry.get("time"), entry.get("routing-keys")
    ms = 1000 * min(time.seconds, SECONDS_MAX) if isinstance(time, Seconds) else 0
    texts: list[object] = [_text(key) for key in keys] if isinstance(keys, list) else []
    death: dict[object, object] = {
        Symbol("queue"): _text(entry.get("queue")),
        Symbol("reason"): Symbol(_text(entry.get("reason"))),
        Symbol("count"): ULong(max(count, 0) if isinstance(count, int) else 1),
        Symbol("first-time"): Timestamp(ms),
        Symbol("last-time"): Timestamp(ms),
        Symbol("exchange"): _text(entry.get("exchange")),
        Symbol("routing-keys"): Array(codes.STRING32, texts),
    }
    expiration = _text(entry.get("original-expiration"))
    if expiration.isdecimal() and len(expiration) < 20:
        death[Symbol("ttl")] = UInt(min(int(expiration), TTL_MS_MAX))
    return death


def _text(value: object) -> str:
    return to_bytes(value).decode(errors="replace") if isinstance(value, str) else ""


def deaths_header(annotation: bytes) -> bytes:
    """Return the `x-death` value for an annotation that has been converted to a table's array."""
    deaths: list[bytes] = []
    for item in split_array(annotation):
        if item.startswith(b"F"):
            death = split_table(item[5:])
            death.pop("last-time", None)
            if "first-time" in death:
                death["time"] = death.pop("first-time")
            if "ttl" in death:
                death["original-expiration"] = encode_value(str(decode_value(death.pop("ttl"))))
            deaths.append(b"F" + long_string(join_table(death)))
    return join_array(deaths)
