"""Applies a definitions file, once all of it is known to be valid.

As in RabbitMQ, an existing queue or exchange is left as it is, and anything else is overwritten.
"""

import logging
from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from leveret.broker.access.users import User
from leveret.broker.binding import Destination
from leveret.broker.broker import Broker
from leveret.broker.definitions.declarations import QueueDeclaration
from leveret.broker.definitions.vhost import VirtualHost
from leveret.broker.errors import RefusalError, precondition_failed
from leveret.broker.events.actor import Actor
from leveret.broker.events.event import Event
from leveret.broker.records import PermissionRecord, PolicyRecord, TopicPermissionRecord
from leveret.management.definitions import changes
from leveret.management.definitions_file.plan import NewBinding, NewExchange, NewQueue, Plan
from leveret.management.definitions_file.scope import unknown_sections
from leveret.management.definitions_file.syntax import to_strict_json
from leveret.management.handling.call import SharedState
from leveret.runtime.future import Future

_CHANGES_AT_ONCE = 512

_AT_START = Actor(
    "", "broker", reason="the definitions file was imported at the start", is_operator=True
)

_T = TypeVar("_T")

_log = logging.getLogger("leveret.definitions")


async def import_at_start(shared: SharedState, text: bytes) -> None:
    """Import a definitions file as the broker starts.

    An invalid file changes nothing, and raises a `RefusalError` that names the entry. A file with
    no known section only gets a warning, so that it does not stop the broker from starting.
    """
    broker = shared.broker
    async with shared.importing:
        plan = Plan(broker, broker.users.local_operator, None)
        await read_file(shared, plan, text, requires_section=False)
        await hash_passwords(shared, plan)
        await apply_plan(shared, plan, broker.users.local_operator, _AT_START)
    if not text:
        _log.warning("An imported definitions file is empty.")


async def read_file(
    shared: SharedState, plan: Plan, text: bytes | bytearray, *, requires_section: bool
) -> None:
    """Parse and check a file, and fill in the plan."""
    strict_json = await shared.context.run_in_thread(partial(to_strict_json, text))
    plan.omissions += unknown_sections(
        strict_json, requires_section=requires_section, is_strict=plan.is_strict
    )
    await plan.read(strict_json, shared.slicer)


async def hash_passwords(shared: SharedState, plan: Plan) -> None:
    async for name, (user, password) in shared.slicer.iterate(list(plan.users.items())):
        hashed = await changes.hash_password(shared.context, password)
        plan.users[name] = replace(user, **hashed), password


async def apply_plan(shared: SharedState, plan: Plan, importer: User, actor: Actor) -> None:
    """Make the changes in a plan, which must have been through `hash_passwords`."""
    broker = shared.broker
    counts: dict[str, object] = {
        kind: len(getattr(plan, kind))
        for kind in (
            "vhosts",
            "users",
            "permissions",
            "policies",
            "queues",
            "exchanges",
            "bindings",
        )
    }
    broker.events.emit(Event("definitions.imported", actor, details=counts))
    policies, existing = plan.policies.values(), set(broker.vhosts)
    # Policies go first: what their limits drop has just been counted, and queues may be growing.
    await _apply_policies(
        shared, (policy for policy in policies if policy.vhost in existing), actor
    )
    await _apply_settings(shared, plan, importer, actor)
    await _apply_parameters(shared, plan.parameters, actor)
    await _apply_policies(
        shared, (policy for policy in policies if policy.vhost not in existing), actor
    )
    await _apply_topology(shared, plan, actor.because("it was imported"))
    # Shovels go last, or they would declare their queues without the file's arguments.
    await _apply_parameters(shared, plan.component_parameters, actor)
    await shared.context.wait(broker.store.journal.committed())
    for omission in plan.omissions:
        if omission.code == "unknown_section":
            broker.hint_log.warning("An import ignores the key %r.", omission.parameters["key"])
    if plan.left_out:
        _log.warning(
            "Left out %d imported entries that use the reserved name prefix 'amq.'.", plan.left_out
        )
    for warning in plan.warnings:
        broker.hint_log.warning("In the imported definitions, %s.", warning)


async def _apply_settings(shared: SharedState, plan: Plan, importer: User, actor: Actor) -> None:
    broker = shared.broker
    await _make_all(
        shared,
        plan.vhosts.values(),
        partial(changes.put_vhost, broker, creator=importer, actor=actor),
    )
    await _make_all(
        shared, plan.users.values(), lambda entry: changes.put_user(broker, *entry, actor)
    )
    await _make_all(shared, plan.permissions, partial(_permit, broker, actor))


async def _make_all(
    shared: SharedState, items: Iterable[_T], make: Callable[[_T], Future | None]
) -> None:
    """Make changes in batches, so that each batch shares one disk sync or one write to etcd."""
    async for batch in shared.slicer.batches(items, _CHANGES_AT_ONCE):
        committed: Future = Future(done=True)
        async for item in shared.slicer.iterate(batch):
            committed = committed.join(make(item) or committed)
            if committed.error is not None:
                break
        await shared.context.wait(committed)


def _permit(
    broker: Broker, actor: Actor, permission: PermissionRecord | TopicPermissionRecord
) -> Future:
    _open_vhost(broker, permission.vhost)
    if permission.user not in broker.users.by_name:
        raise precondition_failed(f"user '{permission.user}' was deleted during the import")
    return broker.put_definition(permission, actor)


async def _apply_parameters(
    shared: SharedState, parameters: list[changes.Parameter], actor: Actor
) -> None:
    async for parameter in shared.slicer.iterate(parameters):
        if parameter.vhost:
            _open_vhost(shared.broker, parameter.vhost)
        await shared.context.wait(changes.put_parameter(shared.broker, parameter, actor))


async def _apply_policies(
    shared: SharedState, records: Iterable[PolicyRecord], actor: Actor
) -> None:
    """Set policies from the highest priority down, so that no outranked limit applies briefly."""
    ranked = sorted(records, key=lambda record: (-record.priority, record.name))
    await _make_all(shared, ranked, partial(_put_policy, shared.broker, actor))


def _put_policy(broker: Broker, actor: Actor, record: PolicyRecord) -> Future | None:
    policies = _open_vhost(broker, record.vhost).policies
    current = policies.by_name.get((record.operator, record.name))
    is_in_force = current is not None and replace(current.record, id=record.id) == record
    return None if is_in_force else broker.put_definition(record, actor)


async def _apply_topology(shared: SharedState, plan: Plan, actor: Actor) -> None:
    broker = shared.broker
    spawn = broker.scheduler.spawn
    await _make_all(
        shared,
        plan.queues,
        lambda key: spawn(_declare_queue(broker, *key, plan.queues[key], actor)),
    )
    await _make_all(
        shared,
        plan.exchanges,
        lambda key: spawn(_declare_exchange(broker, *key, plan.exchanges[key], actor)),
    )
    await _make_all(shared, plan.bindings, partial(_bind, broker, actor))


async def _declare_queue(
    broker: Broker, vhost_name: str, name: str, queue: NewQueue, actor: Actor
) -> None:
    """Create a queue unless one has the name. The plan has checked `max-queues`."""
    vhost = _open_vhost(broker, vhost_name)
    if name in vhost.queues:
        return
    declaration = QueueDeclaration(
        name,
        durable=queue.durable,
        auto_delete=queue.auto_delete,
        arguments=queue.arguments,
        ignore_limit=True,
    )
    try:
        await vhost.get_or_create_queue(declaration, actor)
    except RefusalError:
        if name not in vhost.queues:  # Otherwise a client has declared it meanwhile.
            raise


async def _declare_exchange(
    broker: Broker, vhost_name: str, name: str, exchange: NewExchange, actor: Actor
) -> None:
    await _open_vhost(broker, vhost_name).removals.wait_until_free("exchange", name)
    vhost = _open_vhost(broker, vhost_name)
    if name not in vhost.exchanges:
        await vhost.declare_exchange(
            name,
            exchange.type,
            durable=exchange.durable,
            auto_delete=exchange.auto_delete,
            internal=exchange.internal,
            arguments=exchange.arguments,
            actor=actor,
        )


def _bind(broker: Broker, actor: Actor, binding: NewBinding) -> Future | None:
    vhost = _open_vhost(broker, binding.vhost)
    source = vhost.exchanges.get(binding.source)
    ends = vhost.queues if binding.to_queue else vhost.exchanges
    end: Destination | None = ends.get(binding.destination)
    if source is None or end is None:  # Either may have gone since it was checked.
        return None
    return vhost.bind(source, end, binding.key, binding.arguments, actor)


def _open_vhost(broker: Broker, name: str) -> VirtualHost:
    vhost = broker.vhosts.get(name)
    if vhost is None or vhost.deletion is not None:
        raise precondition_failed(f"vhost '{name}' was deleted during the import")
    return vhost
