"""Queues that are not stored, and their bindings: each node announces its own.

They cost no write to etcd, but for a claim on a name that a client chose. They go when their node
does. An announcement waits at its receiver for the revision of etcd that its sender had applied.
"""

from __future__ import annotations

import contextlib
import logging
from functools import partial
from typing import TYPE_CHECKING

from msgspec import Struct

from leveret.broker.binding import Binding
from leveret.broker.client import Client
from leveret.broker.errors import RefusalError, not_found
from leveret.broker.queue import Queue
from leveret.broker.records import BindingRecord, QueueRecord
from leveret.broker.restoring import restore_binding, restore_queue
from leveret.broker.vhost import VirtualHost
from leveret.cluster.definitions.keys import name_key
from leveret.cluster.definitions.records import binding_in, binding_record, queue_record
from leveret.cluster.membership.peer import Peer
from leveret.runtime.pending import Pending

if TYPE_CHECKING:
    from leveret.cluster.definitions.registry import ClusterRegistry

_QUEUES_PER_MESSAGE = 200

_log = logging.getLogger("leveret.cluster")


class Link(Struct):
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
    links: list[Link] = []


def link_of(vhost: str, binding: Binding, exists: bool = True) -> Link:
    return Link(binding_record(vhost, binding), binding.source.id, binding.destination.id, exists)


class Temporaries:
    def __init__(self, registry: ClusterRegistry) -> None:
        self._registry = registry
        self._broker = registry.broker
        self._members = members = registry.members
        self._own: dict[int, Queue] = {}
        self._claimed: set[int] = set()  # The ids of those whose names a client chose.
        self._theirs: dict[str, dict[int, Queue]] = {}  # By node.
        members.handle("temporary.queues", list[Announcement], self._on_queues, in_step=True)
        members.handle("temporary.link", Link, self._on_link, in_step=True)
        members.handle("temporary.gone", int, self._on_gone, in_step=True)
        members.handle("temporary.only", list[int], self._on_only, in_step=True)
        members.on_up.append(self._tell_all)
        members.on_gone.append(partial(self._on_only, kept=[]))
        members.on_lease.append(self._on_lease)
        self._broker.on_vhost_deleted.append(self._forget_deleted)

    # This node's own

    def create(self, record: QueueRecord, durable: bool, owner: Client | None) -> Queue:
        queue = restore_queue(self._broker.vhosts[record.vhost], record, durable, owner)
        self._broker.churn.queue_created += 1
        queue.committed = self.announce(queue)
        return queue

    async def create_named(self, record: QueueRecord, durable: bool, owner: Client | None) -> None:
        """Unless a queue turns out to have that name."""
        registry, vhost = self._registry, self._registry.vhost(record.vhost)
        await registry.proposer.agree(
            partial(registry.plans.claim_name, vhost, record.name, record.id)
        )
        if not registry.plans.holds_name(vhost, record.name, record.id):
            return
        is_wanted = vhost.deletion is None and (owner is None or owner.is_open())
        if is_wanted and record.name not in vhost.queues:
            self._claimed.add(record.id)
            self.create(record, durable, owner)
        else:
            await self._release(vhost, record.name, record.id)

    def announce(self, queue: Queue) -> Pending:
        self._own[queue.id] = queue
        self._members.broadcast("temporary.queues", [_announcement(queue)])
        return self._registry.proposer.start(self._members.flush())

    def delete(self, queue: Queue) -> Pending:
        removed = queue.vhost.removals.remove(queue)
        self._own.pop(queue.id, None)
        self._members.broadcast("temporary.gone", queue.id)
        if queue.id in self._claimed:
            self._claimed.remove(queue.id)
            self._members.spawn(self._release(queue.vhost, queue.name, queue.id))
        return removed.joined(self._registry.settled())

    def link(self, link: Link) -> Binding:
        """Bind or unbind a queue of this node."""
        binding = self._apply_link(link)
        if binding is None:
            raise not_found(
                f"no exchange '{link.record.source}' or no queue '{link.record.destination}'"
            )
        self._members.broadcast("temporary.link", link)
        return binding

    def _tell_all(self, peer: Peer) -> None:
        queues = [queue for queue in self._own.values() if not queue.deleted]
        self._members.send(peer.name, "temporary.only", [queue.id for queue in queues])
        for start in range(0, len(queues), _QUEUES_PER_MESSAGE):
            some = queues[start : start + _QUEUES_PER_MESSAGE]
            self._members.send(peer.name, "temporary.queues", list(map(_announcement, some)))

    async def _release(self, vhost: VirtualHost, name: str, queue_id: int) -> None:
        plan = partial(self._registry.plans.release_name, vhost, name, queue_id)
        while plan() is not None:
            with contextlib.suppress(RefusalError):
                await self._registry.proposer.agree(plan)

    def _on_lease(self) -> None:
        self._members.spawn(self._claim_again())

    async def _claim_again(self) -> None:
        """The claims went with the old lease. A queue whose name was taken meanwhile is deleted."""
        plans = self._registry.plans
        for queue in [self._own[queue_id] for queue_id in self._claimed]:
            claim = partial(plans.claim_name, queue.vhost, queue.name, queue.id)
            while not queue.deleted and not plans.holds_name(queue.vhost, queue.name, queue.id):
                if name_key(queue.vhost.name, queue.name) in self._members.mirror.entries:
                    _log.warning("Deleted %r: another node has its name.", queue.description())
                    self.delete(queue)
                    break
                with contextlib.suppress(RefusalError):
                    await self._registry.proposer.agree(claim)

    def _forget_deleted(self, vhost: VirtualHost) -> None:
        for queues in (self._own, *self._theirs.values()):
            for queue in [queue for queue in queues.values() if queue.deleted]:
                del queues[queue.id]
        self._claimed &= self._own.keys()

    # Those of other nodes

    async def _on_queues(self, peer: Peer, announcements: list[Announcement]) -> None:
        known = self._theirs.setdefault(peer.name, {})
        for announcement in announcements:
            queue = known.get(announcement.record.id)
            if queue is None or queue.deleted:
                queue = await self._adopt(announcement)
            if queue is not None:
                known[queue.id] = queue
                self._set_links(queue, announcement.links)

    async def _adopt(self, announcement: Announcement) -> Queue | None:
        record = announcement.record
        vhost = self._broker.vhosts.get(record.vhost)
        if vhost is None or vhost.deletion is not None:
            return None
        if announcement.is_reply_queue:
            return vhost.add_reply_queue(record.id, record.name, record.home)
        rival = vhost.queues.get(record.name)
        if rival is not None and (
            rival.stored or self._registry.plans.holds_name(vhost, rival.name, rival.id)
        ):
            return None
        if rival is not None and rival.id in self._own:
            self.delete(rival)
        if not await self._registry.applier.make_way(vhost, True, record.name):
            return None
        stranger = Client(vhost, self._broker.users.local_operator)
        owner = stranger if announcement.exclusive else None
        return restore_queue(vhost, record, announcement.durable, owner)

    def _set_links(self, queue: Queue, links: list[Link]) -> None:
        wanted = {binding.identity() for binding in map(self._apply_link, links) if binding}
        for binding in [old for old in queue.inbound if old.identity() not in wanted]:
            queue.vhost.removals.unbind(binding)

    def _on_link(self, peer: Peer, link: Link) -> None:
        self._apply_link(link)

    def _apply_link(self, link: Link) -> Binding | None:
        """None if either end is gone."""
        vhost = self._broker.vhosts.get(link.record.vhost)
        binding = None if vhost is None else binding_in(vhost, link.record)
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
        queue = self._theirs.get(peer.name, {}).pop(queue_id, None)
        if queue is not None and not queue.deleted:
            queue.vhost.removals.remove(queue)

    def _on_only(self, peer: Peer, kept: list[int]) -> None:
        for queue_id in self._theirs.get(peer.name, {}).keys() - set(kept):
            self._on_gone(peer, queue_id)


def _announcement(queue: Queue) -> Announcement:
    vhost = queue.vhost
    return Announcement(
        queue_record(queue),
        queue.durable,
        queue.owner is not None,
        queue.name in vhost.reply_queues,
        [link_of(vhost.name, binding) for binding in queue.inbound],
    )
