"""Routes that move messages between queues, and count a queue's dead letters by origin."""

from collections import Counter
from typing import Annotated, Literal

from msgspec import UNSET, Meta, Struct, UnsetType
from msgspec.structs import replace

from leveret.broker.definitions.vhost import vhost_of
from leveret.broker.inspection.browse import COUNT_MAX
from leveret.broker.inspection.reachability import Reachability, dead_letter_routes
from leveret.broker.inspection.search.where import Where, parse_where
from leveret.broker.inspection.transfer import Transfer, exchange_that_parked, resolve_move
from leveret.broker.queue.queue import Queue
from leveret.management.errors import bad_request, found
from leveret.management.handling.call import Call
from leveret.management.handling.recent_moves import Key, MoveResult, progress_of
from leveret.management.http.routing import Right, Routes
from leveret.management.impact.analysis import ImpactAnalysis
from leveret.management.impact.counting import QueueCounter
from leveret.management.impact.execution import is_bounded
from leveret.management.impact.report import LISTED_MAX, Impact
from leveret.management.json_codec import Table, require_short
from leveret.management.routes.messaging.inspection import browse, readable_queue_in_path
from leveret.management.routes.messaging.where import where_in_body
from leveret.management.views.topology import persistent_bytes
from leveret.message.headers import last_death
from leveret.message.message import Message

_QUEUE = "/api/queues/{vhost}/{name}"

routes = Routes()


# Defaults are not forwarded, since a node on release 0.1 refuses the fields that it lacks.
class MoveRequest(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """A move. Without a `destination`, each message returns to the queue that it last died in.

    A delayed message that was parked for want of a route is routed again by its exchange. A
    request with the `id` of an earlier one moves nothing, and gets that one's answer.

    `where` has the keys of a search, and `handles` is short for that key of it. With `copy`, the
    originals stay.
    """

    destination: str | None = None
    count: Annotated[int, Meta(ge=0)] | None = None
    origin: str | None = None
    id: str | UnsetType = UNSET
    where: Table | None = None
    handles: list[str] | None = None
    copy: bool = False


class Origin(Struct):
    """Where some dead letters died. With `cycles`, sending them back would only return them."""

    name: str
    kind: Literal["queue", "exchange"]
    messages: int
    state: Literal["ok", "missing", "cycles"] = "ok"


class DeadLetters(Struct):
    """A queue's dead letters by origin. `complete` says that all ready messages were examined."""

    examined: int
    complete: bool
    origins: list[Origin]


@routes.add(f"POST {_QUEUE}/move", Right.MANAGEMENT, has_dry_run=True)
async def move_messages(call: Call, body: MoveRequest) -> MoveResult | Impact:
    """Move ready messages, or those that match, to another queue or back to where they died."""
    source, where = readable_queue_in_path(call).name, where_in_body(call, body.where, body.handles)
    if body.copy and where is None:
        where = parse_where({}, 0)
    if is_bounded(call):
        raise bad_request("a move takes no at_most; bound it with 'count'")
    if call.route.is_dry_run():
        return await _risks(call, body, where)
    key = None if body.id is UNSET else _key(call, require_short("an id", body.id, "id"))
    move = None if key is None else call.shared.moves.get(key)
    if move is None:
        move = _start(call, source, body, where)
        if key is not None:
            call.shared.moves.remember(key, move)
    if isinstance(move, Transfer):
        await call.wait(move.done)
    result = progress_of(move)
    return replace(result, problem_code=UNSET, blocked=UNSET, done=UNSET) if key is None else result


@routes.add(f"POST {_QUEUE}/copy", Right.MANAGEMENT, has_dry_run=True)
async def copy_messages(call: Call, body: MoveRequest) -> MoveResult | Impact:
    """Copy the matching messages of a queue or a stream. This is a move with `copy`."""
    return await move_messages(call, replace(body, copy=True))


@routes.add(f"GET {_QUEUE}/moves/{{id}}", Right.MANAGEMENT)
async def get_move(call: Call) -> MoveResult:
    """Show the progress of the user's move with this id. 404 if the queue's node knows of none."""
    readable_queue_in_path(call)
    return progress_of(found(call.shared.moves.get(_key(call, call.path["id"]))))


@routes.add(f"GET {_QUEUE}/dead-letters", Right.MANAGEMENT)
async def count_dead_letters(call: Call) -> DeadLetters:
    """Count the dead letters among the first 10,000 ready messages, by where they came from."""
    queue = readable_queue_in_path(call)
    messages = await _first_messages(call, queue)
    origins = await _origins(call, queue, messages)
    counter, reach = QueueCounter(call), Reachability(vhost_of(queue))
    targets = vhost_of(queue).queues
    await counter.fetch([targets[origin.name] for origin in origins if origin.name in targets])
    for origin in origins:
        target = targets.get(origin.name)
        if origin.kind == "exchange":
            exchange = vhost_of(queue).exchanges.get(origin.name)
            origin.state = "missing" if exchange is None or exchange.delay_queue is None else "ok"
        elif target is None:
            origin.state = "missing"
        elif target is queue or _only_expires_into(queue, target, counter, reach):
            origin.state = "cycles"
    return DeadLetters(len(messages), len(messages) >= queue.ready(), origins)


def _start(call: Call, source: str, body: MoveRequest, where: Where | None) -> Transfer:
    # These load all that a search needs, which must not slow the broker's start.
    from leveret.broker.inspection.copy import Copy
    from leveret.broker.inspection.move import Move

    if body.copy and where is not None:
        return Copy(call.client(), source, body.destination, body.count, body.origin, where)
    return Move(call.client(), source, body.destination, body.count, body.origin, where)


async def _count_matches(call: Call, source: Queue, body: MoveRequest, where: Where) -> int:
    from leveret.broker.inspection.copy import count_transferable

    count = await call.run(count_transferable(source, where, body.origin, is_copy=body.copy))
    return count if body.count is None else min(count, body.count)


def _key(call: Call, move_id: str) -> Key:
    return call.user.name, call.path["vhost"], call.path["name"], move_id


async def _first_messages(call: Call, queue: Queue) -> list[Message]:
    """Return as many ready messages as browsing reaches, without their bodies."""
    async with call.shared.browsing:
        return [browsed.message for browsed in await browse(call, queue, 0, COUNT_MAX, 0)]


async def _origins(call: Call, queue: Queue, messages: list[Message]) -> list[Origin]:
    counts = Counter[tuple[str, Literal["queue", "exchange"]]]()
    async for message in call.slicer.iterate(messages):
        if (exchange := exchange_that_parked(queue, message)) is not None:
            counts[exchange, "exchange"] += 1
        elif (died_in := last_death(message)[0]) is not None:
            counts[died_in, "queue"] += 1
    return [Origin(*origin, count) for origin, count in counts.most_common(LISTED_MAX)]


def _only_expires_into(
    queue: Queue, origin: Queue, counter: QueueCounter, reach: Reachability
) -> bool:
    """Whether `origin` has a TTL and no consumer, and dead-letters into `queue`."""
    contents = counter.contents(origin)
    if origin.options.message_ttl_ms is None or contents is None or contents.consumers:
        return False
    return any(
        queue in reach.queues(*route) for route in dead_letter_routes(origin, origin.options)
    )


async def _risks(call: Call, body: MoveRequest, where: Where | None) -> Impact:
    """Return the dry run of a move, whose notes say how messages could be lost or duplicated."""
    source, destination = resolve_move(
        call.client(), call.path["name"], body.destination, is_copy=body.copy
    )
    analysis, messages = ImpactAnalysis(call), await _first_messages(call, source)
    if where is not None:
        analysis.matched = await _count_matches(call, source, body, where)
    targets = [destination]
    if destination is None:
        origins = [origin.name for origin in await _origins(call, source, messages)]
        targets = [
            vhost_of(source).queues.get(name) for name in origins if body.origin in (None, name)
        ]
    # Whether some of the messages that were not examined may be transient.
    is_unsure = len(messages) < source.ready() and (
        source.options.quorum
        or source.is_replicated
        or persistent_bytes(source) < source.ready_bytes()
    )
    has_transient = is_unsure or not all(message.persistent for message in messages)
    for target in filter(None, targets):
        options = target.options
        if not target.stored:
            analysis.note("destination_not_durable", queue=target.name)
        elif has_transient and options.queue_type == "classic" and not target.is_replicated:
            analysis.note("transient_messages")
        if target.auto_delete or options.expires_ms or options.message_ttl_ms is not None:
            analysis.note("destination_expires", queue=target.name)
        if not (body.copy or source.moves_atomically_to(target)):
            analysis.note("may_duplicate")
    return analysis.impact()
