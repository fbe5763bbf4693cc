"""Finds how far this node's readers of a stream have come, whichever protocol they use."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

from leveret.broker.errors import RefusalError
from leveret.broker.queue.queue import Queue
from leveret.broker.session.session import Session
from leveret.broker.session.stream_operations import require_stream
from leveret.broker.session.subscription import Subscription
from leveret.management.handling.call import Call

if TYPE_CHECKING:  # These are imported only once they are used.
    from leveret.broker.stream.stream import Stream
    from leveret.protocols.stream.session import StreamSession

_LEADER_SECONDS = 2  # A scrape must not wait for a stream that has lost its leader.


@dataclass(slots=True)
class ReaderPosition:
    """Where a consumer is in its stream. What is not known is None.

    One on standby is where it would take over: after the stored offset of its group.
    """

    consumer: Subscription
    name: str
    is_in_group: bool
    next_offset: int | None
    lag: int | None
    is_full: bool  # It has no credit, or its connection takes no more.
    partition: int = -1

    def is_active(self) -> bool:
        return self.consumer.active_ring is not None


def position_of(stream: Stream, consumer: Subscription) -> ReaderPosition | None:
    """Return a reader's position by what this node knows, or None if it has ended."""
    session, reader = cast("Session", consumer.session), stream.message_readers.get(consumer)
    if reader is not None:
        is_full = 0 < consumer.prefetch <= consumer.unacked
        is_full |= consumer.has_link_credit and consumer.link_credit <= 0 < consumer.unacked
        offset, lag = reader.next_offset(), reader.lag()
        position = ReaderPosition(
            consumer, reader.name, stream.is_in_group(consumer), offset, lag, is_full
        )
    elif consumer.queue_consumers is None or stream.queue.deleted:
        return None
    else:
        subscriptions = cast("StreamSession", session.sink).subscriptions.values()
        own = next(each for each in subscriptions if each.listed is consumer)
        position = ReaderPosition(
            consumer, own.group, own.is_single_active, None, None, own.credit <= 0, own.partition
        )
        if own.is_reading():
            position.next_offset, position.lag = own.offset() + 1, own.lag()
    position.is_full |= not session.client.writable
    if stream.log is not None:
        if position.is_in_group and not (position.is_active() and position.lag is not None):
            _follow_group(position, stream.log.tracking.offsets)
        if position.next_offset is not None:
            position.lag = stream.log.count_from(position.next_offset)
    return position


async def positions_in(call: Call, queues: Iterable[Queue]) -> list[ReaderPosition]:
    """Return this node's readers of these queues, with their exact lag.

    Where the node has no copy it asks the leader. If that does not answer, the lag is None.
    """
    positions: list[ReaderPosition] = []
    remote: list[tuple[Stream, list[ReaderPosition]]] = []
    async for batch in call.slicer.batches(queues):
        for stream in [require_stream(queue) for queue in batch if queue.stream is not None]:
            own = [
                position
                async for consumer in call.slicer.iterate(list(stream.queue.consumers.all))
                if isinstance(consumer, Subscription)
                and (position := position_of(stream, consumer))
            ]
            positions += own
            if own and stream.log is None:
                remote.append((stream, own))
    await asyncio.gather(*[_ask_leader(call, *pair) for pair in remote])
    return positions


async def _ask_leader(call: Call, stream: Stream, positions: list[ReaderPosition]) -> None:
    waiting = [each for each in positions if not each.is_active()]

    async def ask() -> None:
        offsets = (await stream.leader.tracking()).offsets if waiting else {}
        for position in waiting:
            _follow_group(position, offsets)
        status = await stream.leader.status()
        for position in positions:
            if position.next_offset is not None:
                position.lag = status.lag_after(position.next_offset - 1)

    try:
        async with asyncio.timeout(_LEADER_SECONDS):
            await call.run(ask())
    except (RefusalError, TimeoutError):
        for position in positions:
            position.lag = None


def _follow_group(position: ReaderPosition, offsets: dict[str, int]) -> None:
    if position.name in offsets:
        position.next_offset = offsets[position.name] + 1
