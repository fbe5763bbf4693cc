"""Routes for a stream's log: who reads it, what each copy has, and truncation."""

from typing import Literal

from msgspec import Struct

from leveret.broker.session import queue_operations, stream_operations
from leveret.management.handling.call import Call
from leveret.management.handling.listing import Listing
from leveret.management.http.routing import Right, Routes
from leveret.management.impact import execution
from leveret.management.impact.analysis import ImpactAnalysis, QueueLoss, loss_in
from leveret.management.impact.report import Impact
from leveret.management.routes.streams.requests import ask_leader, start_of, stream_in_path
from leveret.management.routes.topology.queues import queue_in_path
from leveret.management.statistics.readings import queues_in
from leveret.management.views.clients import channel_name
from leveret.management.views.replicas import group_of, replica_status
from leveret.management.views.stream_positions import positions_in
from leveret.management.views.streams import StreamReader, reader_view

routes = Routes(tag="streams")


class Truncation(Struct):
    """The first message to keep: an offset, an age such as "7D", or a time with its zone."""

    before: int | str


class StreamReplica(Struct):
    """One copy of a stream. Its figures are null while it is down or catching up."""

    role: Literal["writer", "replica"]
    node: str
    epoch: int
    offset: int | None = None  # Of its last message, which may not be committed yet.
    committed_offset: int | None = None
    committed_chunk_id: int | None = None
    first_offset: int | None = None
    readers: int | None = None
    segments: int | None = None


@routes.add("GET /api/queues/{vhost}/{name}/readers", Right.MANAGEMENT)
@routes.add("GET /api/stream/readers/{vhost}", Right.MANAGEMENT)
@routes.add("GET /api/stream/readers", Right.MANAGEMENT)
async def list_stream_readers(call: Call) -> Listing[StreamReader]:
    """List the consumers of streams, over all protocols, with their exact lag."""
    if "name" in call.path:
        queues = [stream_operations.require_stream(queue_in_path(call)).queue]
    else:
        queues = list(queues_in(call.vhosts()))
    return Listing(
        await positions_in(call, queues),
        reader_view,
        order=lambda reader: (
            reader.consumer.queue.vhost.name,
            reader.consumer.queue.name,
            reader.name,
            channel_name(reader.consumer.session),
            reader.consumer.tag,
        ),
        is_per_node=True,
    )


@routes.add("GET /api/queues/{vhost}/{name}/replicas", Right.MANAGEMENT)
async def list_stream_replicas(call: Call) -> list[StreamReplica]:
    """List the copies of a stream, with the offsets that each has."""
    queue = queue_in_path(call)
    stream, group = stream_operations.require_stream(queue), group_of(call, queue)
    leader, epoch = (queue.owner_node, 1) if group is None else (group.leader, group.epoch)
    replicas = {
        node: StreamReplica("writer" if node == leader else "replica", node, epoch)
        for node in replica_status(call, queue).members
    }
    own, log = replicas.get(call.node), stream.log
    if own is not None and log is not None:
        own.offset, own.committed_offset = log.end_offset - 1, log.committed_offset - 1
        own.committed_chunk_id, own.first_offset = log.committed_chunk_offset, log.start_offset
        own.readers, own.segments = stream.listed_reader_count, len(log.segments)
    others = [node for node in call.other_nodes if node in replicas]
    for node, answer in (await call.gather(list[StreamReplica], others)).items():
        replicas[node] = next((each for each in answer if each.node == node), replicas[node])
    return list(replicas.values())


@routes.add("POST /api/queues/{vhost}/{name}/truncate", Right.MANAGEMENT, has_dry_run=True)
async def truncate_stream(call: Call, body: Truncation) -> Impact | None:
    """Discard a stream's messages before an offset or a time."""
    stream, start = stream_in_path(call), start_of(call, "before", body.before)
    queue_operations.purgeable_queue(call.client(), stream.queue.name)
    before = await ask_leader(call, stream, lambda: stream_operations.locate(stream, start))

    async def analyse(analysis: ImpactAnalysis) -> None:
        count = await ask_leader(
            call, stream, lambda: stream_operations.count_between(stream, 0, before)
        )
        if count:
            analysis.losses.append(loss_in(stream.queue, QueueLoss(count)))
            offsets = (await ask_leader(call, stream, lambda: stream.leader.tracking())).offsets
            async for name, offset in call.slicer.iterate(sorted(offsets.items())):
                if offset + 1 < before:
                    analysis.note(
                        "offset_skips", name=name, messages=min(before - offset - 1, count)
                    )

    async def truncate(check: execution.Check) -> None:
        check()  # The offset is fixed, so the count can only have fallen.
        client = call.client()
        await ask_leader(call, stream, lambda: stream_operations.truncate(client, stream, before))

    return await execution.execute_async(call, analyse, truncate)
