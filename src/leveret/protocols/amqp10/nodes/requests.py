"""The requests and responses of the `/management` node, which are HTTP's in AMQP messages."""

from dataclasses import dataclass
from typing import TypeVar, cast

from librt.strings import BytesWriter

from leveret.broker.errors import RefusalError
from leveret.message.amqp10 import codes
from leveret.message.amqp10.field_values import write_field, write_value
from leveret.message.amqp10.reading import DecodeError
from leveret.message.amqp10.sections import MESSAGE_ID, REPLY_TO, SUBJECT, TO
from leveret.message.amqp10.types import Described
from leveret.message.amqp10.values import composite, decode, decode_at, encode
from leveret.message.table import split_table
from leveret.protocols.amqp10.errors import INVALID_FIELD, AmqpError
from leveret.protocols.amqp10.nodes.addresses import invalid_field, require_short

_T = TypeVar("_T")

_TYPE_NAMES: dict[type, str] = {bool: "a boolean", str: "a string", dict: "a map"}


@dataclass(frozen=True)
class Request:
    id: object
    method: str
    target: str  # A path, and maybe a query.
    body: object


@dataclass(frozen=True)
class Response:
    status: int
    body: object = None

    def encode(self, request: Request) -> bytes:
        properties = [None, None, None, str(self.status), None, request.id]
        return (
            encode(composite(codes.PROPERTIES, *properties))
            + encode(Described(codes.APPLICATION_PROPERTIES, {"http:response": "1.1"}))
            + encode(Described(codes.AMQP_VALUE, self.body))
        )


def decode_request(message: bytes) -> Request:
    # The sections may have any order, since RabbitMQ's Python client puts a null body first.
    found: dict[int, object] = {}
    at = 0
    while at < len(message):
        section, at = decode_at(message, at, len(message))
        if not isinstance(section, Described):
            raise DecodeError("a request holds a value that is not a message section")
        found[section.code] = section.value
    properties = found.get(codes.PROPERTIES)
    fields = dict(enumerate(properties)) if isinstance(properties, list) else {}
    request_id, target, method, reply_to = map(fields.get, (MESSAGE_ID, TO, SUBJECT, REPLY_TO))
    if not isinstance(method, str) or not isinstance(target, str) or reply_to != "$me":
        raise AmqpError(
            INVALID_FIELD, "a request needs a method in subject, a path in to, and reply-to '$me'"
        )
    return Request(request_id, method, target, found.get(codes.AMQP_VALUE, found.get(codes.DATA)))


class Body:
    """The map in the body of a request."""

    def __init__(self, body: object, *names: str) -> None:
        if not isinstance(body, dict):
            raise invalid_field("the body of this request must be a map")
        unknown = [key for key in body if key not in names]
        if unknown:
            raise invalid_field(f"unknown field {unknown[0]!r:.100}; use {', '.join(names)}")
        self._fields: dict[object, object] = body

    def get(self, name: str, kind: type[_T], default: _T | None = None) -> _T:
        """Return a field. It is required if it has no default."""
        value = self._fields.get(name)
        value = default if value is None else value
        if not isinstance(value, kind):
            raise invalid_field(f"the field '{name}' must be {_TYPE_NAMES[kind]}")
        return cast(_T, str(value)) if kind is str else value  # A symbol could not be stored.

    def arguments(self) -> bytes:
        """Return the field `arguments` as a field table."""
        arguments = self.get("arguments", dict, {})
        for name in arguments:
            if not isinstance(name, str):
                raise invalid_field("the name of an argument must be a string or a symbol")
            require_short("name of an argument", name)
        encoded, table = encode(arguments), BytesWriter()
        write_field(table, encoded, 0, len(encoded))
        return table.getvalue()[5:]  # Without its type and its length.

    def has(self, name: str) -> bool:
        return self._fields.get(name) is not None


def error_response(status: int, refusal: RefusalError) -> Response:
    return Response(status, text_value(refusal.detail))


def arguments_map(table: bytes) -> dict[str, object]:
    """Return a field table as a map whose values keep their types."""
    arguments: dict[str, object] = {}
    for name, value in split_table(table).items():
        encoded = BytesWriter()
        write_value(encoded, value, 0, len(value), 0)
        arguments[text_value(name)] = decode(encoded.getvalue())
    return arguments


def text_value(text: str) -> str:
    """Return text that is valid UTF-8, which a name from another protocol need not be."""
    return text.encode(errors="replace").decode()
