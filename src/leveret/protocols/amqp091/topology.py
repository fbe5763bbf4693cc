"""The methods that declare, bind, purge and delete."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Final

from leveret.broker.definitions.declarations import require_not_default_exchange
from leveret.broker.errors import describe, not_found
from leveret.broker.session import topology
from leveret.message.message import DIRECT_REPLY_TO
from leveret.protocols.amqp091 import methods
from leveret.protocols.amqp091.methods import Method
from leveret.runtime.future import Future

if TYPE_CHECKING:
    from leveret.protocols.amqp091.channel import Channel


def queue_name(channel: Channel, name: str) -> str:
    """An empty name means the queue last declared on this channel."""
    if not name and not channel.last_queue_name:
        raise not_found("no previously declared queue")
    return name or channel.last_queue_name


def _one_line(name: str) -> str:
    return name.replace("\r", "").replace("\n", "")


def _answer(
    channel: Channel, no_wait: bool, after: Future | None, method: Method, *values: object
) -> None:
    if not no_wait:
        channel.reply(method.frame(channel.number, *values), after)
    elif after is not None and channel.vhost.broker.peers is not None:
        channel.reply(b"", after)  # In a cluster, it takes effect only then.


def _declare_exchange(
    channel: Channel,
    name: str,
    exchange_type: str,
    passive: bool,
    durable: bool,
    auto_delete: bool,
    internal: bool,
    no_wait: bool,
    arguments: bytes,
) -> None:
    name = _one_line(name)
    if passive:
        require_not_default_exchange(name)
        committed = channel.vhost.exchange(name).committed
    else:
        committed = topology.declare_exchange(
            channel.client, name, exchange_type, durable, auto_delete, internal, arguments
        )
    _answer(channel, no_wait, committed, methods.EXCHANGE_DECLARE_OK)


def _delete_exchange(channel: Channel, name: str, if_unused: bool, no_wait: bool) -> None:
    committed = topology.delete_exchange(channel.client, _one_line(name), if_unused)
    _answer(channel, no_wait, committed, methods.EXCHANGE_DELETE_OK)


def _bind_exchange(
    channel: Channel, destination: str, source: str, key: str, no_wait: bool, arguments: bytes
) -> None:
    start, end = _one_line(source), _one_line(destination)
    committed = topology.bind(channel.client, start, end, False, key, arguments)
    _answer(channel, no_wait, committed, methods.EXCHANGE_BIND_OK)


def _unbind_exchange(
    channel: Channel, destination: str, source: str, key: str, no_wait: bool, arguments: bytes
) -> None:
    start, end = _one_line(source), _one_line(destination)
    committed = topology.unbind(channel.client, start, end, False, key, arguments)
    _answer(channel, no_wait, committed, methods.EXCHANGE_UNBIND_OK)


def _declare_queue(
    channel: Channel,
    name: str,
    passive: bool,
    durable: bool,
    exclusive: bool,
    auto_delete: bool,
    no_wait: bool,
    arguments: bytes,
) -> None:
    vhost, name = channel.vhost, _one_line(name)
    if name.startswith(DIRECT_REPLY_TO):  # A responder's way to ask whether the caller is there.
        if name != DIRECT_REPLY_TO and name not in vhost.reply_queues:
            raise not_found(f"no {describe('queue', name, vhost.name)}")
        _answer(channel, no_wait, None, methods.QUEUE_DECLARE_OK, name, 0, 1)
        return
    if passive:
        queue = vhost.queue(name, channel.client)
    else:
        queue = topology.declare_queue(
            channel.client, name, durable, exclusive, auto_delete, arguments
        )
    channel.last_queue_name = queue.name
    counts = topology.count_queue(channel.client, queue) if name or passive else (0, 0)
    _answer(channel, no_wait, queue.committed, methods.QUEUE_DECLARE_OK, queue.name, *counts)


def _bind_queue(
    channel: Channel, name: str, source: str, key: str, no_wait: bool, arguments: bytes
) -> None:
    name, key = _binding_of(channel, name, key)
    committed = topology.bind(channel.client, _one_line(source), name, True, key, arguments)
    _answer(channel, no_wait, committed, methods.QUEUE_BIND_OK)


def _unbind_queue(channel: Channel, name: str, source: str, key: str, arguments: bytes) -> None:
    name, key = _binding_of(channel, name, key)
    committed = topology.unbind(channel.client, _one_line(source), name, True, key, arguments)
    _answer(channel, False, committed, methods.QUEUE_UNBIND_OK)


def _purge_queue(channel: Channel, name: str, no_wait: bool) -> None:
    count, committed = topology.purge_queue(channel.client, queue_name(channel, name))
    _answer(channel, no_wait, committed, methods.QUEUE_PURGE_OK, count)


def _delete_queue(
    channel: Channel, name: str, if_unused: bool, if_empty: bool, no_wait: bool
) -> None:
    name = queue_name(channel, _one_line(name))
    count, committed = topology.delete_queue(channel.client, name, if_unused, if_empty)
    _answer(channel, no_wait, committed, methods.QUEUE_DELETE_OK, count)


def _binding_of(channel: Channel, name: str, key: str) -> tuple[str, str]:
    """With neither a queue nor a key, both are the name of the last queue."""
    queue = queue_name(channel, _one_line(name))
    return queue, key if name or key else queue


TOPOLOGY_HANDLERS: Final[list[tuple[Method, Callable[..., None]]]] = [
    (methods.EXCHANGE_DECLARE, _declare_exchange),
    (methods.EXCHANGE_DELETE, _delete_exchange),
    (methods.EXCHANGE_BIND, _bind_exchange),
    (methods.EXCHANGE_UNBIND, _unbind_exchange),
    (methods.QUEUE_DECLARE, _declare_queue),
    (methods.QUEUE_BIND, _bind_queue),
    (methods.QUEUE_UNBIND, _unbind_queue),
    (methods.QUEUE_PURGE, _purge_queue),
    (methods.QUEUE_DELETE, _delete_queue),
]
