"""Declaring, binding, purging and deleting on a client's behalf, with its rights checked.

A call that changes a stored definition returns what its answer must wait for.
"""

from leveret.broker.access.permissions import CONFIGURE, READ
from leveret.broker.queue.queue import Queue
from leveret.broker.session.client import Client
from leveret.runtime.future import Future, NotYetError


def readable_queue(client: Client, name: str) -> Queue:
    """For a get, a consume, a purge or a look at its messages."""
    client.require_permission(READ, "queue", name)
    return client.queue(name)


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
        queue.require_known_to_owner()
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
    removal = vhost.removals.pending("queue", name)
    if removal is not None:
        raise NotYetError(removal)
    if name not in vhost.queues:
        return 0, vhost.registry.last_removal()
    queue = client.queue(name)
    if queue.remote is not None:
        queue.require_known_to_owner()
        return queue.remote.delete(client, if_unused, if_empty), None
    queue.require_no_pending_delete()
    count = queue.ready_count() + queue.delayed()
    return count, vhost.delete_queue(queue, if_unused=if_unused, if_empty=if_empty, seal=seals)
