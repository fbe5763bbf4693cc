"""Parses a shovel's parameter, which has RabbitMQ's keys."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from hashlib import sha256
from typing import Annotated, Any, Literal
from urllib.parse import unquote

import msgspec
from msgspec import Meta, Struct

from leveret.broker.errors import precondition_failed
from leveret.broker.named_properties import encode_properties
from leveret.broker.records import ParameterRecord
from leveret.broker.stream.arguments import (
    CONSUMER_NAME,
    FORMER_NAME,
    OFFSET_TRACKING,
    STREAM_OFFSET,
)
from leveret.client.uri import MalformedUriError, Uri, UriError, for_amqp10, parse_uri
from leveret.management.errors import in_field
from leveret.management.json_codec import from_json, require_short, to_table
from leveret.management.json_errors import invalid_value
from leveret.message.amqp10.types import Symbol, Timestamp, UInt
from leveret.message.message import TTL_MS_MAX
from leveret.message.properties import PropertyValues, split_properties
from leveret.message.table import encode_table, join_table, split_table

PREFETCH_MAX = 65535

_LEGACY_KEYS = {
    "prefetch-count": "src-prefetch-count",
    "delete-after": "src-delete-after",
    "add-forward-headers": "dest-add-forward-headers",
    "add-timestamp-header": "dest-add-timestamp-header",
    "publish-properties": "dest-publish-properties",
}
_AMQP091_KEYS = ("queue", "exchange", "exchange-key", "publish-properties")
_AMQP10_KEYS = ("address", "properties", "application-properties", "message-annotations")
_AMQP10_TYPES: dict[str, Callable[[Any], object]] = {
    "user_id": str.encode,
    "content_type": Symbol,
    "content_encoding": Symbol,
    "absolute_expiry_time": Timestamp,
    "creation_time": Timestamp,
    "group_sequence": UInt,
}

_Count = Annotated[int, Meta(ge=0)]
_Octet = Annotated[int, Meta(ge=0, le=255)]
_Name = Annotated[str, Meta(min_length=1)]
_Uris = str | Annotated[list[str], Meta(min_length=1)]
_Table = dict[str, Any] | tuple[()]  # Erlang exports an empty table as `[]`.
_Long = Annotated[int, Meta(ge=-(1 << 63), le=(1 << 63) - 1)]
_Scalars = dict[str, str | bool | _Long | float] | tuple[()]
_Address = Annotated[str, Meta(min_length=1, max_length=2048)]
_DeleteAfter = Literal["never", "queue-length"] | _Count


class _Properties(Struct, forbid_unknown_fields=True):
    """The value of `dest-publish-properties`."""

    content_type: str | None = None
    content_encoding: str | None = None
    delivery_mode: _Octet | None = None
    priority: _Octet | None = None
    correlation_id: str | None = None
    reply_to: str | None = None
    expiration: Annotated[str, Meta(pattern=r"\A[0-9]{1,11}\Z")] | None = None
    message_id: str | None = None
    timestamp: Annotated[int, Meta(ge=0, le=(1 << 63) - 1)] | None = None
    type: str | None = None
    user_id: str | None = None
    app_id: str | None = None
    cluster_id: str | None = None


class _Amqp10Properties(Struct, forbid_unknown_fields=True):
    """The value of `dest-properties`, in the order of the properties section."""

    message_id: str | None = None
    user_id: str | None = None
    to: str | None = None
    subject: str | None = None
    reply_to: str | None = None
    correlation_id: str | None = None
    content_type: str | None = None
    content_encoding: str | None = None
    absolute_expiry_time: _Long | None = None
    creation_time: _Long | None = None
    group_id: str | None = None
    group_sequence: Annotated[int, Meta(ge=0, le=(1 << 32) - 1)] | None = None
    reply_to_group_id: str | None = None


class _Value(Struct, rename="kebab", forbid_unknown_fields=True):
    """The JSON value of the parameter."""

    src_uri: _Uris
    dest_uri: _Uris
    src_protocol: str = "amqp091"
    src_address: _Address | None = None
    src_queue: _Name | None = None
    src_queue_args: _Table = ()
    src_exchange: _Name | None = None
    src_exchange_key: str | None = None
    src_predeclared: bool = False
    src_consumer_args: _Table = ()
    src_consumer_name: str = ""
    src_prefetch_count: _Count = 1000
    src_delete_after: _DeleteAfter = "never"
    src_delete_after_duration: Annotated[int, Meta(ge=1, le=TTL_MS_MAX // 1000)] | None = None
    dest_protocol: str = "amqp091"
    dest_address: _Address | None = None
    dest_queue: _Name | None = None
    dest_queue_args: _Table = ()
    dest_exchange: str | None = None
    dest_exchange_key: str | None = None
    dest_predeclared: bool = False
    dest_add_forward_headers: bool = False
    dest_add_timestamp_header: bool = False
    dest_publish_properties: _Properties | tuple[()] = ()
    dest_properties: _Amqp10Properties | tuple[()] = ()
    dest_application_properties: _Scalars = ()
    dest_message_annotations: _Scalars = ()
    ack_mode: str = "on-confirm"
    reconnect_delay: Annotated[float, Meta(ge=0, le=10**9)] = 1
    internal: bool = False
    internal_owner: _Table = ()  # RabbitMQ only names this in messages.


@dataclass(frozen=True)
class ShovelEnd:
    """The source or the destination of a shovel."""

    side: str  # "src" or "dest".
    uris: list[Uri]
    queue: str | None
    queue_arguments: bytes
    is_predeclared: bool
    exchange: str | None
    key: str | None
    # Only for AMQP 1.0. The queue, or the exchange and the key, are then what it names, if known.
    address: str | None = None

    def addresses(self) -> list[tuple[str, int, str]]:
        """Return the host, port and virtual host of each URI."""
        return [(uri.host, uri.port if uri.host else 0, uri.vhost) for uri in self.uris]

    def has_same_target(self, other: "ShovelEnd") -> bool:
        """Return whether both name the same queue, or exchange and key, at the same addresses."""
        return self.addresses() == other.addresses() and self.names() == other.names()

    def names(self) -> dict[str, str]:
        """Return the queue, exchange and key, or the address, keyed as in the parameter."""
        if self.address is not None:
            return {f"{self.side}-protocol": "amqp10", f"{self.side}-address": self.address}
        names = {"queue": self.queue, "exchange": self.exchange, "exchange-key": self.key}
        return {f"{self.side}-{key}": name for key, name in names.items() if name is not None}


@dataclass(frozen=True)
class Definition:
    """A shovel's settings, checked and encoded."""

    source: ShovelEnd
    destination: ShovelEnd
    consumer_arguments: bytes
    consumer_tag: str
    prefetch: int
    delete_after: _DeleteAfter
    delete_after_seconds: int | None
    adds_forward_header: bool
    adds_timestamp_header: bool
    properties: PropertyValues
    amqp10_properties: dict[int, object]  # By their index in the properties section.
    application_properties: dict[str, object]
    message_annotations: dict[str, object]
    awaits_confirms: bool
    reconnect_seconds: float  # With 0, the shovel never reconnects.


def parse_definition(text: bytes) -> Definition:
    """Parse a parameter's JSON value, or raise a `RefusalError` that names the invalid key."""
    value = _decode(text)
    source, destination = _parse_end(value, "src"), _parse_end(value, "dest")
    if source.queue is None and source.exchange is None and source.address is None:
        refusal = precondition_failed("Must specify 'src-exchange' or 'src-queue'")
        raise refusal.because("required").at("src-queue")
    if value.src_delete_after == "queue-length" and source.address and source.queue is None:
        refusal = precondition_failed(
            "'queue-length' needs a src-address that begins with /queues/"
        )
        raise refusal.at("src-delete-after")
    if value.ack_mode not in ("on-confirm", "on-publish", "no-ack"):
        raise precondition_failed("ack-mode must be on-confirm, on-publish or no-ack")
    properties = msgspec.structs.asdict(value.dest_publish_properties or _Properties())
    for name, given in properties.items():
        if isinstance(given, str):
            require_short(f"{name} in dest-publish-properties", given)
    return Definition(
        source=source,
        destination=destination,
        consumer_arguments=to_table(value.src_consumer_args, "src-consumer-args"),
        consumer_tag=require_short("src-consumer-name", value.src_consumer_name),
        prefetch=min(value.src_prefetch_count or PREFETCH_MAX, PREFETCH_MAX),
        delete_after=value.src_delete_after,
        delete_after_seconds=value.src_delete_after_duration,
        adds_forward_header=value.dest_add_forward_headers,
        adds_timestamp_header=value.dest_add_timestamp_header,
        properties=split_properties(encode_properties(properties)),
        amqp10_properties=_amqp10_fields(value.dest_properties or _Amqp10Properties()),
        application_properties=dict(value.dest_application_properties),
        message_annotations=dict(value.dest_message_annotations),
        awaits_confirms=value.ack_mode == "on-confirm",
        reconnect_seconds=value.reconnect_delay,
    )


def with_offset_tracking(
    definition: Definition, record: ParameterRecord, broker_id: str | int
) -> Definition:
    """Make a shovel that reads a stream resume where it has stopped, unless it says otherwise.

    Any source may be a stream, and other queues ignore the added arguments. So does RabbitMQ.
    Another `x-stream-offset` gives another name, and so a new start. Equal shovels that read one
    stream from separate brokers get different names. So a broker that has founded or left a cluster
    has a new one, which begins at the offset of the former.
    """
    fields = split_table(definition.consumer_arguments)
    is_remote = any(uri.host for uri in definition.source.uris)

    def name_for(owner: str | int) -> str:
        identity = owner, record.vhost, record.name, fields.get(STREAM_OFFSET)
        return f"shovel-{record.name[:40]}-{sha256(ascii(identity).encode()).hexdigest()[:16]}"

    added = {OFFSET_TRACKING: True, CONSUMER_NAME: name_for(broker_id if is_remote else "")}
    if is_remote and record.former_owner is not msgspec.UNSET and CONSUMER_NAME not in fields:
        added[FORMER_NAME] = name_for(record.former_owner)
    defaults = split_table(encode_table(added))
    return replace(definition, consumer_arguments=join_table(defaults | fields))


def _amqp10_fields(properties: _Amqp10Properties) -> dict[int, object]:
    named = enumerate(msgspec.structs.asdict(properties).items())
    return {
        index: _AMQP10_TYPES[name](given) if name in _AMQP10_TYPES else given
        for index, (name, given) in named
        if given is not None
    }


def _decode(text: bytes) -> _Value:
    given = from_json(text, dict[str, Any])
    legacy = {new: given.pop(old) for old, new in _LEGACY_KEYS.items() if old in given}
    for side in ("src", "dest"):  # First, as other protocols have other keys.
        protocol = given.get(f"{side}-protocol", "amqp091")
        if protocol not in ("amqp091", "amqp10", "local"):
            refusal = precondition_failed(f"{side}-protocol must be amqp091, amqp10 or local")
            raise refusal.at(f"{side}-protocol")
        for name in _AMQP091_KEYS if protocol == "amqp10" else _AMQP10_KEYS:
            if (legacy | given).get(key := f"{side}-{name}") not in (None, [], {}):
                raise precondition_failed(f"{key} does not go with the protocol {protocol}").at(key)
    try:
        return msgspec.convert(legacy | given, _Value)
    except msgspec.ValidationError as error:
        raise invalid_value(error, _Value) from None


def _parse_uri(text: str, key: str, is_amqp10: bool) -> Uri:
    try:
        return for_amqp10(parse_uri(text, key), key) if is_amqp10 else parse_uri(text, key)
    except MalformedUriError as error:
        raise precondition_failed(str(error)).because("invalid_uri") from None
    except UriError as error:
        raise precondition_failed(str(error)) from None


def _parse_end(value: _Value, side: str) -> ShovelEnd:
    def given(key: str) -> Any:
        return getattr(value, f"{side}_{key}")

    texts = [given("uri")] if isinstance(given("uri"), str) else given("uri")
    with in_field(f"{side}-uri"):
        uris = [_parse_uri(text, f"{side}-uri", given("protocol") == "amqp10") for text in texts]
    end = ShovelEnd(
        side,
        uris,
        given("queue"),
        to_table(given("queue_args"), f"{side}-queue-args"),
        given("predeclared"),
        given("exchange"),
        given("exchange_key"),
    )
    if end.queue is not None and end.exchange is not None:
        raise precondition_failed(f"Cannot specify '{side}-exchange' and '{side}-queue'")
    for key, name in end.names().items():
        require_short(key, name, key)
    return _with_address(end, given("address")) if given("protocol") == "amqp10" else end


def _with_address(end: ShovelEnd, address: str | None) -> ShovelEnd:
    """Set an AMQP 1.0 address, and what it names at RabbitMQ or Leveret."""
    key = f"{end.side}-address"
    if address is None:
        raise precondition_failed(f"Must specify '{key}'").because("required").at(key)
    match [unquote(segment) for segment in address.split("/")]:
        case ["", "queues", queue] if queue:
            end = replace(end, queue=require_short(key, queue, key))
        case ["", "exchanges", exchange, *routing_key] if exchange and len(routing_key) <= 1:
            end = replace(end, exchange=exchange, key="".join(routing_key))
    return replace(end, address=address)
