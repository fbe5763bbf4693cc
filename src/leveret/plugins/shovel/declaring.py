"""Declares and inspects a shovel's queues. An existing queue is used whatever its arguments."""

from hashlib import sha256
from secrets import token_hex

from leveret.broker.broker import Broker
from leveret.broker.errors import ReplyCode
from leveret.broker.records import ParameterRecord
from leveret.client.async_connection import AsyncConnection
from leveret.client.errors import ClientError
from leveret.message.table import encode_table, join_table, split_table
from leveret.plugins.shovel.definition import Definition, ShovelEnd
from leveret.protocols.amqp091 import methods

BUFFER_QUEUE_RIGHTS = (
    "an exchange's messages wait for the shovel in that queue, so its user needs configure, write"
    " and read on '^shovel-'"
)

# A Leveret cluster replicates the queue with this argument, and other brokers ignore it.
_BUFFER_QUEUE_ARGUMENTS = split_table(encode_table({"x-ha-policy": "all"}))


def buffer_queue_of(definition: Definition, record: ParameterRecord, broker: Broker) -> str | None:
    """Name the durable queue that buffers a source exchange's messages, if the shovel has one.

    Separate brokers with equal shovels get different names, and the nodes of a cluster the same.
    """
    return buffer_queue_for(broker.node_record.cluster or broker.id, definition, record)


def buffer_queue_for(
    owner: str | int, definition: Definition, record: ParameterRecord
) -> str | None:
    """Name a shovel's buffer queue as the cluster or the single broker with that id does."""
    source = definition.source
    if source.exchange is None or source.address is not None or not definition.awaits_confirms:
        return None
    identity = ascii((owner, record.vhost, record.name, source.exchange, source.key or ""))
    return f"shovel-{record.name[:40]}-{sha256(identity.encode()).hexdigest()[:24]}"


async def ensure_queue(
    connection: AsyncConnection, queue: str, arguments: bytes, *, is_predeclared: bool
) -> bool:
    """Declare a durable queue unless it exists, and return whether it was declared.

    A missing queue is an error if it `is_predeclared`.
    """
    try:
        await _declare_passive(connection, queue)
        return False
    except ClientError as error:
        if error.code != ReplyCode.NOT_FOUND or is_predeclared:
            raise
    await connection.reopen_channel()
    await _declare(connection, queue, arguments, is_exclusive=False)
    return True


async def bind_source_exchange(
    source: AsyncConnection, end: ShovelEnd, buffer_queue: str | None
) -> str:
    """Bind `buffer_queue`, or else a temporary queue, to the exchange, and return its name."""
    if buffer_queue is None:
        reply = await _declare(source, "", end.queue_arguments, is_exclusive=True)
        queue: str = methods.QUEUE_DECLARE_OK.decode(reply)[0]
    else:
        await _ensure_buffer_queue(source, queue := buffer_queue, end)
    await source.call(methods.QUEUE_BIND, queue, end.exchange, end.key or "", False, b"")
    return queue


async def require_exchange(connection: AsyncConnection, exchange: str) -> None:
    await connection.call(methods.EXCHANGE_DECLARE, exchange, "", True, *[False] * 4, b"")


async def queue_length(source: AsyncConnection, queue: str) -> int:
    return (await _declare_passive(source, queue))[0]


async def queue_counts(source: AsyncConnection, queue: str) -> tuple[int, int] | None:
    """Count a queue's ready messages and its consumers. Return None if it does not exist."""
    try:
        return await _declare_passive(source, queue)
    except ClientError as error:
        # A queue whose node is down gets the same code, with another text.
        if error.code != ReplyCode.NOT_FOUND or f"no queue '{queue}'" not in str(error):
            raise
        await source.reopen_channel()
        return None


async def is_same_vhost(first: AsyncConnection, second: AsyncConnection, buffer_queue: str) -> bool:
    """Find out whether two connections lead to the same vhost of the same broker or cluster."""
    probe = f"{buffer_queue}-{token_hex(4)}"
    await _declare(first, probe, b"", is_exclusive=True)
    try:
        return await queue_counts(second, probe) is not None
    except ClientError as error:
        if error.code != ReplyCode.RESOURCE_LOCKED:
            raise
        return True


async def _ensure_buffer_queue(source: AsyncConnection, queue: str, end: ShovelEnd) -> None:
    arguments = join_table(_BUFFER_QUEUE_ARGUMENTS | split_table(end.queue_arguments))
    try:
        await ensure_queue(source, queue, arguments, is_predeclared=False)
    except ClientError as error:
        if error.code != ReplyCode.ACCESS_REFUSED:
            raise
        raise ClientError(f"{error}; {BUFFER_QUEUE_RIGHTS}", error.code) from None


async def _declare_passive(connection: AsyncConnection, queue: str) -> tuple[int, int]:
    """Return the numbers of a queue's ready messages and consumers."""
    reply = await connection.call(methods.QUEUE_DECLARE, queue, True, *[False] * 4, b"")
    _, messages, consumers = methods.QUEUE_DECLARE_OK.decode(reply)
    return messages, consumers


async def _declare(
    connection: AsyncConnection, queue: str, arguments: bytes, *, is_exclusive: bool
) -> bytes:
    passive, durable, auto_delete, no_wait = False, not is_exclusive, False, False
    flags = passive, durable, is_exclusive, auto_delete, no_wait
    return await connection.call(methods.QUEUE_DECLARE, queue, *flags, arguments)
