"""Headers and properties with their AMQP types, which plain JSON loses."""

from base64 import b64encode
from decimal import Decimal
from typing import Any, Literal

from msgspec import Struct

from leveret.broker.named_properties import decode_properties
from leveret.message.table import Timestamp, to_bytes

Kind = Literal[
    "string", "binary", "integer", "float", "decimal", "boolean", "timestamp", "void", "array",
    "table",
]  # fmt: skip


class TypedValue(Struct):
    """A value with its AMQP type. `binary` is in base 64, and also holds text that is not UTF-8."""

    type: Kind
    value: Any


Typed = dict[str, TypedValue]


def typed_fields(encoded_properties: bytes) -> tuple[Typed, Typed]:
    """Return a message's headers, and its other properties."""
    properties = decode_properties(encoded_properties)
    headers = properties.pop("headers", {})
    if "timestamp" in properties:
        properties["timestamp"] = Timestamp(properties["timestamp"])
    return _typed_table(headers), _typed_table(properties)


def _typed_table(fields: dict[str, object]) -> Typed:
    return {name: _typed(value) for name, value in fields.items()}


def _typed(value: object) -> TypedValue:
    match value:
        case dict():
            return TypedValue("table", _typed_table(value))
        case list():
            return TypedValue("array", [_typed(item) for item in value])
        case str():
            is_utf8 = to_bytes(value).decode(errors="replace") == value
            return TypedValue("string", value) if is_utf8 else _typed(to_bytes(value))
        case bytes():
            return TypedValue("binary", b64encode(value).decode())
        case Timestamp():
            return TypedValue("timestamp", value.seconds)
        case Decimal():
            return TypedValue("decimal", f"{value:f}")
        case bool():
            return TypedValue("boolean", value)
        case int():
            return TypedValue("integer", value)
    return TypedValue("void" if value is None else "float", value)
