"""What a shovel declares. A queue that exists is used as it is, whatever its arguments."""

from leveret.amqp import methods
from leveret.amqp.client import ClientError
from leveret.broker.errors import Code
from leveret.shovel.connection import Connection
from leveret.shovel.definition import End


async def declare_source(source: Connection, end: End) -> str:
    """The queue to consume. For an exchange that is one of the connection's own."""
    if end.queue is not None:
        await _ensure_queue(source, end)
        return end.queue
    answer = await _declare(source, "", end.queue_arguments, is_exclusive=True)
    queue: str = methods.QUEUE_DECLARE_OK.decode(answer)[0]
    await source.call(methods.QUEUE_BIND, queue, end.exchange, end.key or "", False, b"")
    return queue


async def declare_destination(destination: Connection, end: End) -> None:
    if end.queue is not None:
        await _ensure_queue(destination, end)
    elif end.exchange:  # So that no message is taken while it has nowhere to go.
        flags = [False] * 4
        await destination.call(methods.EXCHANGE_DECLARE, end.exchange, "", True, *flags, b"")


async def queue_length(source: Connection, queue: str) -> int:
    length: int = methods.QUEUE_DECLARE_OK.decode(await _look_up(source, queue))[1]
    return length


async def _ensure_queue(connection: Connection, end: End) -> None:
    assert end.queue is not None
    try:
        await _look_up(connection, end.queue)
    except ClientError as error:
        if error.code != Code.NOT_FOUND or end.is_predeclared:
            raise
        await connection.reopen_channel()
        await _declare(connection, end.queue, end.queue_arguments, is_exclusive=False)


async def _look_up(connection: Connection, queue: str) -> bytes:
    return await connection.call(methods.QUEUE_DECLARE, queue, True, *[False] * 4, b"")


async def _declare(connection: Connection, queue: str, table: bytes, is_exclusive: bool) -> bytes:
    flags = False, not is_exclusive, is_exclusive, False, False
    return await connection.call(methods.QUEUE_DECLARE, queue, *flags, table)
