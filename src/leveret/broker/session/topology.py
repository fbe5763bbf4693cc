"""Declaring, binding, purging and deleting on a client's behalf, with its rights checked.

A call that changes a stored definition returns what its answer must wait for.
"""

from leveret.broker.access.permissions import CONFIGURE, READ, WRITE
from leveret.broker.binding import Destination
from leveret.broker.definitions.declarations import (
    RESERVED_PREFIX,
    require_not_default_exchange,
    require_unreserved_name,
)
from leveret.broker.definitions.vhost import VirtualHost
from leveret.broker.errors import access_refused, describe, precondition_failed
from leveret.broker.queue.queue import Queue
from leveret.broker.routing.exchange import ALTERNATE_EXCHANGE_ARGUMENT
from leveret.broker.session.client import Client
from leveret.message.table import decode_value, split_table
from leveret.runtime.future import Future, NotYetError


def declare_exchange(
    client: Client,
    name: str,
    exchange_type: str,
    durable: bool,
    auto_delete: bool,
    internal: bool,
    arguments: bytes,
) -> Future | None:
    require_not_default_exchange(name)
    client.require_permission(CONFIGURE, "exchange", name)
    if name not in client.vhost.exchanges:
        _require_may_forward(client, "exchange", name, arguments, ALTERNATE_EXCHANGE_ARGUMENT)
        limit = client.vhost.broker.limits.exchanges_max
        _require_room(client.vhost, "exchange", name, len(client.vhost.exchanges), limit)
    return client.vhost.declare_exchange(
        name, exchange_type, durable, auto_delete, internal, arguments
    )


def delete_exchange(client: Client, name: str, if_unused: bool) -> Future | None:
    require_may_delete_exchange(client, name)
    return client.vhost.delete_exchange(name, if_unused)


def require_may_delete_exchange(client: Client, name: str) -> None:
    require_not_default_exchange(name)
    client.require_permission(CONFIGURE, "exchange", name)
    if name.startswith(RESERVED_PREFIX):
        subject = describe("exchange", name, client.vhost.name)
        raise access_refused(f"deletion of system {subject} not allowed").because("reserved_name")


def declare_queue(
    client: Client,
    name: str,
    durable: bool,
    exclusive: bool,
    auto_delete: bool,
    arguments: bytes,
    prefix: str = "amq.gen-",
) -> Queue:
    """An empty name asks for a new one after `prefix`. Its `committed` says when it is durable."""
    require_unreserved_name("queue", name)
    if name:
        return _declare_queue(client, name, False, durable, exclusive, auto_delete, arguments)
    # A call that is made again must be about the same queue.
    key = (prefix, durable, exclusive, auto_delete, arguments)
    earlier = client.take_answered(key)
    name = earlier if isinstance(earlier, str) else client.vhost.broker.generate_name(prefix)
    try:
        return _declare_queue(client, name, True, durable, exclusive, auto_delete, arguments)
    except NotYetError as delay:
        client.note_asked(key, name, delay.pending)
        raise


def _declare_queue(
    client: Client,
    name: str,
    is_generated: bool,
    durable: bool,
    exclusive: bool,
    auto_delete: bool,
    arguments: bytes,
) -> Queue:
    vhost = client.vhost
    client.require_permission(CONFIGURE, "queue", name)
    if name not in vhost.queues:
        _require_may_forward(client, "queue", name, arguments, "x-dead-letter-exchange")
        for limit in (vhost.record.queues_max, vhost.broker.limits.queues_max):
            _require_room(vhost, "queue", name, len(vhost.queues), limit)
    return vhost.declare_queue(
        name, durable, client if exclusive else None, auto_delete, arguments, is_generated
    )


def readable_queue(client: Client, name: str) -> Queue:
    """For a get, a consume, a purge or a look at its messages."""
    client.require_permission(READ, "queue", name)
    queue = client.vhost.queue(name, client)
    queue.require_known_to_owner()
    return queue


def count_queue(client: Client, queue: Queue) -> tuple[int, int]:
    """Its ready messages and its consumers, for a declare. This renews its lease."""
    if queue.remote is not None:
        queue.require_known_to_owner()
        return queue.remote.count(client)
    if queue.down_reason is not None:
        queue.require_undamaged()
    queue.require_no_pending_delete()
    queue.restart_idle_timer()
    return queue.ready_count(), len(queue.consumers.all)


def purge_queue(client: Client, name: str) -> tuple[int, Future | None]:
    """Also returns how many messages that took."""
    queue = readable_queue(client, name)
    if queue.remote is not None:
        return queue.remote.purge(client), None
    if queue.active_moves:
        raise NotYetError(queue.active_moves[0])
    count = queue.ready_count() + queue.delayed()
    return count, queue.purge()


def delete_queue(
    client: Client, name: str, if_unused: bool, if_empty: bool, seals: bool = False
) -> tuple[int, Future | None]:
    """Also returns how many messages it had. One that is absent is no error.

    If it `seals`, the queue takes no more messages while a cluster agrees on the deletion.
    """
    vhost = client.vhost
    client.require_permission(CONFIGURE, "queue", name)
    count = None if vhost.broker.peers is None else vhost.broker.peers.recall(client, name)
    if count is not None:
        return count, None
    vhost.removals.require_gone(True, name)
    if name not in vhost.queues:
        return 0, vhost.last_removal()
    queue = vhost.queue(name, client)
    if queue.remote is not None:
        queue.require_known_to_owner()
        return queue.remote.delete(client, if_unused, if_empty), None
    queue.require_no_pending_delete()
    count = queue.ready_count() + queue.delayed()
    return count, vhost.delete_queue(queue, if_unused, if_empty, seals)


def bind(
    client: Client, source: str, destination: str, to_queue: bool, key: str, arguments: bytes
) -> Future | None:
    vhost = client.vhost
    require_may_bind(client, source, destination, to_queue, key)
    exchange = vhost.exchange(source)
    end: Destination = vhost.queue(destination, client) if to_queue else vhost.exchange(destination)
    limit = vhost.broker.limits.bindings_max
    if (
        len(exchange.bindings) >= limit
        and vhost.find_binding(exchange, end, key, arguments) is None
    ):
        raise precondition_failed(f"{exchange.description} may have {limit} bindings").because(
            "limit_reached", kind="binding", limit=limit
        )
    return vhost.bind(exchange, end, key, arguments)


def unbind(
    client: Client, source: str, destination: str, to_queue: bool, key: str, arguments: bytes
) -> Future | None:
    """A binding that is absent is no error."""
    vhost = client.vhost
    require_may_bind(client, source, destination, to_queue, key)
    exchange = vhost.exchanges.get(source)
    end: Destination | None = (vhost.queues if to_queue else vhost.exchanges).get(destination)
    binding = (
        None
        if exchange is None or end is None
        else vhost.find_binding(exchange, end, key, arguments)
    )
    if binding is None:
        return vhost.last_removal()
    if to_queue:
        vhost.queue(destination, client)  # Refuses another connection's exclusive queue.
    return vhost.unbind(binding)


def _require_room(vhost: VirtualHost, kind: str, name: str, count: int, limit: int) -> None:
    if 0 <= limit <= count:
        raise precondition_failed(
            f"cannot declare {kind} '{name}': {kind} limit in vhost '{vhost.name}' ({limit})"
            " is reached"
        ).because("limit_reached", kind=kind, limit=limit)


def require_may_bind(
    client: Client, source: str, destination: str, to_queue: bool, key: str
) -> None:
    require_not_default_exchange(source)
    if not to_queue:
        require_not_default_exchange(destination)
    client.require_permission(WRITE, "queue" if to_queue else "exchange", destination)
    client.require_permission(READ, "exchange", source)
    exchange = client.vhost.exchanges.get(source)
    if exchange is not None:
        client.require_topic_permission(READ, exchange, key)


def _require_may_forward(
    client: Client, kind: str, name: str, arguments: bytes, argument: str
) -> None:
    """An argument that sends messages on to an exchange needs the rights of a binding."""
    exchange = decode_value(split_table(arguments).get(argument, b"V"))
    if isinstance(exchange, str):
        client.require_permission(READ, kind, name)
        client.require_permission(WRITE, "exchange", exchange)
