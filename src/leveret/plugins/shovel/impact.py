"""What follows from setting, changing or deleting a shovel, for dry runs."""

import contextlib

from leveret.broker.errors import RefusalError
from leveret.broker.queue.queue import Queue
from leveret.broker.records import ParameterRecord
from leveret.management.impact.components import Use
from leveret.management.impact.report import Loss
from leveret.management.impact.survey import Survey
from leveret.plugins.shovel.declaring import buffer_queue_of
from leveret.plugins.shovel.definition import Definition, ShovelEnd, parse_definition


def uses(record: ParameterRecord) -> list[Use]:
    definition = _definition_of(record)
    ends = () if definition is None else (definition.source, definition.destination)
    return [
        Use(
            is_source=end.side == "src",
            address=f"{host}:{port}" if host else "",
            vhost=vhost,
            kind="exchange" if end.queue is None else "queue",
            name=end.queue or end.exchange or "",
        )
        for end in ends
        for host, port, vhost in end.addresses()
    ]


async def survey_change(
    survey: Survey, current: ParameterRecord | None, new: ParameterRecord | None
) -> None:
    before, after = _definition_of(current), _definition_of(new)
    survey.totals.shovels += new is None
    if current is not None and before is not None and before != after:
        await _survey_stop(survey, current, before, after)
    for end in () if after is None else (after.source, after.destination):
        vhost = None if end.uris[0].host else survey.call.broker.vhosts.get(end.uris[0].vhost)
        if vhost and end.queue and not end.is_predeclared and end.queue not in vhost.queues:
            survey.note("shovel_creates_queue", queue=end.queue)


async def _survey_stop(
    survey: Survey, record: ParameterRecord, before: Definition, after: Definition | None
) -> None:
    source = before.source
    if not before.awaits_confirms:
        survey.note("shovel_may_lose")
    own_name = buffer_queue_of(before, record, survey.call.broker)
    if source.queue is None and own_name is None:  # Its queue ends with its connection.
        survey.losses.append(Loss(record.vhost, "shovel", record.name, None))
    if after is not None and after.source.has_same_target(source):
        return
    if source.queue is not None:
        survey.note("shovel_source_keeps", queue=source.queue)
        return
    survey.note("shovel_stops_collecting", exchange=source.exchange or "")
    if own_name is None or (
        after is not None and after.destination.has_same_target(before.destination)
    ):
        return  # In the latter case it still moves what its former queue holds.
    own = _local_queue(survey, source, own_name)
    await survey.census.ask([] if own is None else [own])
    contents = None if own is None else survey.census.contents(own)
    if contents is None:
        survey.note("shovel_queue_remote", queue=own_name)
    elif messages := contents.ready + contents.unacked:
        survey.note("shovel_queue_kept", queue=own_name, messages=messages)


def _local_queue(survey: Survey, end: ShovelEnd, name: str) -> Queue | None:
    """Found by its name, which no other broker uses, even if the URI names a host."""
    vhost = survey.call.broker.vhosts.get(end.uris[0].vhost)
    return None if vhost is None else vhost.queues.get(name)


def _definition_of(record: ParameterRecord | None) -> Definition | None:
    with contextlib.suppress(RefusalError):
        return None if record is None else parse_definition(record.value_json)
    return None
