"""Surveys deletions: what goes along with an object, and which routes break without it."""

from collections import Counter
from collections.abc import Iterable

from leveret.broker.access.users import ADMINISTRATOR, User
from leveret.broker.binding import Binding, Destination
from leveret.broker.definitions.vhost import BUILT_IN_EXCHANGES, VirtualHost, vhost_of
from leveret.broker.errors import precondition_failed
from leveret.broker.inspection.contents import QueueContents
from leveret.broker.inspection.reachability import Reachability, Route, dead_letter_routes
from leveret.broker.queue.queue import Queue
from leveret.broker.routing.exchange import Exchange, source_of
from leveret.management.impact.census import ClientFilter, Footprint, footprints
from leveret.management.impact.components import all_uses, component_of
from leveret.management.impact.report import Loss
from leveret.management.impact.survey import QueueLoss, Survey
from leveret.management.statistics.readings import queues_in
from leveret.management.views.topology import destination_type


def purged(contents: QueueContents) -> QueueLoss:
    """Return what purging a queue loses."""
    count = contents.ready + contents.delayed
    return QueueLoss(None if contents.is_moving else count, delayed=contents.delayed)


def deleted(contents: QueueContents) -> QueueLoss:
    """Return what deleting a queue loses.

    With dead letters in it the count is an upper bound, since they may yet be forwarded or parked.
    """
    count = contents.ready + contents.delayed + contents.unacked + contents.letters
    return QueueLoss(
        None if contents.is_moving else count,
        unacknowledged=contents.unacked,
        delayed=contents.delayed,
        estimated=contents.letters > 0,
        consumers=contents.consumers,
    )


async def require_deletable(
    survey: Survey, doomed: Queue | Exchange, if_unused: bool, if_empty: bool = False
) -> None:
    """Refuse as a deletion with these conditions would, as far as the contents are known."""
    if isinstance(doomed, Exchange):
        if if_unused and (doomed.bindings or await _holds_messages(survey, doomed)):
            raise precondition_failed(f"{doomed.description} in use").because("in_use")
    elif if_unused or if_empty:
        await survey.census.ask([doomed])
        contents = survey.census.contents(doomed)
        if contents and if_empty and contents.ready + contents.delayed:
            raise precondition_failed(f"{doomed.description()} not empty").because("not_empty")
        if contents and if_unused and contents.consumers:
            raise precondition_failed(f"{doomed.description()} in use").because("in_use")


async def survey_removal(
    survey: Survey,
    vhost: VirtualHost,
    doomed: Iterable[Destination | Binding],
    are_cascades: bool = False,
) -> None:
    """Survey the removal of these, and of each auto-delete exchange that loses its last binding."""
    pacer, gone = survey.call.pacer, set[Destination | Binding]()
    unbound = Counter[Exchange]()
    work = [(each, are_cascades) for each in doomed]
    async for each, is_cascade in pacer.each(work):  # The loop appends to `work`.
        if each in gone:
            continue
        gone.add(each)
        if isinstance(each, Binding):
            survey.totals.bindings += 1
            source = source_of(each)
            unbound[source] += 1
            is_unused = source.auto_delete and unbound[source] == len(source.bindings)
            if is_unused and not await _holds_messages(survey, source):
                work.append((source, True))
            continue
        _count(survey, vhost, each, is_cascade)
        outbound = each.bindings.values() if isinstance(each, Exchange) else ()
        work += [(binding, True) for binding in (*each.inbound_bindings, *outbound)]
    await _survey_routes(survey, vhost, gone)
    async for record, use in pacer.each(all_uses(survey.call.broker)):
        end = (vhost.queues if use.kind == "queue" else vhost.exchanges).get(use.name)
        if (use.address, use.vhost) == ("", vhost.name) and end in gone:
            _note_dependent(survey, record.vhost, record.name, use.name)


async def survey_vhost_removal(survey: Survey, vhost: VirtualHost) -> None:
    broker, pacer, totals = survey.call.broker, survey.call.pacer, survey.totals
    everything: list[Destination] = [*vhost.queues.values(), *vhost.exchanges.values()]
    async for each in pacer.each(everything):
        totals.bindings += len(each.inbound_bindings)
        if isinstance(each, Queue) or each.name not in BUILT_IN_EXCHANGES:
            _count(survey, vhost, each, True)
    totals.connections = broker.connections.count_in_cluster(vhost)
    totals.policies = len(vhost.policies.by_name)
    users = list(broker.users.by_name.values())
    totals.permissions = await pacer.total(users, lambda user: vhost.name in user.permissions)
    async for record in pacer.each(list(broker.parameters.by_key.values())):
        if record.vhost == vhost.name and component_of(broker, record) is not None:
            totals.shovels += 1
            survey.note_removed(vhost.name, record.component, record.name)
    async for record, use in pacer.each(all_uses(broker)):
        if (use.address, use.vhost) == ("", vhost.name) and record.vhost != vhost.name:
            _note_dependent(survey, record.vhost, record.name, use.name)


async def survey_user_removal(survey: Survey, user: User, vhost: str | None = None) -> None:
    """Survey the deletion of a user, or of their permission in one virtual host.

    The latter leaves their connections open, but ends their consumers.
    """
    call = survey.call
    survey.totals.permissions += len(user.permissions) if vhost is None else 1
    if user is call.user and vhost is None:
        survey.note("own_user")
    async for record, use in call.pacer.each(all_uses(call.broker)):
        if record.set_by == user.name and (
            vhost is None or (use.address, use.vhost) == ("", vhost)
        ):
            _note_dependent(survey, record.vhost, record.name, user.name)
    by_node = await footprints(call, ClientFilter(user.name, vhost))
    survey.losses += [Loss("", "node", node, None) for node in by_node if by_node[node] is None]
    await survey_departure(survey, list(filter(None, by_node.values())), vhost is None)


async def survey_departure(survey: Survey, leaving: list[Footprint], disconnects: bool) -> None:
    """Survey the end of some clients' consumers, and of their connections if it `disconnects`."""
    call, consumers, exclusive = survey.call, Counter[int](), set[int]()
    for footprint in leaving:
        consumers.update(footprint.consumers)
        if disconnects:
            survey.totals.connections += footprint.connections
            exclusive.update(footprint.exclusive_queues)
    at_risk = [
        queue
        async for queue in call.pacer.each(queues_in(call.broker.vhosts.values()))
        if queue.id in exclusive or (queue.auto_delete and queue.id in consumers)
    ]
    await survey.census.ask(at_risk)
    doomed: dict[VirtualHost, list[Queue]] = {}
    for queue in at_risk:
        contents = survey.census.contents(queue)
        is_kept = contents and (contents.delayed or contents.consumers > consumers[queue.id])
        if queue.id in exclusive or not is_kept:
            doomed.setdefault(vhost_of(queue), []).append(queue)
            del consumers[queue.id]  # They are counted with the queue.
    survey.totals.consumers += consumers.total()
    for vhost, queues in doomed.items():
        await survey_removal(survey, vhost, queues, are_cascades=True)


async def _holds_messages(survey: Survey, exchange: Exchange) -> bool:
    """Whether a delayed exchange holds messages, which keep it from being auto-deleted."""
    if exchange.delay_queue is None:
        return False
    await survey.census.ask([exchange.delay_queue])
    contents = survey.census.contents(exchange.delay_queue)
    return contents is not None and contents.delayed + contents.letters > 0


def _count(survey: Survey, vhost: VirtualHost, end: Destination, is_cascade: bool) -> None:
    if is_cascade:
        survey.note_removed(vhost.name, destination_type(end), end.name)
    if isinstance(end, Queue):
        survey.totals.queues += 1
        survey.measures[end] = deleted
    elif isinstance(end, Exchange):
        survey.totals.exchanges += 1
        if end.delay_queue is not None:
            survey.measures[end.delay_queue] = deleted


def _note_dependent(survey: Survey, vhost: str, shovel: str, name: str) -> None:
    user = survey.call.user
    if user.has_tag(ADMINISTRATOR) or user.can_access_vhost(vhost):
        survey.note("shovel_affected", shovel=shovel, name=name)


async def _survey_routes(
    survey: Survey, vhost: VirtualHost, gone: set[Destination | Binding]
) -> None:
    before, after = Reachability(vhost), Reachability(vhost, gone)

    def breaks(route: Route) -> bool:
        is_gone = vhost.exchanges.get(route[0]) in gone
        return is_gone or (bool(before.queues(*route)) and not after.queues(*route))

    everything: list[Destination] = [*vhost.exchanges.values(), *vhost.queues.values()]
    async for each in survey.call.pacer.each(everything):
        if each in gone:
            continue
        if (isinstance(each, Exchange) and each.alternate and breaks((each.alternate, None))) or (
            isinstance(each, Queue) and any(map(breaks, dead_letter_routes(each, each.options)))
        ):
            note_broken_route(survey, each)


def note_broken_route(survey: Survey, source: Queue | Exchange) -> None:
    survey.totals.routes += 1
    if isinstance(source, Queue):
        target = source.options.dead_letter_exchange or source.options.dead_letter_routing_key or ""
        survey.note("dead_letter_route_lost", queue=source.name, target=target)
    else:
        survey.note("alternate_route_lost", exchange=source.name, target=source.alternate or "")
