"""Queues that are not stored, and their bindings. Each node announces its own to the others.

They cost no write to etcd, except for a claim on a name that a client chose, and they go when their
node does. An announcement waits at its receiver for the revision of etcd that its sender had
applied. Its handler must not wait, or a later message about the same queue would overtake it.
A node that has no link to the owner reads them from a snapshot: see `transient_snapshots`.
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from msgspec import Struct, msgpack
from msgspec.structs import replace

from leveret.broker.binding import Binding
from leveret.broker.broker import Broker
from leveret.broker.definitions.declarations import QueueDeclaration
from leveret.broker.definitions.restore import restore_binding, restore_queue
from leveret.broker.definitions.topology_events import emit_queue_lost
from leveret.broker.definitions.vhost import VirtualHost, vhost_of
from leveret.broker.errors import not_found
from leveret.broker.queue.queue import Queue
from leveret.broker.records import BindingRecord, QueueRecord
from leveret.broker.routing.exchange import binding_record
from leveret.broker.session.client import Client
from leveret.cluster.definitions.keys import transient_snapshot_key
from leveret.cluster.definitions.local_records import queue_record, resolve_binding
from leveret.cluster.definitions.name_claims import NameClaims
from leveret.cluster.definitions.plans import Plans
from leveret.cluster.definitions.proposer import CoalescedTask, Proposer
from leveret.cluster.definitions.temporary_changes import TemporaryChanges
from leveret.cluster.definitions.transient_snapshots import Snapshot, SnapshotWriter
from leveret.cluster.membership.members import Members
from leveret.cluster.membership.peer import Peer
from leveret.runtime.future import Future

# The topics of the messages between nodes.
_QUEUE_EXISTS = "temporary.queue"
_BINDING_CHANGED = "temporary.link"
_QUEUE_DELETED = "temporary.gone"
_ALL_QUEUE_IDS = "temporary.only"  # The sender has no transient queues but these.


class BindingChange(Struct):
    """A bind or an unbind. The ids tell its ends from later ones with the same names."""

    record: BindingRecord
    source_id: int
    queue_id: int
    exists: bool = True
    version: int = 0  # As in `Announcement`.


class Announcement(Struct):
    """Tells another node that a transient queue exists."""

    record: QueueRecord
    durable: bool = False
    exclusive: bool = False
    is_reply_queue: bool = False
    binding_ids: list[int] = []  # Each follows as a `BindingChange`, so that no message is large.
    version: int = 0  # Of the sender's queues. Release 0.1 neither sends nor reads it.


_SnapshotQueues = list[tuple[Announcement, list[BindingChange]]]


@dataclass
class _PeerQueues:
    """The transient queues of one boot of another node."""

    boot_id: str
    by_id: dict[int, Queue] = field(default_factory=dict)
    version: int = 0  # The highest that has arrived.
    snapshot_revision: int = 0  # Of the last snapshot that was read.


def binding_change(binding: Binding, *, exists: bool) -> BindingChange:
    return BindingChange(binding_record(binding), binding.source.id, binding.destination.id, exists)


class TransientQueues:
    """The transient queues of this node, and those that other nodes have announced."""

    def __init__(
        self,
        broker: Broker,
        members: Members,
        proposer: Proposer,
        plans: Plans,
        changes: TemporaryChanges,
    ) -> None:
        self._broker = broker
        self._members = members
        self._plans = plans
        self._local: dict[int, Queue] = {}  # By id.
        self._remote: dict[str, _PeerQueues] = {}  # By node.
        self.snapshots = SnapshotWriter(members, proposer, self._encode_queues)
        self._flush = CoalescedTask(proposer, self._wait_until_known)
        # While a claim was lost, other nodes may have replaced the queue with a namesake.
        self._claims = NameClaims(
            members,
            proposer,
            plans,
            changes,
            self._local,
            on_reacquired=self.announce,
            on_lost=self.delete,
        )
        members.handle(_QUEUE_EXISTS, Announcement, self._on_queue_exists, after_metadata=True)
        members.handle(
            _BINDING_CHANGED, BindingChange, self._on_binding_changed, after_metadata=True
        )
        members.handle(_QUEUE_DELETED, int, self._on_queue_deleted, after_metadata=True)
        members.handle(_ALL_QUEUE_IDS, list[int], self._keep_only, after_metadata=True)
        members.on_up.append(self._announce_all)
        members.on_reevaluated.append(self._follow_unlinked_peers)
        broker.admin_records.on_vhost_deleted.append(self._on_vhost_deleted)

    # The queues of this node

    def create(
        self, vhost: VirtualHost, record: QueueRecord, declaration: QueueDeclaration
    ) -> None:
        """Create a queue whose name no other node can have."""
        queue = restore_queue(
            vhost, record, durable=declaration.durable, exclusive_owner=declaration.exclusive_owner
        )
        self._broker.churn.queue_created += 1
        committed = self.announce(queue)
        queue.set_declare_commit(committed)
        committed.then(partial(self._delete_if_refused, queue, committed))

    def _delete_if_refused(self, queue: Queue, committed: Future) -> None:
        if committed.error is not None and not queue.deleted and not self._broker.stopping:
            self.delete(queue)

    async def claim_and_create(
        self, vhost: VirtualHost, record: QueueRecord, declaration: QueueDeclaration
    ) -> None:
        """Create a queue with a name that a client chose, unless another gets the name first."""
        owner, is_created = declaration.exclusive_owner, False

        def create_if_wanted() -> None:
            nonlocal is_created
            is_wanted = vhost.deletion is None and (owner is None or owner.is_open())
            if is_wanted and not is_created and record.name not in vhost.queues:
                is_created = True
                self.create(vhost, record, declaration)

        await self._claims.acquire(vhost, record.name, record.id, create_if_wanted)

    def announce(self, queue: Queue) -> Future:
        """Tell the other nodes of a queue. The future fails unless they all learn of it."""
        self._local[queue.id] = queue
        self.snapshots.version += 1
        self._send_announcement(queue, self._members.broadcast)
        return self._flush.request()

    def delete(self, queue: Queue) -> Future:
        """Delete a queue. The future is done when it is gone from this node."""
        removed = vhost_of(queue).removals.remove(queue)
        self.forget(queue)
        return removed

    def forget(self, queue: Queue) -> None:
        """Announce a queue's removal and release its name, if the queue was this node's."""
        if self._local.pop(queue.id, None) is not None:
            self.snapshots.version += 1
            self._members.broadcast(_QUEUE_DELETED, queue.id)
            self._claims.release(queue.vhost.name, queue.name, queue.id)

    def change_binding(self, change: BindingChange) -> Binding | None:
        """Bind or unbind a queue of this node. Return None for an unbind whose ends are gone."""
        binding = self._apply(change)
        if binding is not None:
            self.snapshots.version += 1
            self._members.broadcast(
                _BINDING_CHANGED, replace(change, version=self.snapshots.version)
            )
        elif change.exists:
            record = change.record
            raise not_found(f"no exchange '{record.source}' or no queue '{record.destination}'")
        return binding

    async def _wait_until_known(self) -> None:
        version = self.snapshots.version
        await self._members.flush()
        await self.snapshots.wait_until_known()
        self.snapshots.require_known(version)

    def _encode_queues(self) -> bytes:
        queues = [queue for queue in self._local.values() if not queue.deleted]
        return msgpack.encode([_describe(queue, self.snapshots.version) for queue in queues])

    def _send_announcement(self, queue: Queue, send: Callable[[str, object], None]) -> None:
        announcement, bindings = _describe(queue, self.snapshots.version)
        send(_QUEUE_EXISTS, announcement)
        for binding in bindings:
            send(_BINDING_CHANGED, binding)

    def _announce_all(self, peer: Peer) -> None:
        queues = [queue for queue in self._local.values() if not queue.deleted]
        self._members.send(peer.name, _ALL_QUEUE_IDS, [queue.id for queue in queues])
        for queue in queues:
            self._send_announcement(queue, partial(self._members.send, peer.name))

    def _on_vhost_deleted(self, vhost: VirtualHost) -> None:
        for queues in (self._local, *[remote.by_id for remote in self._remote.values()]):
            for queue in [queue for queue in queues.values() if queue.deleted]:
                del queues[queue.id]

    # The queues of other nodes

    def _queues_of(self, peer: Peer) -> _PeerQueues:
        """Return the queues of the peer's latest boot. Those of an earlier one are removed."""
        remote = self._remote.get(peer.name)
        if remote is None or remote.boot_id != peer.boot_id:
            self._forget_node(peer.name)
            remote = self._remote[peer.name] = _PeerQueues(peer.boot_id)
        return remote

    def _forget_node(self, node: str) -> None:
        remote = self._remote.pop(node, None)
        for queue in [] if remote is None else list(remote.by_id.values()):
            if not queue.deleted:
                if self._reports_losses_of(node):
                    emit_queue_lost(queue)
                vhost_of(queue).removals.remove(queue)

    def _reports_losses_of(self, node: str) -> bool:
        """Return whether this node is the first by name of the others that are up."""
        members = self._members
        others = [peer.name for peer in members.peers.values() if peer.is_up and peer.name != node]
        is_working = members.pause_reason is None and not self._broker.stopping
        return is_working and all(members.local_name < name for name in others)

    def _follow_unlinked_peers(self) -> None:
        """Read the snapshots of peers that have no link, and forget those that have stopped.

        The end of a peer's lease is not enough, because it may serve clients for a while longer.
        """
        peers = self._members.peers
        for node in sorted(self._remote.keys() - peers.keys()):
            self._forget_node(node)
        for peer in peers.values():
            if peer.is_up:
                self._queues_of(peer).snapshot_revision = 0
            elif peer.may_be_routing():
                self._read_snapshot(peer)
            else:
                self._forget_node(peer.name)

    def _read_snapshot(self, peer: Peer) -> None:
        remote, mirror = self._queues_of(peer), self._members.mirror
        entry = mirror.entries.get(transient_snapshot_key(peer.name))
        if entry is None or entry.mod_revision == remote.snapshot_revision:
            return
        if entry.mod_revision > mirror.revision:  # Its exchanges may not exist here yet.
            return
        remote.snapshot_revision = entry.mod_revision
        snapshot = msgpack.decode(entry.value, type=Snapshot)
        is_current = snapshot.boot_id == peer.boot_id and snapshot.version >= remote.version
        if not is_current or not snapshot.compressed_queues:
            return
        remote.version = snapshot.version
        queues = msgpack.decode(zlib.decompress(snapshot.compressed_queues), type=_SnapshotQueues)
        self._keep_only(peer, [announcement.record.id for announcement, _ in queues])
        for announcement, bindings in queues:
            self._on_queue_exists(peer, announcement)
            for binding in bindings:
                self._apply(binding)

    def _on_queue_exists(self, peer: Peer, announcement: Announcement) -> None:
        remote = self._queues_of(peer)
        known, remote.version = remote.by_id, max(remote.version, announcement.version)
        queue = known.get(announcement.record.id)
        if queue is None or queue.deleted:
            queue = self._add_remote(announcement)
        if queue is not None:
            known[queue.id], binding_ids = queue, set(announcement.binding_ids)
            for binding in list(queue.inbound_bindings):
                if binding.id not in binding_ids:
                    vhost_of(queue).removals.unbind(binding)

    def _add_remote(self, announcement: Announcement) -> Queue | None:
        record = announcement.record
        vhost = self._broker.vhosts.get(record.vhost)
        if vhost is None or vhost.deletion is not None:
            return None
        if announcement.is_reply_queue:
            return vhost.add_reply_queue(record.id, record.name, record.owner_node)
        namesake = vhost.queues.get(record.name)
        if namesake is not None:
            if not self._replaces(record, namesake):
                return None
            self.delete(namesake)
        # A client of no connection stands in for the owner, and so locks out this node's clients.
        owner = Client(vhost, self._broker.users.local_operator) if announcement.exclusive else None
        return restore_queue(vhost, record, durable=announcement.durable, exclusive_owner=owner)

    def _replaces(self, record: QueueRecord, namesake: Queue) -> bool:
        """Return whether an announced queue is newer than the one that has its name here.

        Announcements from two nodes may arrive in either order, so the claim in etcd decides.
        """
        holds_name = partial(self._plans.holds_name, record.vhost, record.name)
        if namesake.stored or holds_name(namesake.id):
            return False
        return namesake.id not in self._local or holds_name(record.id)

    def _on_binding_changed(self, peer: Peer, change: BindingChange) -> None:
        remote = self._queues_of(peer)
        remote.version = max(remote.version, change.version)
        self._apply(change)

    def _apply(self, change: BindingChange) -> Binding | None:
        """Bind or unbind on this node. Return None if either end is gone."""
        vhost = self._broker.vhosts.get(change.record.vhost)
        binding = None if vhost is None else resolve_binding(vhost, change.record)
        if vhost is None or binding is None:
            return None
        if (binding.source.id, binding.destination.id) != (change.source_id, change.queue_id):
            return None
        existing = binding.existing()
        if existing is None and change.exists:
            restore_binding(vhost, binding)
        elif existing is not None and not change.exists:
            vhost.removals.unbind(existing)
        return binding

    def _on_queue_deleted(self, peer: Peer, queue_id: int) -> None:
        queue = self._queues_of(peer).by_id.pop(queue_id, None)
        if queue is not None and not queue.deleted:
            vhost_of(queue).removals.remove(queue)

    def _keep_only(self, peer: Peer, queue_ids: list[int]) -> None:
        for queue_id in sorted(self._queues_of(peer).by_id.keys() - set(queue_ids)):
            self._on_queue_deleted(peer, queue_id)


def _describe(queue: Queue, version: int) -> tuple[Announcement, list[BindingChange]]:
    announcement = Announcement(
        queue_record(queue),
        durable=queue.durable,
        exclusive=queue.exclusive_owner is not None,
        is_reply_queue=queue.name in vhost_of(queue).reply_queues,
        binding_ids=[int(binding.id) for binding in queue.inbound_bindings],
        version=version,
    )
    return announcement, [
        binding_change(binding, exists=True) for binding in queue.inbound_bindings
    ]
