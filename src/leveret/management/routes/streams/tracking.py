"""Routes for the names that a stream remembers: stored offsets, and publishers' highest ids."""

from typing import TYPE_CHECKING, Annotated

from msgspec import UNSET, Meta, Struct, UnsetType

from leveret.broker.access.permissions import WRITE
from leveret.broker.session import stream_operations
from leveret.broker.stream.start import OFFSET, Start
from leveret.management.errors import bad_request, found, missing
from leveret.management.handling.call import Call
from leveret.management.handling.listing import Listing, listed
from leveret.management.http.routing import Right, Routes
from leveret.management.impact import execution
from leveret.management.impact.analysis import ImpactAnalysis
from leveret.management.impact.report import Impact
from leveret.management.json_codec import require_short
from leveret.management.routes.streams.requests import ask_leader, start_of, stream_in_path

if TYPE_CHECKING:  # Only a node that has a stream imports these.
    from leveret.broker.stream.leader import TrackingStatus
    from leveret.broker.stream.stream import Stream

_OFFSET = "/api/queues/{vhost}/{name}/offsets/{reference}"
_PUBLISHER = "/api/queues/{vhost}/{name}/publishers/{reference}"

routes = Routes(tag="streams")


class StreamTracking(Struct):
    """The stored offsets, and the publishers' highest ids, by name."""

    offsets: dict[str, int] | UnsetType = UNSET
    writers: dict[str, int] | UnsetType = UNSET


class StoredOffset(Struct):
    """The last offset that a consumer has processed, and how many messages follow it."""

    name: str
    offset: int
    lag: int
    group_members: int  # Of the single-active-consumer group with this name.


class PublisherSequence(Struct):
    """A named publisher's highest id. What it sends is dropped unless its id is higher."""

    name: str
    sequence: int


class OffsetChange(Struct):
    """Either the `offset` to store, or the `start` at which the consumer is to resume."""

    offset: Annotated[int, Meta(ge=-1)] | None = None
    start: int | str | None = None


async def _tracking(call: Call, stream: "Stream") -> "TrackingStatus":
    return await ask_leader(call, stream, lambda: stream.leader.tracking())


@routes.add("GET /api/stream/{vhost}/{name}/tracking", Right.MANAGEMENT, query=("type",))
async def get_stream_tracking(call: Call) -> StreamTracking:
    """Show a stream's stored offsets and publishers' ids. `type` may be `offset` or `writer`."""
    tracking, kind = await _tracking(call, stream_in_path(call)), call.query.get("type")
    return StreamTracking(
        UNSET if kind == "writer" else tracking.offsets,
        UNSET if kind == "offset" else tracking.publishers,
    )


@routes.add("GET /api/queues/{vhost}/{name}/offsets", Right.MANAGEMENT)
async def list_stored_offsets(call: Call) -> Listing[StoredOffset]:
    """List a stream's stored offsets, with the lag of each."""
    stream = stream_in_path(call)
    tracking = await _tracking(call, stream)
    status = await ask_leader(call, stream, lambda: stream.leader.status())
    return listed(
        StoredOffset(name, offset, status.lag_after(offset), tracking.groups.get(name, 0))
        for name, offset in sorted(tracking.offsets.items())
    )


@routes.add(f"PUT {_OFFSET}", Right.MANAGEMENT, has_dry_run=True)
async def set_stored_offset(call: Call, body: OffsetChange) -> Impact | None:
    """Set where a consumer resumes. One of that name which is running will overwrite it."""
    stream, name = stream_in_path(call), require_short("a name", call.path["reference"])
    if body.start is not None and body.offset is None:
        start = start_of(call, "start", body.start)
    elif body.offset is not None and body.start is None:
        start = Start(OFFSET, body.offset + 1)
    else:
        raise bad_request("give either 'offset' or 'start'").because("required").at("start")
    resume = await ask_leader(call, stream, lambda: stream_operations.locate(stream, start))
    offset = resume - 1 if body.offset is None else body.offset

    async def analyse(analysis: ImpactAnalysis) -> None:
        tracking = await _tracking(call, stream)
        earlier = tracking.offsets.get(name, offset) + 1
        count = await ask_leader(
            call,
            stream,
            lambda: stream_operations.count_between(stream, *sorted((earlier, resume))),
        )
        if count:
            code = "offset_skips" if earlier < resume else "offset_repeats"
            analysis.note(code, name=name, messages=count)
        _note_if_in_use(analysis, stream, tracking, name)

    async def store(check: execution.Check) -> None:
        check()
        client = call.client()
        await ask_leader(
            call, stream, lambda: stream_operations.set_offset(client, stream, name, offset)
        )

    return await execution.execute_async(call, analyse, store)


@routes.add(f"DELETE {_OFFSET}", Right.MANAGEMENT, has_dry_run=True)
async def delete_stored_offset(call: Call) -> Impact | None:
    """Forget a stored offset."""
    stream, name = stream_in_path(call), call.path["reference"]

    async def analyse(analysis: ImpactAnalysis) -> None:
        tracking = await _tracking(call, stream)
        analysis.note("offset_forgotten", name=name, offset=found(tracking.offsets.get(name)))
        _note_if_in_use(analysis, stream, tracking, name)

    async def delete(check: execution.Check) -> None:
        check()
        client = call.client()
        if not await ask_leader(
            call, stream, lambda: stream_operations.delete_offset(client, stream, name)
        ):
            raise missing()

    return await execution.execute_async(call, analyse, delete)


def _note_if_in_use(
    analysis: ImpactAnalysis, stream: "Stream", tracking: "TrackingStatus", name: str
) -> None:
    """Warn of a group's members on any node, and of this node's other readers."""
    if name in tracking.groups or any(reader.name == name for reader in stream.readers):
        analysis.note("offset_in_use", name=name)


@routes.add("GET /api/queues/{vhost}/{name}/publishers", Right.MANAGEMENT)
async def list_publisher_sequences(call: Call) -> Listing[PublisherSequence]:
    """List the publishers' names that a stream remembers, connected or not."""
    tracking = await _tracking(call, stream_in_path(call))
    return listed(PublisherSequence(*pair) for pair in sorted(tracking.publishers.items()))


@routes.add(f"DELETE {_PUBLISHER}", Right.MANAGEMENT, has_dry_run=True)
async def delete_publisher_sequence(call: Call) -> Impact | None:
    """Forget a publisher's highest id, so that it can begin again from any."""
    stream, name = stream_in_path(call, WRITE), call.path["reference"]

    async def analyse(analysis: ImpactAnalysis) -> None:
        highest = await ask_leader(call, stream, lambda: stream.leader.publisher_sequence(name))
        analysis.note("publisher_forgotten", name=name, sequence=found(highest))

    async def delete(check: execution.Check) -> None:
        check()
        client = call.client()
        if not await ask_leader(
            call, stream, lambda: stream_operations.delete_publisher(client, stream, name)
        ):
            raise missing()

    return await execution.execute_async(call, analyse, delete)
