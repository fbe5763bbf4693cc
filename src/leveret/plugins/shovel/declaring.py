"""What a shovel declares. A queue that exists is used as it is, whatever its arguments."""

from hashlib import sha256
from secrets import token_hex

from leveret.broker.broker import Broker
from leveret.broker.errors import ReplyCode
from leveret.broker.records import ParameterRecord
from leveret.client.async_connection import Connection
from leveret.client.protocol import ClientError
from leveret.message.table import encode_table, join_table, split_table
from leveret.plugins.shovel.definition import Definition, ShovelEnd
from leveret.protocols.amqp091 import methods

BUFFER_QUEUE_RIGHTS = (
    "an exchange's messages wait for the shovel in that queue, so its user needs configure, write"
    " and read on '^shovel-'"
)

_BUFFER_QUEUE_ARGUMENTS = split_table(
    encode_table({"x-ha-policy": "all"})
)  # For a Leveret cluster.


def buffer_queue_of(definition: Definition, record: ParameterRecord, broker: Broker) -> str | None:
    """The durable queue in which an exchange's messages wait for the shovel, if it has one.

    Brokers with like shovels must not share it, while the nodes of one cluster must.
    """
    return buffer_queue_name(broker.node_record.cluster or broker.id, definition, record)


def buffer_queue_name(
    owner: str | int, definition: Definition, record: ParameterRecord
) -> str | None:
    """Name the queue that a shovel of that cluster or single broker keeps at its source."""
    source = definition.source
    if source.queue is not None or not definition.awaits_confirms:
        return None
    identity = ascii((owner, record.vhost, record.name, source.exchange, source.key or ""))
    return f"shovel-{record.name[:40]}-{sha256(identity.encode()).hexdigest()[:24]}"


async def declare_source(source: Connection, end: ShovelEnd, own_queue: str | None) -> str:
    """The queue to consume. For an exchange that is `own_queue`, or without one a temporary one."""
    if end.queue is not None:
        await _ensure_queue(source, end.queue, end.queue_arguments, end.is_predeclared)
        return end.queue
    if own_queue is None:
        answer = await _declare(source, "", end.queue_arguments, is_exclusive=True)
        queue: str = methods.QUEUE_DECLARE_OK.decode(answer)[0]
    else:
        await _ensure_buffer_queue(source, queue := own_queue, end)
    await source.call(methods.QUEUE_BIND, queue, end.exchange, end.key or "", False, b"")
    return queue


async def declare_destination(destination: Connection, end: ShovelEnd) -> None:
    if end.queue is not None:
        await _ensure_queue(destination, end.queue, end.queue_arguments, end.is_predeclared)
    elif end.exchange:  # So that no message is taken while it has nowhere to go.
        flags = [False] * 4
        await destination.call(methods.EXCHANGE_DECLARE, end.exchange, "", True, *flags, b"")


async def queue_length(source: Connection, queue: str) -> int:
    length: int = methods.QUEUE_DECLARE_OK.decode(await _declare_passive(source, queue))[1]
    return length


async def queue_counts(source: Connection, queue: str) -> tuple[int, int] | None:
    """Count a queue's ready messages and its consumers. None if it does not exist."""
    try:
        _, messages, consumers = methods.QUEUE_DECLARE_OK.decode(
            await _declare_passive(source, queue)
        )
    except ClientError as error:
        # A queue whose node is down gets the same code, with another text.
        if error.code != ReplyCode.NOT_FOUND or f"no queue '{queue}'" not in str(error):
            raise
        await source.reopen_channel()
        return None
    return messages, consumers


async def is_same_vhost(one: Connection, other: Connection, own_queue: str) -> bool:
    """Whether two URIs lead to the same virtual host of the same broker or cluster."""
    probe = f"{own_queue}-{token_hex(4)}"
    await _declare(one, probe, b"", is_exclusive=True)
    try:
        return await queue_counts(other, probe) is not None
    except ClientError as error:
        if error.code != ReplyCode.RESOURCE_LOCKED:
            raise
        return True


async def _ensure_buffer_queue(source: Connection, queue: str, end: ShovelEnd) -> None:
    table = join_table(_BUFFER_QUEUE_ARGUMENTS | split_table(end.queue_arguments))
    try:
        await _ensure_queue(source, queue, table, is_predeclared=False)
    except ClientError as error:
        if error.code != ReplyCode.ACCESS_REFUSED:
            raise
        raise ClientError(f"{error}; {BUFFER_QUEUE_RIGHTS}", error.code) from None


async def _ensure_queue(
    connection: Connection, queue: str, table: bytes, is_predeclared: bool
) -> None:
    try:
        await _declare_passive(connection, queue)
    except ClientError as error:
        if error.code != ReplyCode.NOT_FOUND or is_predeclared:
            raise
        await connection.reopen_channel()
        await _declare(connection, queue, table, is_exclusive=False)
        connection.declared.append(queue)


async def _declare_passive(connection: Connection, queue: str) -> bytes:
    return await connection.call(methods.QUEUE_DECLARE, queue, True, *[False] * 4, b"")


async def _declare(connection: Connection, queue: str, table: bytes, is_exclusive: bool) -> bytes:
    flags = False, not is_exclusive, is_exclusive, False, False
    return await connection.call(methods.QUEUE_DECLARE, queue, *flags, table)
