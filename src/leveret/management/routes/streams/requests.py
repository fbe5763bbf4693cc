"""What the routes of one stream share: finding it, and asking its leader."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, TypeVar

from leveret.broker.access.permissions import READ
from leveret.broker.errors import RefusalError, ReplyCode
from leveret.broker.session import stream_operations
from leveret.broker.stream.start import Start
from leveret.broker.stream.start_text import parse_start
from leveret.management.errors import in_field, unavailable
from leveret.management.handling.call import Call
from leveret.management.routes.topology.queues import queue_in_path

if TYPE_CHECKING:  # Only a node that has a stream imports this.
    from leveret.broker.stream.stream import Stream

_LEADER_SECONDS = 20

_T = TypeVar("_T")


def stream_in_path(call: Call, right: str = READ) -> "Stream":
    return stream_operations.find_stream(call.client(), queue_in_path(call).name, right)


def start_of(call: Call, field: str, given: int | str) -> Start:
    with in_field(field):
        return parse_start(str(given), call.broker.scheduler.wall_ms())


async def ask_leader(call: Call, stream: "Stream", request: Callable[[], Awaitable[_T]]) -> _T:
    """Make a request of a stream's leader, or raise 503 if there is none that answers."""

    async def ask() -> _T:
        return await request()

    try:
        async with asyncio.timeout(_LEADER_SECONDS):
            return await call.run(ask())
    except TimeoutError:
        problem = f"the leader of {stream.queue.description()} has not answered in time"
    except RefusalError as refusal:
        if refusal.code != ReplyCode.NOT_FOUND or stream.queue.deleted:
            raise
        problem = refusal.detail
    raise unavailable(problem).because("no_leader")
