"""The gateway's JSON. It leaves out whatever is false or zero, and gives 64-bit numbers as text."""

from typing import Any

import msgspec
from msgspec import Struct, field


class Header(Struct):
    cluster_id: str = ""
    revision: int = 0


class KeyValue(Struct):
    key: bytes
    value: bytes = b""
    create_revision: int = 0
    mod_revision: int = 0
    lease: int = 0


class Range(Struct):
    kvs: list[KeyValue] = []
    more: bool = False
    count: int = 0


class Response(Struct):
    response_range: Range | None = None


class Event(Struct):
    kv: KeyValue
    type: str = "PUT"


class Reply(Range):
    """The fields of every answer that is asked for."""

    header: Header = field(default_factory=Header)
    succeeded: bool = False
    responses: list[Response] = []
    token: str = ""
    lease_id: int = field(default=0, name="ID")
    ttl: int = field(default=0, name="TTL")
    events: list[Event] = []
    canceled: bool = False
    cancel_reason: str = ""
    compact_revision: int = 0

    result: "Reply | None" = None  # A stream wraps each answer, or an error, in one of these.
    error: str | dict[str, Any] = ""
    code: int = 0
    message: str = ""


_decoder = msgspec.json.Decoder(Reply, strict=False)


def parse(text: bytes | bytearray) -> Reply:
    """An error has its gRPC `code` and its `message`, in whichever shape it came."""
    reply = _decoder.decode(text)
    if isinstance(error := reply.error, dict):
        code = error.get("grpc_code") or error.get("code")
        return Reply(code=code if isinstance(code, int) else 2, message=str(error.get("message")))
    reply.message = reply.message or error
    return reply.result or reply
