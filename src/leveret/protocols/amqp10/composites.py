"""Encodes and decodes AMQP 1.0's composite types, each of which is declared as a dataclass."""

from dataclasses import MISSING, Field, dataclass, fields
from typing import Annotated, Any, TypeVar, dataclass_transform, get_args, get_origin

from leveret.message.amqp10 import types, values
from leveret.message.amqp10.reading import DecodeError
from leveret.message.amqp10.types import Array, Described, Symbol

_T = TypeVar("_T")

# The types of fields, each with the type that it is encoded as.
UByte = Annotated[int, types.UByte]
UShort = Annotated[int, types.UShort]
UInt = Annotated[int, types.UInt]
ULong = Annotated[int, types.ULong]
Name = Annotated[str, Symbol]
Names = Annotated[tuple[str, ...], Array]  # Symbols. A peer may send a lone one for an array.
Fields = Annotated[dict[str, object], dict]  # A map whose keys are symbols.

_BITS: dict[object, int] = {types.UByte: 8, types.UShort: 16, types.UInt: 32, types.ULong: 64}


@dataclass(frozen=True)
class _Field:
    name: str
    kinds: tuple[Any, ...]  # The types that it may be encoded as.
    default: object


_CLASSES: dict[int, Any] = {}
_LAYOUTS: dict[type, tuple[int, list[_Field]]] = {}


@dataclass_transform()
def composite(descriptor: int) -> Any:
    """Return a decorator that makes a class the composite type with that descriptor."""

    def register(cls: type[_T]) -> type[_T]:
        made: Any = dataclass(cls)
        layout = [_Field(each.name, _kinds(each.type), _default(each)) for each in fields(made)]
        _CLASSES[descriptor], _LAYOUTS[cls] = cls, (descriptor, layout)
        return cls

    return register


def _default(field: Field[object]) -> object:
    is_nullable = type(None) in get_args(field.type)
    return None if field.default is MISSING and is_nullable else field.default


def _kinds(annotation: Any) -> tuple[Any, ...]:
    if get_origin(annotation) is Annotated:
        return (get_args(annotation)[1],)
    members = [member for member in get_args(annotation) if member is not type(None)]
    return tuple(kind for member in members for kind in _kinds(member)) or (annotation,)


def encode(value: object) -> bytes:
    """Encode an instance of a composite type."""
    return values.encode(_describe(value))


def decode(data: bytes, at: int = 0, end: int | None = None) -> tuple[Any, int]:
    """Decode the composite value at `at`, and return it with the offset after it."""
    value, stop = values.decode_at(data, at, len(data) if end is None else end)
    return from_described(value), stop


def from_described(value: object) -> Any:
    """Return the composite that a decoded value stands for, or raise `DecodeError`."""
    cls = _CLASSES.get(value.code) if isinstance(value, Described) else None
    if cls is None or not isinstance(value, Described) or not isinstance(value.value, list):
        raise DecodeError("expected a described list of a type that the specification defines")
    layout, items = _LAYOUTS[cls][1], value.value
    items = items + [None] * (len(layout) - len(items))
    return cls(*[_read(cls, field, item) for field, item in zip(layout, items, strict=False)])


def _describe(value: object) -> Described:
    descriptor, layout = _LAYOUTS[type(value)]
    items = [_write(field.kinds[0], getattr(value, field.name)) for field in layout]
    return values.composite(descriptor, *items)


def _write(kind: Any, value: Any) -> object:
    if value is None or kind is object:
        return _describe(value) if type(value) in _LAYOUTS else value
    if kind is Array:
        return values.symbols(*value) if value else None
    if kind is dict:
        return {Symbol(key): item for key, item in value.items()}
    return _describe(value) if kind in _LAYOUTS else kind(value)


def _read(cls: type, field: _Field, item: Any) -> object:
    kind = field.kinds[0]
    if item is None:
        if field.default is not MISSING:
            return field.default
    elif kind is object:
        return item
    elif kind in _BITS:
        if isinstance(item, int) and not isinstance(item, bool) and 0 <= item < 1 << _BITS[kind]:
            return int(item)
    elif kind in _LAYOUTS:
        nested = from_described(item)
        if isinstance(nested, field.kinds):
            return nested
    elif kind is Array:
        names = item.items if isinstance(item, Array) else item
        names = names if isinstance(names, list) else [names]
        if all(isinstance(name, str) for name in names):
            return tuple(str(name) for name in names)
    elif kind is dict:
        if isinstance(item, dict) and all(isinstance(key, str) for key in item):
            return {str(key): value for key, value in item.items()}
    elif isinstance(item, str if kind is Symbol else kind):
        return str(item) if isinstance(item, str) else item
    problem = "is missing" if item is None else "has the wrong type or range"
    name = field.name.replace("_", "-")
    raise DecodeError(f"the field '{name}' of {cls.__name__.lower()} {problem}")
