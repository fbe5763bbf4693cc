"""The handlers of the methods that declare, bind, purge and delete."""

from typing import Final

from leveret.broker.definitions.declarations import require_not_default_exchange
from leveret.broker.errors import describe, not_found
from leveret.broker.session import exchange_operations, queue_operations
from leveret.message.message import DIRECT_REPLY_TO
from leveret.protocols.amqp091 import methods
from leveret.protocols.amqp091.context import ChannelContext, Handler, Reply
from leveret.protocols.amqp091.methods import Method
from leveret.runtime.future import Future


def _one_line(name: str) -> str:
    """Strip line breaks from a name, as RabbitMQ does."""
    return name.replace("\r", "").replace("\n", "")


def _reply(
    channel: ChannelContext, no_wait: bool, commit: Future | None, method: Method, *fields: object
) -> Reply:
    """Return the reply to a change of definitions.

    Under no-wait nothing is sent, but the channel's later frames must still find the change made.
    """
    if no_wait:
        return Reply(b"", channel.connection.broker.registry.in_effect(commit))
    return Reply(method.frame(channel.number, *fields), commit)


async def _declare_exchange(
    channel: ChannelContext,
    name: str,
    exchange_type: str,
    passive: bool,
    durable: bool,
    auto_delete: bool,
    internal: bool,
    no_wait: bool,
    arguments: bytes,
) -> Reply:
    name = _one_line(name)
    if passive:
        require_not_default_exchange(name)
        commit = channel.client.vhost.exchange(name).declare_commit
    else:
        commit = await exchange_operations.declare_exchange(
            channel.client,
            name,
            exchange_type,
            durable=durable,
            auto_delete=auto_delete,
            internal=internal,
            arguments=arguments,
        )
    return _reply(channel, no_wait, commit, methods.EXCHANGE_DECLARE_OK)


async def _delete_exchange(
    channel: ChannelContext, name: str, if_unused: bool, no_wait: bool
) -> Reply:
    name = _one_line(name)
    commit = await exchange_operations.delete_exchange(channel.client, name, if_unused=if_unused)
    return _reply(channel, no_wait, commit, methods.EXCHANGE_DELETE_OK)


def _bind_exchange(
    channel: ChannelContext, target: str, source: str, key: str, no_wait: bool, arguments: bytes
) -> Reply:
    commit = exchange_operations.bind(
        channel.client, _one_line(source), _one_line(target), key, arguments, to_queue=False
    )
    return _reply(channel, no_wait, commit, methods.EXCHANGE_BIND_OK)


def _unbind_exchange(
    channel: ChannelContext, target: str, source: str, key: str, no_wait: bool, arguments: bytes
) -> Reply:
    commit = exchange_operations.unbind(
        channel.client, _one_line(source), _one_line(target), key, arguments, to_queue=False
    )
    return _reply(channel, no_wait, commit, methods.EXCHANGE_UNBIND_OK)


async def _declare_queue(
    channel: ChannelContext,
    name: str,
    passive: bool,
    durable: bool,
    exclusive: bool,
    auto_delete: bool,
    no_wait: bool,
    arguments: bytes,
) -> Reply:
    client, vhost, name = channel.client, channel.client.vhost, _one_line(name)
    if name.startswith(DIRECT_REPLY_TO):  # This is how a responder asks if the caller is there.
        if name != DIRECT_REPLY_TO and name not in vhost.reply_queues:
            raise not_found(f"no {describe('queue', name, vhost.name)}")
        return _reply(channel, no_wait, None, methods.QUEUE_DECLARE_OK, name, 0, 1)
    counts: tuple[int, int] | None = None
    while counts is None:  # The queue may be deleted while it is being counted.
        if passive:
            queue = client.queue(name)
        else:
            queue = await queue_operations.declare_queue(
                client,
                name,
                durable=durable,
                exclusive=exclusive,
                auto_delete=auto_delete,
                arguments=arguments,
            )
        channel.last_queue_name = queue.name
        counts = await queue_operations.count_queue(queue) if name or passive else (0, 0)
    return _reply(
        channel, no_wait, queue.declare_commit, methods.QUEUE_DECLARE_OK, queue.name, *counts
    )


def _bind_queue(
    channel: ChannelContext, name: str, source: str, key: str, no_wait: bool, arguments: bytes
) -> Reply:
    name, key = _queue_and_key(channel, name, key)
    commit = exchange_operations.bind(
        channel.client, _one_line(source), name, key, arguments, to_queue=True
    )
    return _reply(channel, no_wait, commit, methods.QUEUE_BIND_OK)


def _unbind_queue(
    channel: ChannelContext, name: str, source: str, key: str, arguments: bytes
) -> Reply:
    name, key = _queue_and_key(channel, name, key)
    commit = exchange_operations.unbind(
        channel.client, _one_line(source), name, key, arguments, to_queue=True
    )
    return Reply(methods.QUEUE_UNBIND_OK.frame(channel.number), commit)


async def _purge_queue(channel: ChannelContext, name: str, no_wait: bool) -> Reply:
    count, commit = await queue_operations.purge_queue(channel.client, channel.queue_name(name))
    return _reply(channel, no_wait, commit, methods.QUEUE_PURGE_OK, count)


async def _delete_queue(
    channel: ChannelContext, name: str, if_unused: bool, if_empty: bool, no_wait: bool
) -> Reply:
    count, commit = await queue_operations.delete_queue(
        channel.client, channel.queue_name(_one_line(name)), if_unused=if_unused, if_empty=if_empty
    )
    return _reply(channel, no_wait, commit, methods.QUEUE_DELETE_OK, count)


def _queue_and_key(channel: ChannelContext, name: str, key: str) -> tuple[str, str]:
    """Return a binding's queue and key. If both are empty, both are the last queue's name."""
    queue_name = channel.queue_name(_one_line(name))
    return queue_name, key if name or key else queue_name


TOPOLOGY_HANDLERS: Final[list[tuple[Method, Handler]]] = [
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
