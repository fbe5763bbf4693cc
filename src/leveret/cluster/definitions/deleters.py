"""Tells the nodes that hold a queue's messages who is deleting it, since they emit that event."""

import asyncio

from msgspec import Struct

from leveret.broker.definitions.topology_events import count_local_messages
from leveret.broker.definitions.vhost import VirtualHost
from leveret.broker.events.actor import decode_actor
from leveret.broker.queue.queue import Queue
from leveret.broker.queue.queue_events import has_outdated_owner
from leveret.cluster.membership.members import Members
from leveret.cluster.membership.peer import Peer

_OF_QUEUE = "queue.deleter"
_OF_VHOST = "vhost.deleter"
_ANSWER_SECONDS = 1.0


class _Deleter(Struct):
    """Who deletes the queue or the virtual host that has this id."""

    id: int
    actor: bytes


class Deleters:
    """Sends and receives these notices. Release 0.1 refuses them, which is harmless."""

    def __init__(
        self, members: Members, vhosts: dict[str, VirtualHost], local_queues: dict[int, Queue]
    ) -> None:
        self._members = members
        self._vhosts = vhosts
        self._local_queues = local_queues
        members.handle(_OF_QUEUE, _Deleter, self._on_queue_deleter, after_metadata=True)
        members.handle(_OF_VHOST, _Deleter, self._on_vhost_deleter, after_metadata=True)

    def hand_to_owner(self, queue: Queue) -> None:
        """Leave the event of another node's queue to that node, if it emits events.

        Call this before the deletion.
        """
        if has_outdated_owner(queue) and queue.backend.is_reachable():
            return
        actor = queue.deleted_by
        queue.note_deleter(None)
        if actor is not None:
            self._members.send(queue.owner_node, _OF_QUEUE, _Deleter(queue.id, actor.encode()))

    async def tell_peers(self, vhost: VirtualHost) -> None:
        """Tell every node that is up who deletes a virtual host, and note which have answered."""
        if vhost.deleter is None:
            return
        deleter = _Deleter(vhost.record.id, vhost.deleter.encode())

        async def tell(node: str) -> None:
            messages = await self._members.try_call(node, _OF_VHOST, deleter, int, _ANSWER_SECONDS)
            if messages is not None:
                vhost.nodes_told_of_deleter[node] = messages

        vhost.nodes_told_of_deleter.clear()
        await asyncio.gather(*map(tell, sorted(self._members.peers)))

    def _on_queue_deleter(self, peer: Peer, deleter: _Deleter) -> None:
        queue = self._local_queues.get(deleter.id)
        if queue is not None and queue.pending_delete is None:
            queue.note_deleter(decode_actor(deleter.actor))

    def _on_vhost_deleter(self, peer: Peer, deleter: _Deleter) -> int:
        """Note the deleter, and return how many messages this node has in the virtual host."""
        for vhost in self._vhosts.values():
            if vhost.record.id == deleter.id and vhost.deletion is None:
                vhost.deleter = decode_actor(deleter.actor)
                vhost.is_deletion_requested_here = False
                return count_local_messages(vhost.queues_and_delay_queues())
        return 0
