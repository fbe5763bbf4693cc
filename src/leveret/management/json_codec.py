"""Converts between JSON and the broker's data: field tables, and text that need not be UTF-8."""

import json
from collections.abc import Callable
from decimal import Decimal
from typing import Any, TypeVar

import msgspec

from leveret.broker.errors import precondition_failed
from leveret.management.json_errors import invalid_value, not_json, syntax_error
from leveret.message.table import Timestamp, decode_table, encode_table, to_bytes, to_text

DEPTH_MAX = 32
TABLE_BYTES_MAX = 127 << 10  # A table must fit in an AMQP frame.

Table = dict[str, Any]

_T = TypeVar("_T")


def schema_name(name: str) -> Callable[[type[_T]], type[_T]]:
    """Give a struct another name in the OpenAPI document, where generated clients rely on it."""

    def rename(struct: type[_T]) -> type[_T]:
        struct.__name__ = name  # msgspec names a schema after this, and has no option for it.
        return struct

    return rename


def to_json(value: object) -> bytes:
    """Encode a value. Bytes of a name or a header that are not UTF-8 become U+FFFD."""
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:
        text = json.dumps(msgspec.to_builtins(value), ensure_ascii=False)
        # Encode again, because `json` writes NaN, which is not valid JSON.
        return msgspec.json.encode(json.loads(to_bytes(text).decode(errors="replace")))


def from_json(text: bytes | bytearray | msgspec.Raw, shape: type[_T]) -> _T:
    """Decode JSON as `shape`, or raise a refusal that names the field or the position at fault."""
    encoding = json.detect_encoding(bytes(memoryview(text)[:4]))  # PowerShell saves UTF-16.
    try:
        text = text if encoding == "utf-8" else str(text, encoding).encode()
        return msgspec.json.decode(text, type=shape)
    except msgspec.ValidationError as error:
        raise invalid_value(error, shape) from None
    except msgspec.DecodeError as error:
        offset, problem = syntax_error(error, bytes(text))
        raise not_json(bytes(text)[:offset].decode(errors="ignore"), problem) from None
    except UnicodeDecodeError:
        before = str(text, encoding, "replace").partition("\ufffd")[0]
        raise not_json(before, "the text is not UTF-8") from None
    except RecursionError:
        raise precondition_failed(f"values may be nested {DEPTH_MAX} deep") from None


def require_shallow(value: object, depth: int = 0) -> None:
    if isinstance(value, dict | list):
        if depth >= DEPTH_MAX:
            raise precondition_failed(f"values may be nested {DEPTH_MAX} deep")
        for inner in value.values() if isinstance(value, dict) else value:
            require_shallow(inner, depth + 1)


def require_short(what: str, text: str, field: str = "") -> str:
    """Return the text, or refuse it if it does not fit in an AMQP short string."""
    if len(to_bytes(text)) > 255:
        refusal = precondition_failed(f"{what} may have 255 bytes")
        raise refusal.because("too_long", bytes_max=255).at(field)
    return text


def to_table(fields: Table | tuple[()] | None, field: str = "arguments") -> bytes:
    """Encode an AMQP field table. Erlang writes an empty one as `[]`, and some tools as `null`."""
    if not fields:
        return b""
    require_shallow(fields)
    try:
        table = encode_table(fields)
    except OverflowError:
        refusal = precondition_failed("an integer in a table must fit in 64 bits")
        raise refusal.because("too_large", max=(1 << 63) - 1).at(field) from None
    except ValueError:
        refusal = precondition_failed("a name in a table may have 255 bytes")
        raise refusal.because("too_long", bytes_max=255).at(field) from None
    if len(table) > TABLE_BYTES_MAX:
        refusal = precondition_failed(f"a table may have {TABLE_BYTES_MAX} bytes")
        raise refusal.because("too_long", bytes_max=TABLE_BYTES_MAX).at(field)
    return table


def from_table(table: bytes) -> Table:
    return as_json_values(decode_table(table)) if table else {}


def as_json_values(fields: Table) -> Table:
    return {name: _shown(value) for name, value in fields.items()}


def _shown(value: object) -> object:
    if isinstance(value, dict):
        return as_json_values(value)
    if isinstance(value, list):
        return [_shown(inner) for inner in value]
    if isinstance(value, Timestamp):
        return value.seconds
    if isinstance(value, Decimal):
        return float(value)
    return to_text(value) if isinstance(value, bytes) else value
