"""Routes that stop and start a queue's deliveries."""

from leveret.broker.access.permissions import CONFIGURE
from leveret.broker.queue.queue import Queue
from leveret.management.handling.call import Call
from leveret.management.http.routing import Right, Routes
from leveret.management.routes.topology.queues import queue_in_path

routes = Routes()


@routes.add("PUT /api/queues/{vhost}/{name}/pause", Right.MANAGEMENT)
async def pause_queue(call: Call) -> None:
    """Stop a queue's deliveries until it is resumed. Publishes go on."""
    await call.wait(call.broker.pauses.pause(_configurable_queue(call), call.actor))


@routes.add("PUT /api/queues/{vhost}/{name}/resume", Right.MANAGEMENT)
async def resume_queue(call: Call) -> None:
    """Let a paused queue deliver again."""
    await call.wait(call.broker.pauses.resume(_configurable_queue(call), call.actor))


def _configurable_queue(call: Call) -> Queue:
    queue = queue_in_path(call)
    call.client().require_permission(CONFIGURE, "queue", queue.name)
    return queue
