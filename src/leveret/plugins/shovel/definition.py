"""Parses a shovel's parameter, which has RabbitMQ's keys."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal
from zlib import crc32

import msgspec
from msgspec import Meta, Struct

from leveret.broker.errors import precondition_failed
from leveret.broker.named_properties import encode_properties
from leveret.broker.stream.arguments import CONSUMER_NAME, OFFSET_TRACKING, STREAM_OFFSET
from leveret.client.uri import MalformedUriError, Uri, UriError, parse_uri
from leveret.management.errors import in_field
from leveret.management.json_codec import from_json, require_short, to_table
from leveret.management.json_errors import invalid_value
from leveret.message.message import TTL_MS_MAX
from leveret.message.properties import PropertyValues, split_properties
from leveret.message.table import encode_table, join_table, split_table, to_bytes

PREFETCH_MAX = 65535

_LEGACY_KEYS = {
    "prefetch-count": "src-prefetch-count",
    "delete-after": "src-delete-after",
    "add-forward-headers": "dest-add-forward-headers",
    "add-timestamp-header": "dest-add-timestamp-header",
    "publish-properties": "dest-publish-properties",
}

_Count = Annotated[int, Meta(ge=0)]
_Octet = Annotated[int, Meta(ge=0, le=255)]
_Name = Annotated[str, Meta(min_length=1)]
_Uris = str | Annotated[list[str], Meta(min_length=1)]
_Table = dict[str, Any] | tuple[()]  # Erlang exports an empty table as `[]`.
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


class _Value(Struct, rename="kebab", forbid_unknown_fields=True):
    """The JSON value of the parameter."""

    src_uri: _Uris
    dest_uri: _Uris
    src_protocol: str = "amqp091"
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
    dest_queue: _Name | None = None
    dest_queue_args: _Table = ()
    dest_exchange: str | None = None
    dest_exchange_key: str | None = None
    dest_predeclared: bool = False
    dest_add_forward_headers: bool = False
    dest_add_timestamp_header: bool = False
    dest_publish_properties: _Properties | tuple[()] = ()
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

    def addresses(self) -> list[tuple[str, int, str]]:
        """Return the host, port and virtual host of each URI."""
        return [(uri.host, uri.port if uri.host else 0, uri.vhost) for uri in self.uris]

    def has_same_target(self, other: "ShovelEnd") -> bool:
        """Return whether both name the same queue, or exchange and key, at the same addresses."""
        return self.addresses() == other.addresses() and self.names() == other.names()

    def names(self) -> dict[str, str]:
        """Return the queue, exchange and key that are set, keyed as in the parameter."""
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
    awaits_confirms: bool
    reconnect_seconds: float  # With 0, the shovel never reconnects.


def parse_definition(text: bytes) -> Definition:
    """Parse a parameter's JSON value, or raise a `RefusalError` that names the invalid key."""
    value = _decode(text)
    source, destination = _parse_end(value, "src"), _parse_end(value, "dest")
    if source.queue is None and source.exchange is None:
        refusal = precondition_failed("Must specify 'src-exchange' or 'src-queue'")
        raise refusal.because("required").at("src-queue")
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
        awaits_confirms=value.ack_mode == "on-confirm",
        reconnect_seconds=value.reconnect_delay,
    )


def with_offset_tracking(definition: Definition, shovel: str) -> Definition:
    """Make a shovel that reads a stream resume where it has stopped, unless it says otherwise.

    Without that, each new connection would repeat or skip messages. Another `x-stream-offset`
    gives another name, and so a new start. RabbitMQ ignores the added arguments.
    """
    fields = split_table(definition.consumer_arguments)
    if STREAM_OFFSET not in fields:
        return definition
    name = f"shovel-{shovel[:40]}-{crc32(to_bytes(shovel) + fields[STREAM_OFFSET]):08x}"
    defaults = split_table(encode_table({OFFSET_TRACKING: True, CONSUMER_NAME: name}))
    return replace(definition, consumer_arguments=join_table(defaults | fields))


def _decode(text: bytes) -> _Value:
    given = from_json(text, dict[str, Any])
    for key in ("src-protocol", "dest-protocol"):  # First, as other protocols have other keys.
        if given.get(key, "amqp091") not in ("amqp091", "local"):
            raise precondition_failed(f"{key} must be amqp091: Leveret's shovels speak no other")
    legacy = {new: given.pop(old) for old, new in _LEGACY_KEYS.items() if old in given}
    try:
        return msgspec.convert(legacy | given, _Value)
    except msgspec.ValidationError as error:
        raise invalid_value(error, _Value) from None


def _parse_uri(text: str, key: str) -> Uri:
    try:
        return parse_uri(text, key)
    except MalformedUriError as error:
        raise precondition_failed(str(error)).because("invalid_uri") from None
    except UriError as error:
        raise precondition_failed(str(error)) from None


def _parse_end(value: _Value, side: str) -> ShovelEnd:
    def given(key: str) -> Any:
        return getattr(value, f"{side}_{key}")

    texts = [given("uri")] if isinstance(given("uri"), str) else given("uri")
    with in_field(f"{side}-uri"):
        uris = [_parse_uri(text, f"{side}-uri") for text in texts]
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
    return end
