"""Holds the changes of temporary definitions that the nodes have made without etcd.

Invariant: this node's definitions are etcd's, plus the provisional ones, less those with a
tombstone. Every node keeps both sets and writes them to etcd, so no one node's crash loses them.

A write that timed out may land at any time. So each write that creates such a definition compares
the *fence*, a key that is rewritten when etcd answers again. Until then a tombstone makes the nodes
ignore a late write. A tombstone gives no drop order, so it never deletes another node's messages.
"""

import logging
from collections.abc import Callable, Iterator

from msgspec import Struct

from leveret.broker.broker import Broker
from leveret.broker.queue.queue import Queue
from leveret.broker.records import BindingRecord, ExchangeRecord, QueueRecord, decode_record
from leveret.broker.routing.exchange import Exchange
from leveret.cluster.definitions import keys
from leveret.cluster.definitions.applier import Applier
from leveret.cluster.definitions.batches import Proposal, ProposalBatch
from leveret.cluster.definitions.local_records import binding_at
from leveret.cluster.definitions.plans import Plans
from leveret.cluster.definitions.proposer import Proposer
from leveret.cluster.membership.members import Members
from leveret.cluster.membership.peer import Peer
from leveret.cluster.metadata.operations import Change, revision_of
from leveret.cluster.tasks import Signal
from leveret.runtime.future import Future

TemporaryRecord = QueueRecord | ExchangeRecord | BindingRecord

_CHANGES_MAX = 200_000
_CHANGED = "provisional.change"

_log = logging.getLogger("leveret.cluster")


class ProvisionalChange(Struct):
    """Creates the definition at a key of etcd, or gives a queue or an exchange a tombstone."""

    key: str
    record: TemporaryRecord | None = None
    deleted_id: int = 0
    fence: int | None = None  # The sender's, if it repeats the change on a new link.


class ProvisionalDefinitions:
    """Applies provisional changes on every node, and writes them to etcd as soon as it can."""

    def __init__(
        self, broker: Broker, members: Members, proposer: Proposer, plans: Plans, applier: Applier
    ) -> None:
        self._vhosts = broker.vhosts
        self._members = members
        self._entries = members.mirror.entries
        self._proposer = proposer
        self._plans = plans
        self._applier = applier
        self._unwritten = plans.unwritten
        self._tombstones = applier.tombstones
        self._outdated: dict[str, int] = {}  # By key: the id with a tombstone that etcd has there.
        self.is_etcd_stalled = False  # It has failed a write, and taken none since.
        self.on_etcd_answered: list[Callable[[], None]] = []
        # Returns a future that is done when every node has the change of a key.
        self.when_known: Callable[[str], Future]
        self._requests = 0  # Counts the reasons to write the fence.
        self._requested = Signal()
        self._is_writing = False
        members.handle(_CHANGED, ProvisionalChange, self._on_change, after_metadata=True)
        members.on_up.append(self._repeat_all)
        members.mirror.subscribe(self._on_revision)

    def has_room(self) -> bool:
        return len(self._unwritten) + len(self._tombstones) < _CHANGES_MAX

    def is_written(self) -> bool:
        return not self._unwritten and not self._outdated

    def is_outdated(self, key: str) -> bool:
        """Return whether the queue or exchange that etcd has at a key has a tombstone."""
        return key in self._outdated

    def is_superseded(self, record_id: int) -> bool:
        return record_id in self._tombstones

    def create(self, key: str, record: TemporaryRecord) -> None:
        self._members.broadcast(_CHANGED, ProvisionalChange(key, record))
        self._create(key, record)

    def delete(self, key: str, record_id: int) -> None:
        self._members.broadcast(_CHANGED, ProvisionalChange(key, deleted_id=record_id))
        self._delete(key, record_id)

    def note_stall(self) -> None:
        if not self.is_etcd_stalled:
            _log.info("etcd takes no write. The nodes agree on temporary queues among themselves.")
        self.is_etcd_stalled = True
        self.write_fence()

    def write_fence(self) -> None:
        """Start rewriting the fence, along with all that is provisional."""
        self._requests += 1
        self._requested.fire()
        if not self._is_writing:
            self._is_writing = True
            self._members.spawn(self._write())

    # Applying changes

    def _on_change(self, peer: Peer, change: ProvisionalChange) -> None:
        if change.fence not in (None, self._fence()):
            return  # It is from before another fence: obsolete, or known to that fence's writer.
        if change.record is not None:
            self._create(change.key, change.record)
            return
        named = self._named_by(change.key)
        if isinstance(named, Queue) and named.id == change.deleted_id and _holds_messages(named):
            return  # When the others delete its key, this node writes it back as an orphan.
        self._delete(change.key, change.deleted_id)

    def _create(self, key: str, record: TemporaryRecord) -> None:
        is_in_etcd = key in self._entries and key not in self._outdated
        if is_in_etcd or record.id in self._tombstones:
            return
        if self._applier.add_if_free(key, record, self.when_known(key)):
            self._unwritten[key] = record
            self.write_fence()

    def _delete(self, key: str, record_id: int) -> None:
        self._tombstones[record_id] = key
        if self._id_in_etcd(key) == record_id:
            self._outdated[key] = record_id
        named = self._named_by(key)
        if named is not None and named.id == record_id:
            self._unwritten.pop(key, None)
            for binding in named.inbound_bindings:
                self._unwritten.pop(keys.binding_key(binding.source.vhost_name, binding), None)
            self._applier.remove(self._vhosts[keys.names_in(key)[0]], named)
        self.write_fence()

    def _repeat_all(self, peer: Peer) -> None:
        send, fence = self._members.send, self._fence()
        for record_id, key in self._tombstones.items():
            send(peer.name, _CHANGED, ProvisionalChange(key, None, record_id, fence))
        for key, record in self._unwritten.items():
            send(peer.name, _CHANGED, ProvisionalChange(key, record, 0, fence))

    def _on_revision(self, revision: int, changes: list[Change]) -> None:
        for key, _, new in changes if self._is_writing else ():
            record_id = self._id_in_etcd(key) if key.startswith(("q/", "ex/")) else 0
            outdated_id = self._outdated.pop(key, 0)
            if outdated_id not in (0, record_id):
                self._tombstones.pop(outdated_id, None)
            if self._tombstones.get(record_id) == key:
                self._outdated[key] = record_id
                self.write_fence()
            elif new is not None:
                self._unwritten.pop(key, None)

    def _named_by(self, key: str) -> Queue | Exchange | None:
        vhost_name, name = keys.names_in(key)
        vhost = self._vhosts.get(vhost_name)
        if vhost is None or vhost.deletion is not None:
            return None
        return (vhost.queues if key.startswith("q/") else vhost.exchanges).get(name)

    def _id_in_etcd(self, key: str) -> int:
        entry = self._entries.get(key)
        return 0 if entry is None else decode_record(entry.value).id

    def _fence(self) -> int:
        return revision_of(self._entries.get(keys.FENCE))

    # Writing them to etcd

    async def _write(self) -> None:
        served = None
        while served != self._requests or not self.is_written():
            served = self._requests
            await self._proposer.propose_until_done(self._plan)
            self.is_etcd_stalled = False
            for callback in self.on_etcd_answered:
                callback()
            if served == self._requests and self.is_written():
                # A node that was late to get a tombstone may still be writing its definition.
                await self._requested.wait(self._members.timing.node_lease)
        self._tombstones.clear()
        self._is_writing = False

    def _plan(self) -> Proposal:
        batch, obsolete = ProposalBatch(), list[str]()
        batch.add(self._plans.rewrite_fence())
        for proposal in self._proposals(obsolete):
            if not batch.add(proposal):
                break
        for key in obsolete:
            del self._unwritten[key]
        return Proposal(batch.compares, batch.changes)

    def _proposals(self, obsolete: list[str]) -> Iterator[Proposal]:
        """Yield the writes that can be made now, and list the keys that need none any more."""
        for key, record_id in self._outdated.items():
            yield self._plans.delete_outdated(key, record_id)
        for key, record in self._unwritten.items():
            ends = _end_keys(record)
            if any(end in self._unwritten for end in ends) or key in self._outdated:
                continue
            if self._exists(key, record):
                yield self._plans.write_provisional(key, record, ends)
            else:
                obsolete.append(key)

    def _exists(self, key: str, record: TemporaryRecord) -> bool:
        vhost = self._vhosts.get(record.vhost)
        if vhost is None or vhost.deletion is not None:
            return False
        if isinstance(record, BindingRecord):
            binding = binding_at(vhost, key, record)
            return binding is not None and binding.existing() is not None
        named = self._named_by(key)
        return named is not None and named.id == record.id


def _end_keys(record: TemporaryRecord) -> list[str]:
    """Return the keys of a binding's exchange and queue."""
    if not isinstance(record, BindingRecord):
        return []
    vhost = record.vhost
    return [keys.exchange_key(vhost, record.source), keys.queue_key(vhost, record.destination)]


def _holds_messages(queue: Queue) -> bool:
    return queue.is_local() and bool(queue.ready() + queue.delayed() + queue.unacked)
