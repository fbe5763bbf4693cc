"""An operator's requests to a stream, on any node, with the client's permissions checked."""

from msgspec import Struct

from leveret.broker.access.permissions import READ, WRITE
from leveret.broker.errors import precondition_failed
from leveret.broker.session.client import Client
from leveret.broker.stream.start import Start
from leveret.broker.stream.stream import Stream, stream_of


class StoredOffset(Struct, frozen=True):
    """The last offset that a consumer has processed, and how many messages follow it."""

    name: str
    offset: int
    lag: int
    group_members: int  # Of the single-active-consumer group with this name.


def find_stream(client: Client, name: str, right: str = READ) -> Stream:
    """Return the stream of that name, if the client has a right to it."""
    client.require_permission(right, "queue", name)
    queue = client.queue(name)
    stream = stream_of(queue)
    if stream is None:
        raise precondition_failed(f"{queue.description()} is not a stream")
    return stream


async def stored_offsets(stream: Stream) -> list[StoredOffset]:
    tracking = await stream.leader.tracking()
    status = await stream.leader.status()
    return [
        StoredOffset(name, offset, status.lag_after(offset), tracking.groups.get(name, 0))
        for name, offset in sorted(tracking.offsets.items())
    ]


async def count_before(client: Client, name: str, start: Start) -> tuple[int, int]:
    """Return the offset that `truncate` would keep from, and how many messages it would discard."""
    stream = find_stream(client, name)
    before = await stream.seek(start)
    status = await stream.leader.status()
    return before, status.messages() - status.lag_after(before - 1)


async def truncate(client: Client, name: str, start: Start) -> int:
    """Discard the messages before a point, and return their number. It needs a purge's rights."""
    stream = find_stream(client, name)
    before = await stream.seek(start)
    client.require_permission(READ, "queue", name)
    return await stream.leader.truncate(before, client.actor)


async def set_offset(client: Client, name: str, consumer: str, start: Start) -> int:
    """Make a consumer begin at a point the next time, and return the offset that is stored.

    A consumer of that name which is running will overwrite it.
    """
    stream = find_stream(client, name)
    offset = await stream.seek(start) - 1
    client.require_permission(READ, "queue", name)
    await stream.leader.store_offset(consumer, offset)
    return offset


async def delete_offset(client: Client, name: str, consumer: str) -> bool:
    return await find_stream(client, name).leader.delete_offset(consumer, client.actor)


async def delete_publisher(client: Client, name: str, publisher: str) -> bool:
    return await find_stream(client, name, WRITE).leader.delete_publisher(publisher, client.actor)
