"""Works out what an import would create, replace and leave out, and what messages it drops."""

from collections import defaultdict
from collections.abc import Iterator

from msgspec.structs import replace

from leveret.broker.access.users import ADMINISTRATOR
from leveret.broker.binding import Destination
from leveret.broker.broker import Broker
from leveret.broker.records import AdminRecord, ParameterRecord, PermissionRecord, PolicyRecord
from leveret.management.definitions.changes import Parameter, VhostLimits
from leveret.management.definitions.schemas import limits_of
from leveret.management.definitions_file.plan import NewBinding, Plan
from leveret.management.impact.analysis import ImpactAnalysis
from leveret.management.impact.components import analyse_parameter, component_of
from leveret.management.impact.policies import analyse_policies
from leveret.management.impact.report import LISTED_MAX, Imported, SectionCounts, note

# An entry's section, whether it exists already, and whether that would stay as it is.
_EntryStatus = tuple[str, bool, bool]


async def analyse_import(analysis: ImpactAnalysis, plan: Plan) -> None:
    call, sections = analysis.call, defaultdict[str, SectionCounts](SectionCounts)
    async for section, exists, is_same in call.slicer.iterate(_statuses(call.broker, plan)):
        counts = sections[section]
        counts.created += not exists
        counts.replaced += exists and not is_same
        counts.unchanged += is_same
    for section, count in plan.existing.items():
        sections[section].unchanged += count
    left_out = [
        *plan.omissions,
        *(note("entry_changed", problem=warning) for warning in plan.warnings),
    ]
    left_out += [note("reserved_names", count=plan.left_out)] if plan.left_out else []
    analysis.imported = Imported(dict(sections), left_out[:LISTED_MAX])
    _note_own_user(analysis, plan)
    await _analyse_parameters(analysis, plan)
    by_vhost = defaultdict[str, list[PolicyRecord]](list)
    for record in plan.policies.values():
        by_vhost[record.vhost].append(record)
    for name, records in by_vhost.items():
        if name in call.broker.vhosts:
            await analyse_policies(analysis, call.broker.vhosts[name], put=records)


def _note_own_user(analysis: ImpactAnalysis, plan: Plan) -> None:
    importer = analysis.call.user
    if importer.name in plan.users:
        record, password = plan.users[importer.name]
        if password or record.password_hash != importer.record.password_hash:
            analysis.note("own_password")
        if ADMINISTRATOR not in record.tags:
            analysis.note("own_user")


async def _analyse_parameters(analysis: ImpactAnalysis, plan: Plan) -> None:
    broker = analysis.broker
    async for record in analysis.slicer.iterate(plan.component_parameters):
        if isinstance(record, ParameterRecord) and component_of(broker, record) is not None:
            key = record.vhost, record.component, record.name
            if key in broker.parameters.by_key:
                await analyse_parameter(analysis, key, record)
            else:
                analysis.note("shovel_starts", shovel=record.name)


def _statuses(broker: Broker, plan: Plan) -> Iterator[_EntryStatus]:
    users = broker.users.by_name
    for name, record in plan.vhosts.items():
        yield _compared("vhosts", record, broker.vhosts.get(name))
    for name, (user, password) in plan.users.items():
        section, exists, is_same = _compared("users", user, users.get(name))
        yield section, exists, is_same and not password
    for permission in plan.permissions:
        holder = users.get(permission.user)
        if isinstance(permission, PermissionRecord):
            yield _compared(
                "permissions", permission, holder and holder.permissions.get(permission.vhost)
            )
        else:
            topics = holder and holder.topic_permissions.get(
                (permission.vhost, permission.exchange)
            )
            yield _compared("topic_permissions", permission, topics)
    for parameter in (*plan.parameters, *plan.component_parameters, *plan.policies.values()):
        yield _parameter_status(broker, parameter)
    yield from (("queues", False, False) for _ in plan.queues)
    yield from (("exchanges", False, False) for _ in plan.exchanges)
    for binding in plan.bindings:
        exists = _has_binding(broker, binding)
        yield "bindings", exists, exists


def _compared(section: str, new: AdminRecord, current: object) -> _EntryStatus:
    """Compare an entry with the `record` of the object that it would replace, if there is one."""
    record: AdminRecord | None = getattr(current, "record", None)
    return section, record is not None, record is not None and replace(new, id=record.id) == record


def _parameter_status(broker: Broker, new: Parameter) -> _EntryStatus:
    vhost = broker.vhosts.get(new.vhost)
    if isinstance(new, PolicyRecord):
        policy = vhost and vhost.policies.by_name.get((new.operator, new.name))
        return _compared("parameters" if new.operator else "policies", new, policy)
    if isinstance(new, VhostLimits):
        limits = {} if vhost is None else limits_of(vhost.record)
        return "parameters", bool(limits), bool(limits) and limits == new.limits
    current = broker.parameters.get(new.vhost, new.component, new.name)
    is_same = current is not None and current.value_json == new.value_json
    return "parameters" if new.vhost else "global_parameters", current is not None, is_same


def _has_binding(broker: Broker, new: NewBinding) -> bool:
    vhost = broker.vhosts.get(new.vhost)
    if vhost is None:
        return False
    source = vhost.exchanges.get(new.source)
    end: Destination | None = (vhost.queues if new.to_queue else vhost.exchanges).get(
        new.destination
    )
    return bool(source and end and vhost.find_binding(source, end, new.key, new.arguments))
