"""Carrying out a definitions file, once all of it is known to be valid.

As in RabbitMQ, a queue or an exchange that exists stays as it is; anything else is overwritten.
"""

import logging
from functools import partial

from msgspec.structs import astuple, replace

from leveret.broker.access.users import User
from leveret.broker.binding import Destination
from leveret.broker.broker import Broker
from leveret.broker.errors import precondition_failed
from leveret.broker.records import PermissionRecord, PolicyRecord
from leveret.broker.vhost import VirtualHost
from leveret.management import changes
from leveret.management.call import Shared
from leveret.management.definitions.plan import NewBinding, NewExchange, NewQueue, Plan

_log = logging.getLogger("leveret.definitions")


async def import_definitions(
    shared: Shared, text: bytes | bytearray, importer: User, only_vhost: str | None
) -> None:
    """Raises `RefusalError`, naming the entry, and then has changed nothing."""
    broker = shared.context.broker
    async with shared.importing:
        plan = Plan(broker, importer, only_vhost)
        await plan.read(text, shared.pacer)
        await _apply_settings(shared, plan, importer)
        await _apply_parameters(shared, plan.parameters)
        await _apply_topology(shared, plan)
        # Last, or a shovel would declare its queues before the file does, without their arguments.
        await _apply_parameters(shared, plan.component_parameters)
        await shared.context.wait(broker.store.journal.committed())
    if plan.left_out:
        _log.warning(
            "Left out %d imported entries with the reserved prefix 'amq.', or bindings of such.",
            plan.left_out,
        )


async def _apply_settings(shared: Shared, plan: Plan, importer: User) -> None:
    context, broker, each = shared.context, shared.context.broker, shared.pacer.each
    async for vhost in each(plan.vhosts.values()):
        changes.put_vhost(broker, vhost, importer)
    async for user, password in each(plan.users.values()):
        hashed = await changes.hash_password(context, password)
        changes.put_user(broker, replace(user, **hashed), password)
    async for permission in each(plan.permissions):
        _open_vhost(broker, permission.vhost)
        if permission.user not in broker.users.by_name:
            raise precondition_failed(f"user '{permission.user}' was deleted during the import")
        if isinstance(permission, PermissionRecord):
            broker.users.set_permission(permission)
        else:
            broker.users.set_topic_permission(permission)


async def _apply_parameters(shared: Shared, parameters: list[changes.Parameter]) -> None:
    context, broker = shared.context, shared.context.broker
    async for parameter in shared.pacer.each(parameters):
        if parameter.vhost:
            _open_vhost(broker, parameter.vhost)
        if not _is_in_force(broker, parameter):
            await context.wait(changes.put_parameter(broker, parameter))


def _is_in_force(broker: Broker, parameter: changes.Parameter) -> bool:
    """Setting a policy walks every queue, and a file may be imported at every start."""
    if not isinstance(parameter, PolicyRecord):
        return False
    policies = broker.vhosts[parameter.vhost].policies
    current = policies.by_name.get((parameter.operator, parameter.name))
    return current is not None and replace(current.record, id=parameter.id) == parameter


async def _apply_topology(shared: Shared, plan: Plan) -> None:
    broker, each = shared.context.broker, shared.pacer.each
    async for (vhost, name), queue in each(plan.queues.items()):
        await shared.attempt(partial(_declare_queue, broker, vhost, name, queue))
    async for (vhost, name), exchange in each(plan.exchanges.items()):
        await shared.attempt(partial(_declare_exchange, broker, vhost, name, exchange))
    async for binding in each(plan.bindings):
        await shared.attempt(partial(_bind, broker, binding))


def _declare_queue(broker: Broker, vhost_name: str, name: str, queue: NewQueue) -> None:
    vhost = _open_vhost(broker, vhost_name)
    if name not in vhost.queues:
        vhost.declare_queue(name, queue.durable, None, queue.auto_delete, queue.arguments)


def _declare_exchange(broker: Broker, vhost_name: str, name: str, exchange: NewExchange) -> None:
    vhost = _open_vhost(broker, vhost_name)
    if name not in vhost.exchanges:
        vhost.declare_exchange(name, *astuple(exchange))


def _bind(broker: Broker, binding: NewBinding) -> None:
    vhost = _open_vhost(broker, binding.vhost)
    source = vhost.exchanges.get(binding.source)
    ends = vhost.queues if binding.to_queue else vhost.exchanges
    end: Destination | None = ends.get(binding.destination)
    if source is not None and end is not None:  # Either may have gone since it was checked.
        vhost.bind(source, end, binding.key, binding.arguments)


def _open_vhost(broker: Broker, name: str) -> VirtualHost:
    vhost = broker.vhosts.get(name)
    if vhost is None or vhost.deletion is not None:
        raise precondition_failed(f"vhost '{name}' was deleted during the import")
    return vhost
