"""Queues that are not stored, and their bindings: each node announces its own.

They cost no write to etcd, but for a claim on a name that a client chose. They go when their node
does. An announcement waits at its receiver for the revision of etcd that its sender had applied.
Its handler must not wait, or a later message about the same queue would overtake it.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from msgspec import Struct

from leveret.broker.binding import Binding
from leveret.broker.definitions.restore import restore_binding, restore_queue
from leveret.broker.definitions.vhost import VirtualHost
from leveret.broker.errors import not_found
from leveret.broker.queue.queue import Queue
from leveret.broker.records import BindingRecord, QueueRecord
from leveret.broker.session.client import Client
from leveret.cluster.definitions.local_records import binding_record, queue_record, resolve_binding
from leveret.cluster.definitions.name_claims import NameClaims
from leveret.cluster.definitions.proposer import CoalescedTask
from leveret.cluster.membership.peer import Peer
from leveret.runtime.future import Future

if TYPE_CHECKING:
    from leveret.cluster.definitions.registry import ClusterRegistry


class BindingChange(Struct):
    """A binding, with the ids of its ends."""

    record: BindingRecord
    source_id: int
    queue_id: int
    exists: bool = True


class Announcement(Struct):
    record: QueueRecord
    durable: bool = False
    exclusive: bool = False
    is_reply_queue: bool = False
    binding_ids: list[int] = []  # Each follows as a `BindingChange`, so that no message is large.


def binding_change(vhost: str, binding: Binding, exists: bool = True) -> BindingChange:
    ends = binding.source.id, binding.destination.id
    return BindingChange(binding_record(vhost, binding), *ends, exists)


class TransientQueues:
    def __init__(self, registry: ClusterRegistry) -> None:
        self._registry = registry
        self._broker = registry.broker
        self._members = members = registry.members
        self._local: dict[int, Queue] = {}
        self._flush = CoalescedTask(registry.proposer, members.flush)
        self._claims = NameClaims(registry, self._local)
        self._remote: dict[str, dict[int, Queue]] = {}  # By node.
        members.handle("temporary.queue", Announcement, self._on_queue, in_step=True)
        members.handle("temporary.link", BindingChange, self._on_link, in_step=True)
        members.handle("temporary.gone", int, self._on_gone, in_step=True)
        members.handle("temporary.only", list[int], self._on_only, in_step=True)
        members.on_up.append(self._announce_all)
        members.on_gone.append(partial(self._on_only, kept=[]))
        self._broker.on_vhost_deleted.append(self._forget_deleted)

    # This node's own

    def create(self, record: QueueRecord, durable: bool, owner: Client | None) -> Queue:
        queue = restore_queue(self._broker.vhosts[record.vhost], record, durable, owner)
        self._broker.churn.queue_created += 1
        queue.committed = self.announce(queue)
        return queue

    async def create_named(self, record: QueueRecord, durable: bool, owner: Client | None) -> None:
        """Unless a queue turns out to have that name."""
        vhost = self._registry.vhost(record.vhost)

        def create_if_wanted() -> None:
            is_wanted = vhost.deletion is None and (owner is None or owner.is_open())
            if is_wanted and record.name not in vhost.queues:
                self.create(record, durable, owner)

        await self._claims.acquire(vhost, record.name, record.id, create_if_wanted)

    def announce(self, queue: Queue) -> Future:
        self._local[queue.id] = queue
        _describe(queue, self._members.broadcast)
        return self._flush.request()

    def delete(self, queue: Queue) -> Future:
        """Done when it is gone from this node."""
        removed = queue.vhost.removals.remove(queue)
        self.forget(queue)
        return removed

    def forget(self, queue: Queue) -> None:
        if self._local.pop(queue.id, None) is not None:
            self._members.broadcast("temporary.gone", queue.id)
            self._claims.release(queue.vhost, queue.name, queue.id)

    def change_binding(self, link: BindingChange) -> Binding | None:
        """Bind or unbind a queue of this node. None if there was nothing to unbind."""
        binding = self._apply_link(link)
        if binding is not None:
            self._members.broadcast("temporary.link", link)
        elif link.exists:
            raise not_found(
                f"no exchange '{link.record.source}' or no queue '{link.record.destination}'"
            )
        return binding

    def _announce_all(self, peer: Peer) -> None:
        queues = [queue for queue in self._local.values() if not queue.deleted]
        self._members.send(peer.name, "temporary.only", [queue.id for queue in queues])
        for queue in queues:
            _describe(queue, partial(self._members.send, peer.name))

    def _forget_deleted(self, vhost: VirtualHost) -> None:
        for queues in (self._local, *self._remote.values()):
            for queue in [queue for queue in queues.values() if queue.deleted]:
                del queues[queue.id]

    # Those of other nodes

    def _on_queue(self, peer: Peer, announcement: Announcement) -> None:
        known = self._remote.setdefault(peer.name, {})
        queue = known.get(announcement.record.id)
        if queue is None or queue.deleted:
            queue = self._adopt(announcement)
        if queue is not None:
            known[queue.id], kept = queue, set(announcement.binding_ids)
            for binding in [
                binding for binding in queue.inbound_bindings if binding.id not in kept
            ]:
                queue.vhost.removals.unbind(binding)

    def _adopt(self, announcement: Announcement) -> Queue | None:
        record = announcement.record
        vhost = self._broker.vhosts.get(record.vhost)
        if vhost is None or vhost.deletion is not None:
            return None
        if announcement.is_reply_queue:
            return vhost.add_reply_queue(record.id, record.name, record.home)
        rival = vhost.queues.get(record.name)
        if rival is not None:
            if not self._displaces(record, rival):
                return None
            self.delete(rival)
        stranger = Client(vhost, self._broker.users.local_operator)
        owner = stranger if announcement.exclusive else None
        return restore_queue(vhost, record, announcement.durable, owner)

    def _displaces(self, record: QueueRecord, rival: Queue) -> bool:
        """Word from two nodes may arrive in either order. The claim says which is later."""
        holds_name = partial(self._registry.plans.holds_name, rival.vhost, rival.name)
        if rival.stored or holds_name(rival.id):
            return False
        return rival.id not in self._local or holds_name(record.id)

    def _on_link(self, peer: Peer, link: BindingChange) -> None:
        self._apply_link(link)

    def _apply_link(self, link: BindingChange) -> Binding | None:
        """None if either end is gone."""
        vhost = self._broker.vhosts.get(link.record.vhost)
        binding = None if vhost is None else resolve_binding(vhost, link.record)
        if vhost is None or binding is None:
            return None
        if (binding.source.id, binding.destination.id) != (link.source_id, link.queue_id):
            return None
        current = binding.source.bindings.get(binding.identity())
        if current is None and link.exists:
            restore_binding(vhost, binding)
        elif current is not None and not link.exists:
            vhost.removals.unbind(current)
        return binding

    def _on_gone(self, peer: Peer, queue_id: int) -> None:
        queue = self._remote.get(peer.name, {}).pop(queue_id, None)
        if queue is not None and not queue.deleted:
            queue.vhost.removals.remove(queue)

    def _on_only(self, peer: Peer, kept: list[int]) -> None:
        for queue_id in self._remote.get(peer.name, {}).keys() - set(kept):
            self._on_gone(peer, queue_id)


def _describe(queue: Queue, send: Callable[[str, object], None]) -> None:
    vhost = queue.vhost
    flags = queue.durable, queue.exclusive_owner is not None, queue.name in vhost.reply_queues
    binding_ids = [int(binding.id) for binding in queue.inbound_bindings]
    send("temporary.queue", Announcement(queue_record(queue), *flags, binding_ids))
    for binding in queue.inbound_bindings:
        send("temporary.link", binding_change(vhost.name, binding))
