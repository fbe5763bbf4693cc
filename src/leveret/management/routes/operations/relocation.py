"""Routes that move classic queues to another node, and convert them to quorum queues.

Each answers once the change is recorded. The queue's `moving_to`, `in_sync` and `messages_to_copy`
then show how far it has come.
"""

import asyncio
from collections.abc import Awaitable, Callable

from msgspec import Struct

from leveret.broker.definitions.conversion import (
    convert_on_single_node,
    require_replicable,
    why_immovable,
)
from leveret.broker.errors import RefusalError, ReplyCode, not_found, precondition_failed
from leveret.broker.events.event import CHANGE, Event
from leveret.broker.patterns import PatternTooSlowError, compile_pattern
from leveret.broker.queue.queue import Queue
from leveret.management.errors import bad_request
from leveret.management.handling.call import Call
from leveret.management.http.routing import Right, Routes
from leveret.management.routes.topology.queues import queue_in_path
from leveret.management.views.replicas import moving_to, node_of

_AT_ONCE = 128

routes = Routes()


class QueueMove(Struct):
    """The node that a queue is to move to."""

    node: str


class QueueMoves(QueueMove):
    """Selects the classic queues whose names match `pattern`, and that are on `from_node`."""

    pattern: str
    from_node: str = ""


class QueueConversion(Struct):
    """A request to turn a classic queue into a quorum queue.

    With `force`, the queue is converted even if other policies then apply to it.
    """

    force: bool = False


class QueueConversions(QueueConversion, kw_only=True):
    """Selects the classic queues whose names match `pattern`."""

    pattern: str


class QueueOutcome(Struct):
    """The result for one queue. `problem` is empty if its change has begun."""

    name: str
    problem: str


@routes.add("POST /api/queues/{vhost}/{name}/relocate", Right.ADMINISTRATOR)
async def move_queue(call: Call, body: QueueMove) -> None:
    """Begin to move a classic queue to that node. Its present node takes a move back."""
    await _move(call, queue_in_path(call), body.node)


@routes.add("POST /api/relocate/queues/{vhost}", Right.ADMINISTRATOR)
async def move_queues(call: Call, body: QueueMoves) -> list[QueueOutcome]:
    """Begin to move each matching durable classic queue to that node."""
    for node in filter(None, (body.node, body.from_node)):
        _require_member(call, node)
    matching = await _matching(call, body.pattern)
    chosen = [queue for queue in matching if body.from_node in ("", node_of(call, queue))]
    return _outcomes(await _try_each(chosen, lambda queue: _move(call, queue, body.node)))


@routes.add("POST /api/queues/{vhost}/{name}/convert", Right.ADMINISTRATOR)
async def convert_queue(call: Call, body: QueueConversion) -> None:
    """Turn a classic queue into a quorum queue, for good. Its old declarations keep working."""
    await _convert(call, queue_in_path(call), body)


@routes.add("POST /api/convert/queues/{vhost}", Right.ADMINISTRATOR)
async def convert_queues(call: Call, body: QueueConversions) -> list[QueueOutcome]:
    """Turn each matching durable classic queue into a quorum queue."""
    chosen = await _matching(call, body.pattern)
    return _outcomes(await _try_each(chosen, lambda queue: _convert(call, queue, body)))


async def move_to_other_nodes(call: Call, queues: list[Queue]) -> dict[Queue, str]:
    """Begin to spread queues of this node over the others. Return each queue's problem, if any."""
    cluster = call.context.cluster
    movable = [queue for queue in queues if not why_immovable(queue)]
    chosen = {} if cluster is None else cluster.relocation.spread(movable)

    async def move(queue: Queue) -> None:
        require_replicable(queue, "move")
        if queue not in chosen:
            raise precondition_failed(f"no other node can take {queue.description()} now")
        await _move(call, queue, chosen[queue])

    return await _try_each(queues, move)


async def _move(call: Call, queue: Queue, node: str) -> None:
    _require_member(call, node)
    cluster, origin = call.context.cluster, node_of(call, queue)
    if cluster is not None and node != (moving_to(call, queue) or origin):
        move = cluster.relocation.move(queue, node)
        await _recorded(call, "queue.move_requested", queue, move, from_node=origin, to_node=node)


async def _convert(call: Call, queue: Queue, body: QueueConversion) -> None:
    if queue.options.quorum:
        return
    if (cluster := call.context.cluster) is None:
        local = convert_on_single_node(queue, may_change_policy=body.force)
        conversion = call.wait(call.broker.scheduler.spawn(local))
    else:
        conversion = cluster.relocation.convert(queue, may_change_policy=body.force)
    await _recorded(call, "queue.converted", queue, conversion, force=body.force)


async def _recorded(
    call: Call, action: str, queue: Queue, change: Awaitable[None], **details: object
) -> None:
    """Wait for a change, and emit its event if it has happened, or has timed out and yet may."""
    event = Event(action, call.actor, queue.vhost.name, queue.name, CHANGE, details)
    try:
        await change
    except RefusalError as refusal:
        if refusal.code == ReplyCode.INTERNAL_ERROR:
            event.details["outcome"] = "unknown"
            call.broker.events.emit(event)
        raise
    call.broker.events.emit(event)


def _require_member(call: Call, node: str) -> None:
    if node not in call.members():
        raise not_found(f"no node '{node}' in the cluster").at("node")


async def _matching(call: Call, pattern: str) -> list[Queue]:
    """Return the classic queues that match, but for the kinds that can never be changed."""
    names, queues = compile_pattern("pattern", pattern), list(call.vhost().queues.values())
    try:
        return [
            queue
            async for queue in call.slicer.iterate(queues)
            if not queue.options.quorum and not why_immovable(queue) and names.search(queue.name)
        ]
    except PatternTooSlowError:
        raise bad_request("the pattern takes too long to match") from None


async def _try_each(
    queues: list[Queue], change: Callable[[Queue], Awaitable[None]]
) -> dict[Queue, str]:
    remaining, problems = iter(queues), dict.fromkeys(queues, "")

    async def work() -> None:
        for queue in remaining:
            try:
                await change(queue)
            except RefusalError as refusal:
                problems[queue] = refusal.detail
            await asyncio.sleep(0)

    await asyncio.gather(*[work() for _ in range(_AT_ONCE)])
    return problems


def _outcomes(problems: dict[Queue, str]) -> list[QueueOutcome]:
    outcomes = [QueueOutcome(queue.name, problem) for queue, problem in problems.items()]
    return sorted(outcomes, key=lambda outcome: outcome.name)
