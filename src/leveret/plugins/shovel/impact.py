"""Works out, for dry runs, the effects of setting, changing or deleting a shovel."""

import contextlib

from leveret.broker.errors import RefusalError
from leveret.broker.queue.queue import Queue
from leveret.broker.records import ParameterRecord
from leveret.management.impact.analysis import ImpactAnalysis
from leveret.management.impact.components import Dependency
from leveret.management.impact.report import Loss
from leveret.plugins.shovel.declaring import buffer_queue_of
from leveret.plugins.shovel.definition import Definition, ShovelEnd, parse_definition


def dependencies(record: ParameterRecord) -> list[Dependency]:
    """List the queues and exchanges that a shovel reads from and writes to."""
    definition = _definition_of(record)
    ends = () if definition is None else (definition.source, definition.destination)
    return [
        Dependency(
            is_source=end.side == "src",
            address=f"{host}:{port}" if host else "",
            vhost=vhost,
            kind="exchange" if end.queue is None else "queue",
            name=end.queue or end.exchange or "",
        )
        for end in ends
        for host, port, vhost in end.addresses()
    ]


async def analyse_change(
    analysis: ImpactAnalysis, current: ParameterRecord | None, new: ParameterRecord | None
) -> None:
    """Add to `analysis` the effects of replacing `current` with `new`. Either may be None."""
    before, after = _definition_of(current), _definition_of(new)
    analysis.totals.shovels += new is None
    if current is not None and before is not None and before != after:
        await _analyse_stop(analysis, current, before, after)
    for end in () if after is None else (after.source, after.destination):
        vhost = None if end.uris[0].host else analysis.broker.vhosts.get(end.uris[0].vhost)
        if vhost and end.queue and not end.is_predeclared and end.queue not in vhost.queues:
            analysis.note("shovel_creates_queue", queue=end.queue)


async def _analyse_stop(
    analysis: ImpactAnalysis, record: ParameterRecord, before: Definition, after: Definition | None
) -> None:
    source = before.source
    if not before.awaits_confirms:
        analysis.note("shovel_may_lose")
    buffer_name = buffer_queue_of(before, record, analysis.broker)
    if source.queue is None and buffer_name is None:  # A temporary queue dies with the shovel.
        analysis.losses.append(Loss(record.vhost, "shovel", record.name, None))
    if after is not None and after.source.has_same_target(source):
        return
    if source.queue is not None:
        analysis.note("shovel_source_keeps", queue=source.queue)
        return
    analysis.note("shovel_stops_collecting", exchange=source.exchange or "")
    if buffer_name is None or (
        after is not None and after.destination.has_same_target(before.destination)
    ):
        return  # With the same destination, the former queue's messages are still moved.
    buffer_queue = _local_queue(analysis, source, buffer_name)
    await analysis.counter.fetch([] if buffer_queue is None else [buffer_queue])
    contents = None if buffer_queue is None else analysis.counter.contents(buffer_queue)
    if contents is None:
        analysis.note("shovel_queue_remote", queue=buffer_name)
    elif messages := contents.ready + contents.unacked:
        analysis.note("shovel_queue_kept", queue=buffer_name, messages=messages)


def _local_queue(analysis: ImpactAnalysis, end: ShovelEnd, name: str) -> Queue | None:
    """Find a buffer queue here. Its name is unique, so it is found even if the URI names a host."""
    vhost = analysis.broker.vhosts.get(end.uris[0].vhost)
    return None if vhost is None else vhost.queues.get(name)


def _definition_of(record: ParameterRecord | None) -> Definition | None:
    with contextlib.suppress(RefusalError):
        return None if record is None else parse_definition(record.value_json)
    return None
