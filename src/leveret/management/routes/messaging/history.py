"""Routes for a queue's history: what it holds, and the replay of its messages."""

from typing import Annotated

from msgspec import UNSET, Meta, Struct, UnsetType

from leveret.broker.inspection.search.where import parse_where
from leveret.broker.queue.features.history import History
from leveret.broker.queue.local.local_queue import feature_of
from leveret.management.errors import bad_request, found
from leveret.management.handling.call import Call
from leveret.management.http.routing import Right, Routes
from leveret.management.impact.analysis import ImpactAnalysis
from leveret.management.impact.execution import is_bounded
from leveret.management.impact.report import Impact
from leveret.management.json_codec import Table
from leveret.management.routes.messaging.inspection import readable_queue_in_path
from leveret.management.routes.messaging.where import where_in_body

_QUEUE = "/api/queues/{vhost}/{name}"

routes = Routes()


class HistorySummary(Struct):
    """What a history holds, and its limits. `oldest_at` is in milliseconds since 1970."""

    messages: int
    bytes: int
    oldest_at: int | None
    duration_ms: int
    bytes_max: int
    recording: bool


class ReplayRequest(Struct, forbid_unknown_fields=True):
    """Up to `count` of the history's messages that match `where`, after the first `skip`.

    `where` has the keys of a search, and `handles` is short for that key of it. Without a
    `destination`, the messages return to their own queue.
    """

    where: Table | None = None
    handles: list[str] | None = None
    destination: str | None = None
    count: Annotated[int, Meta(ge=0)] | None = None
    skip: Annotated[int, Meta(ge=0)] = 0


class ReplayResult(Struct):
    """A replay that has stopped early says why, and how many messages are `remaining`."""

    replayed: int
    remaining: int | UnsetType = UNSET
    problem: str | UnsetType = UNSET


@routes.add(f"GET {_QUEUE}/history", Right.MANAGEMENT)
async def get_history(call: Call) -> HistorySummary:
    """Show what a queue's history holds. 404 if the queue keeps none."""
    queue = readable_queue_in_path(call)
    history, options = found(feature_of(queue, History)), found(queue.options.history)
    history.writer.flush()
    log, oldest_kept_ms = history.writer.log, queue.scheduler.wall_ms() - options.age_ms_max
    counts = [each.end_offset - max(each.first_offset, log.start_offset) for each in log.segments]
    return HistorySummary(
        messages=sum(counts),
        bytes=log.size_bytes,
        oldest_at=max(log.segments[0].first_ms, oldest_kept_ms) if log.segments else None,
        duration_ms=options.age_ms_max,
        bytes_max=options.bytes_max,
        recording=history.is_recording(),
    )


@routes.add(f"POST {_QUEUE}/replay", Right.MANAGEMENT, has_dry_run=True)
async def replay_messages(call: Call, body: ReplayRequest) -> ReplayResult | Impact:
    """Enqueue the matching messages of a queue's history again, in their original order."""
    from leveret.broker.inspection.replay import Replay  # It loads all that a search needs.

    queue, where = readable_queue_in_path(call), where_in_body(call, body.where, body.handles)
    if where is None and body.where is None:
        raise bad_request("a replay needs where; {} is the whole history").at("where")
    if is_bounded(call):
        raise bad_request("a replay takes no at_most; bound it with 'count'")
    replay = Replay(
        call.client(), queue.name, body.destination, where or parse_where({}, 0), body.skip
    )
    matched = await call.run(replay.count_matches())
    wanted = matched if body.count is None else min(matched, body.count)
    if call.route.is_dry_run():
        analysis, target = ImpactAnalysis(call), replay.target
        analysis.matched = wanted
        if queue.stored and not target.stored:
            analysis.note("destination_not_durable", queue=target.name)
        if target.auto_delete or target.options.expires_ms or target.options.message_ttl_ms:
            analysis.note("destination_expires", queue=target.name)
        return analysis.impact()
    call.perform(lambda: replay.start(wanted))
    await call.wait(replay.done)
    if replay.problem is None:
        return ReplayResult(replay.moved)
    return ReplayResult(replay.moved, wanted - replay.moved, replay.problem.detail)
