"""The messages that wait in a queue or a delayed exchange."""

from collections.abc import Callable

from leveret.broker.inspection.delayed import Cancellation, readable_waiting_room
from leveret.broker.queue import Queue
from leveret.management.errors import missing, unavailable
from leveret.management.handling.call import Call
from leveret.management.http.routing import Right, Routes, Stream
from leveret.management.json_codec import require_short
from leveret.management.routes.exchanges import exchange_in_path
from leveret.management.routes.inspection import (
    BROWSE_QUERY,
    SeenMessage,
    readable_queue_in_path,
    seen_chunks,
    served_here,
)

routes = Routes()


@routes.add("GET /api/queues/{vhost}/{name}/delayed", Right.MANAGEMENT, query=BROWSE_QUERY)
async def list_delayed_in_queue(call: Call) -> Stream[list[SeenMessage]]:
    """Look at the messages that wait for their due time or a retry, the soonest first."""
    return Stream(seen_chunks(call, readable_queue_in_path(call), True))


@routes.add("GET /api/exchanges/{vhost}/{name}/delayed", Right.MANAGEMENT, query=BROWSE_QUERY)
async def list_delayed_in_exchange(call: Call) -> Stream[list[SeenMessage]]:
    """Look at the messages that a delayed exchange holds, the soonest first."""
    return Stream(seen_chunks(call, _waiting_room_in_path(call), True))


@routes.add("DELETE /api/queues/{vhost}/{name}/delayed/{message_id}", Right.MANAGEMENT)
async def cancel_delayed_in_queue(call: Call) -> None:
    """Discard the waiting messages that have this `message_id`. 404 if there is none."""
    await _cancel(call, readable_queue_in_path)


@routes.add("DELETE /api/exchanges/{vhost}/{name}/delayed/{message_id}", Right.MANAGEMENT)
async def cancel_delayed_in_exchange(call: Call) -> None:
    """Discard the held messages that have this `message_id`. 404 if there is none."""
    await _cancel(call, _waiting_room_in_path)


def _waiting_room_in_path(call: Call) -> Queue:
    room = readable_waiting_room(call.client(), exchange_in_path(call).name)
    return served_here(call, room)


async def _cancel(call: Call, queue_of: Callable[[Call], Queue]) -> None:
    message_id = call.path["message_id"]
    require_short("a message id", message_id)
    if not message_id:
        raise missing()
    queue = queue_of(call)
    cancellation = Cancellation(queue, message_id)
    await call.wait(cancellation.done)
    if queue.backlog.damage is not None:
        raise unavailable(f"{queue.description()} is damaged: {queue.backlog.damage}")
    if cancellation.was_cut_short:
        raise unavailable(f"{queue.description()} has lost its leader; ask again")
    if not cancellation.cancelled:
        raise missing()
