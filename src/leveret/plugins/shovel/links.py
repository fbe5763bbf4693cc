"""Attaches the link of a shovel's AMQP 1.0 end."""

from secrets import token_hex

from leveret.broker.stream.arguments import (
    CONSUMER_NAME,
    FORMER_NAME,
    OFFSET_TRACKING,
    STREAM_OFFSET,
)
from leveret.client.amqp10.protocol import Amqp10Protocol
from leveret.client.amqp10.receiving import MESSAGE_BYTES_MAX
from leveret.client.amqp10.session import ATTACH_REPLY_ID
from leveret.client.async_connection import AsyncConnection
from leveret.message.amqp10.types import Described, Int, Symbol, Timestamp
from leveret.message.table import Timestamp as Seconds
from leveret.message.table import decode_table
from leveret.plugins.shovel.definition import Definition
from leveret.protocols.amqp10 import performatives as amqp

_DURABLE = 2  # A queue that the address declares then outlasts its broker.
_PROPERTIES: list[str] = [CONSUMER_NAME, FORMER_NAME, OFFSET_TRACKING]  # Of the link.
_PRIORITY = "x-priority"
# Other consumer arguments are filters, under these descriptors or else under their own names.
_DESCRIPTORS = {
    STREAM_OFFSET: "rabbitmq:stream-offset-spec",
    "x-stream-filter": "rabbitmq:stream-filter",
    "x-stream-match-unfiltered": "rabbitmq:stream-match-unfiltered",
    "x-sql-filter": "amqp:sql-filter",
    "x-jms-selector": "apache.org:selector-filter:string",
}


async def attach_source(
    connection: AsyncConnection[Amqp10Protocol], definition: Definition
) -> None:
    """Attach a receiver, without credit. Fail if the broker would ignore one of its filters."""
    arguments = decode_table(definition.consumer_arguments)
    properties = {name: arguments.pop(name) for name in _PROPERTIES if name in arguments}
    if isinstance(priority := arguments.pop(_PRIORITY, None), int):
        properties["rabbitmq:priority"] = Int(max(min(priority, (1 << 31) - 1), -(1 << 31)))
    filters = dict(_filter(name, value) for name, value in arguments.items())
    source = amqp.Source(definition.source.address, _DURABLE, filter=filters or None)
    attach = amqp.Attach(
        definition.consumer_tag or f"shovel-{token_hex(8)}",
        0,
        amqp.RECEIVER,
        amqp.UNSETTLED,
        source=source,
        target=amqp.Target(),
        max_message_size=MESSAGE_BYTES_MAX,
        properties=properties or None,
    )
    theirs = (await _attach(connection, attach)).source
    if ignored := filters.keys() - ((theirs and theirs.filter) or {}).keys():
        raise connection.error(f"it does not apply the filter {', '.join(sorted(ignored))}")


async def attach_target(
    connection: AsyncConnection[Amqp10Protocol], definition: Definition
) -> None:
    attach = amqp.Attach(
        f"shovel-{token_hex(8)}",
        0,
        amqp.SENDER,
        amqp.UNSETTLED if definition.awaits_confirms else amqp.SETTLED,
        source=amqp.Source(),
        target=amqp.Target(definition.destination.address, _DURABLE),
        initial_delivery_count=0,
    )
    await _attach(connection, attach)


async def _attach(connection: AsyncConnection[Amqp10Protocol], attach: amqp.Attach) -> amqp.Attach:
    connection.protocol.attach(attach)
    await connection.wait_for(ATTACH_REPLY_ID)
    connection.raise_failure()
    if attach.name not in connection.protocol.attaches:
        raise connection.error("it has attached another link")
    return connection.protocol.attaches[attach.name]


def _filter(argument: str, value: object) -> tuple[str, object]:
    descriptor = _DESCRIPTORS.get(argument, argument)
    if isinstance(value, Seconds):
        value = Timestamp(1000 * value.seconds)
    key = "sql-filter" if descriptor == "amqp:sql-filter" else descriptor  # As RabbitMQ needs it.
    return key, Described(Symbol(descriptor), value)
