"""An operator's requests to a stream, on any node, with the client's permissions checked."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

from leveret.broker.access.permissions import READ, WRITE
from leveret.broker.errors import precondition_failed
from leveret.broker.queue.queue import Queue
from leveret.broker.queue.queue_events import emit_for_queue
from leveret.broker.session.client import Client
from leveret.broker.session.queue_operations import purgeable_queue
from leveret.broker.stream.start import NEXT, OFFSET, Start

if TYPE_CHECKING:  # Only a node that has a stream imports this.
    from leveret.broker.stream.stream import Stream


def require_stream(queue: Queue) -> Stream:
    if queue.stream is None:
        raise precondition_failed(f"{queue.description()} is not a stream")
    return cast("Stream", queue.stream)


def find_stream(client: Client, name: str, right: str = READ) -> Stream:
    """Return the stream of that name, if the client has a right to it."""
    client.require_permission(right, "queue", name)
    return require_stream(client.queue(name))


async def locate(stream: Stream, start: Start) -> int:
    """Return the offset of a point. One beyond the end is refused, since it is likely a slip."""
    if start.kind == OFFSET:
        end = await stream.leader.seek(Start(NEXT))
        if start.value > end:
            detail = f"that offset is beyond the end of {stream.queue.description()}"
            raise precondition_failed(f"{detail}, whose next offset is {end}")
    return await stream.leader.seek(start)


async def count_between(stream: Stream, first: int, end: int) -> int:
    """Count the messages that a stream still has from one offset up to another."""
    status = await stream.leader.status()
    return max(status.lag_after(first - 1) - status.lag_after(end - 1), 0)


async def truncate(client: Client, stream: Stream, before: int) -> int:
    """Discard the messages before an offset, and return their number. It needs a purge's rights."""
    purgeable_queue(client, stream.queue.name)
    return await stream.leader.truncate(before, client.actor)


async def set_offset(client: Client, stream: Stream, consumer: str, offset: int) -> bool:
    """Store the last offset that a consumer has processed. Return whether the name is new.

    A consumer of that name which is running will overwrite it.
    """
    previous = await stream.leader.stored_offset(consumer)
    client.require_permission(READ, "queue", stream.queue.name)
    await stream.leader.store_offset(consumer, offset)
    details: dict[str, object] = {"consumer": consumer, "offset": offset, "previous": previous}
    emit_for_queue("stream.offset_set", client.actor, stream.queue, 0, details)
    return previous is None


async def delete_offset(client: Client, stream: Stream, consumer: str) -> bool:
    client.require_permission(READ, "queue", stream.queue.name)
    return await stream.leader.delete_offset(consumer, client.actor)


async def delete_publisher(client: Client, stream: Stream, publisher: str) -> bool:
    client.require_permission(WRITE, "queue", stream.queue.name)
    return await stream.leader.delete_publisher(publisher, client.actor)
