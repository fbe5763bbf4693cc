"""Decodes the replies of etcd's JSON gateway.

The gateway leaves out every field that is false or zero, and sends 64-bit numbers as text.
"""

from typing import Any

import msgspec
from msgspec import Struct, field

_GRPC_UNKNOWN = 2


class Header(Struct):
    """Says which member of which etcd cluster answered, and at which revision."""

    cluster_id: str = ""
    member_id: int = 0
    revision: int = 0
    raft_term: int = 0


class KeyValue(Struct):
    """One entry, with its key in full."""

    key: bytes
    value: bytes = b""
    create_revision: int = 0
    mod_revision: int = 0
    lease: int = 0


class Range(Struct):
    """The result of reading a range of keys."""

    kvs: list[KeyValue] = []
    more: bool = False
    count: int = 0


class Response(Struct):
    """The result of one operation of a transaction. Only reads are decoded."""

    response_range: Range | None = None


class Event(Struct):
    """One write that a watch reports."""

    kv: KeyValue
    type: str = "PUT"


class EtcdMember(Struct):
    """One server of etcd. It has no name and no client URLs until it has started."""

    id: int = field(name="ID")
    name: str = ""
    peer_urls: list[str] = field(default_factory=list, name="peerURLs")
    client_urls: list[str] = field(default_factory=list, name="clientURLs")
    is_learner: bool = field(default=False, name="isLearner")


class Alarm(Struct):
    """An alarm that a member has raised."""

    member_id: str = field(default="0", name="memberID")
    alarm: str = ""


class Reply(Range):
    """Any reply. It has the fields of every kind of request that Leveret makes."""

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
    members: list[EtcdMember] = []
    alarms: list[Alarm] = []
    leader: int = 0
    version: str = ""
    size_bytes: int = field(default=0, name="dbSize")
    used_bytes: int = field(default=0, name="dbSizeInUse")
    errors: list[str] = []  # Of a status. They include the alarms.

    result: "Reply | None" = None  # A stream wraps each reply in `result` or `error`.
    error: str | dict[str, Any] = ""
    code: int = 0
    message: str = ""


_decoder = msgspec.json.Decoder(Reply, strict=False)


def parse(text: bytes | bytearray) -> Reply:
    """Decode a reply. An error of any shape is returned as a gRPC `code` and a `message`."""
    reply = _decoder.decode(text)
    if isinstance(error := reply.error, dict):
        code = error.get("grpc_code") or error.get("code")
        message = str(error.get("message"))
        return Reply(code=code if isinstance(code, int) else _GRPC_UNKNOWN, message=message)
    reply.message = reply.message or error
    return reply.result or reply
