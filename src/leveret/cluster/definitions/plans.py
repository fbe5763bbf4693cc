"""The etcd transaction for each change of definitions.

A plan reads the mirror of etcd, and compares in its transaction every key that it relied on. It
returns None if there is nothing to do, so it is safe to run again after a timeout.
"""

from typing import cast

import msgspec
from msgspec.structs import replace

from leveret.broker.binding import Binding, Destination
from leveret.broker.definitions.vhost import VirtualHost
from leveret.broker.errors import RefusalError, ReplyCode, describe, not_found, precondition_failed
from leveret.broker.queue.queue import Queue
from leveret.broker.records import (
    AdminRecord,
    BindingRecord,
    ExchangeRecord,
    PermissionRecord,
    QueueRecord,
    TopicPermissionRecord,
    UserRecord,
    VhostRecord,
    decode_record,
    encode_record,
)
from leveret.broker.routing.exchange import DELAYED_EXCHANGE_TYPE, Exchange, binding_record
from leveret.cluster.definitions import keys
from leveret.cluster.definitions.batches import PROPOSAL_OPERATIONS_MAX, Proposal
from leveret.cluster.definitions.proposer import Plan, RetryLaterError
from leveret.cluster.membership.members import Members
from leveret.cluster.metadata.operations import (
    Compare,
    CreatedAt,
    Delete,
    MetadataEntry,
    NoneNewer,
    Put,
    Unchanged,
)
from leveret.cluster.replica_group import ReplicaGroup


def claimed_queue_id(claim: MetadataEntry | None, boot_id: str) -> int:
    """Return the id of the queue that a name is claimed for, or 0 unless that boot claimed it."""
    queue_id, _, owner = ("" if claim is None else claim.value.decode()).partition(" ")
    return int(queue_id, 16) if owner == boot_id else 0


def is_at_queue_limit(vhost: VirtualHost) -> bool:
    return 0 <= vhost.record.queues_max <= len(vhost.queues)


class Plans:
    """Builds proposals. A `group` argument is the write that records a new replica group."""

    def __init__(self, members: Members) -> None:
        self._members = members
        self._mirror = members.mirror
        self._unchanged = members.mirror.unchanged
        # The provisional definitions, by key. A plan for one of them waits until etcd has it.
        self.unwritten: dict[str, QueueRecord | ExchangeRecord | BindingRecord] = {}

    def put_admin_record(self, record: AdminRecord) -> Proposal | None:
        """Create or change a definition. One that exists keeps its id."""
        key = keys.key_of(record)
        entry = self._mirror.entries.get(key)
        if entry is not None:
            current = decode_record(entry.value)
            record = replace(record, id=current.id)
            if record == current:
                return None
        compares: list[Compare] = [self._unchanged(key)]
        if not isinstance(record, VhostRecord | UserRecord) and record.vhost:
            compares.append(
                self._still_exists(keys.vhost_key(record.vhost), f"vhost '{record.vhost}'")
            )
        if isinstance(record, PermissionRecord | TopicPermissionRecord):
            compares.append(self._still_exists(keys.user_key(record.user), f"user '{record.user}'"))
        return Proposal(compares, [Put(key, encode_record(record))])

    def delete_admin_record(self, record: AdminRecord) -> Proposal | None:
        """Delete a definition. A user with very many permissions takes several proposals."""
        key = keys.key_of(record)
        entry = self._mirror.entries.get(key)
        if entry is None:
            return None
        compares: list[Compare] = [self._unchanged(key)]
        changes: list[Put | Delete] = [Delete(key)]
        if isinstance(record, VhostRecord):
            vhost = cast(VhostRecord, decode_record(entry.value))
            if vhost.protected_from_deletion:
                refusal = precondition_failed(f"vhost '{record.name}' is protected from deletion")
                raise refusal.because("protected")
            kinds = (*keys.IN_VHOST, keys.NAME_CLAIMS, keys.REPLICA_GROUPS)
            changes += [Delete(keys.vhost_prefix(kind, record.name), prefix=True) for kind in kinds]
            changes += [Put(keys.drop_key(node, vhost.id), b"") for node in self._all_nodes()]
        elif isinstance(record, UserRecord):
            rights, user = ("perm/", "topicperm/"), keys.escaped(record.name)
            compares += [NoneNewer(kind, self._mirror.revision) for kind in rights]
            permissions = [
                Delete(entry.key)
                for kind in rights
                for entry in self._mirror.with_prefix(kind)
                if entry.key.split("/")[2] == user
            ]
            changes = [*permissions, *changes][:PROPOSAL_OPERATIONS_MAX]
        return Proposal(compares, changes)

    def declare_queue(
        self, vhost: VirtualHost, record: QueueRecord, group: Put | None, *, is_limited: bool
    ) -> Proposal | None:
        """Create a stored queue. If `is_limited`, do so only below `max-queues`."""
        proposal = self._while_name_is_free(vhost, record.name)
        if proposal is None or (is_limited and is_at_queue_limit(vhost)):
            return None
        proposal.changes.extend([] if group is None else [group])
        proposal.changes.append(Put(keys.key_of(record), encode_record(record)))
        if (claim := keys.name_claim_key(vhost.name, record.name)) in self._mirror.entries:
            proposal.changes.append(Delete(claim))
        if is_limited:  # Touching the virtual host makes every other node count again.
            entry = self._mirror.entries[keys.vhost_key(vhost.name)]
            proposal.compares.append(self._unchanged(entry.key))
            proposal.changes.append(Put(entry.key, entry.value))
        return proposal

    def claim_name(self, vhost: VirtualHost, name: str, queue_id: int) -> Proposal | None:
        if self.holds_name(vhost.name, name, queue_id):
            return None
        proposal = self._while_name_is_free(vhost, name, queue_id)
        if proposal is not None:
            claim = f"{queue_id:x} {self._members.boot_id}".encode()
            key = keys.name_claim_key(vhost.name, name)
            proposal.changes.append(Put(key, claim, self._members.node_lease.id))
        return proposal

    def holds_name(self, vhost: str, name: str, queue_id: int) -> bool:
        claim = self._mirror.entries.get(keys.name_claim_key(vhost, name))
        return claim is not None and claim.value.startswith(f"{queue_id:x} ".encode())

    def release_name(self, key: str, queue_id: int) -> Proposal | None:
        is_held = claimed_queue_id(self._mirror.entries.get(key), self._members.boot_id) == queue_id
        return Proposal([self._unchanged(key)], [Delete(key)]) if is_held else None

    def as_leader(self, queue: Queue, epoch: int, plan: Plan) -> Proposal | None:
        """Make a plan, but refuse it unless this node still leads the queue in that epoch.

        Another leader may have had messages and consumers that this node never saw.
        """
        proposal = plan()
        if proposal is not None and not self._still_leads(queue, epoch):
            raise not_found(f"{queue.description()} has changed its leader")
        return proposal

    def touch_queue(self, queue: Queue) -> Proposal | None:
        """Rewrite a queue's key, so that no deletion that was proposed earlier can commit."""
        entry = self._entry_of(queue.vhost.name, queue.delayed_exchange or queue)
        if entry is None:
            return None
        compares: list[Compare] = [self._unchanged(entry.key), self._group_unchanged(queue)]
        return Proposal(compares, [Put(entry.key, entry.value)])

    def delete_queue(self, queue: Queue) -> Proposal | None:
        entry = self._entry_of(queue.vhost.name, queue)
        if entry is None:
            return None
        return Proposal(
            [self._unchanged(entry.key), self._group_unchanged(queue)],
            [
                Delete(entry.key),
                Delete(keys.bindings_prefix(queue.vhost.name, queue), prefix=True),
                *self._drop_orders(queue),
            ],
        )

    def declare_exchange(
        self, vhost: VirtualHost, exchange: Exchange, group: Put | None
    ) -> Proposal | None:
        current = vhost.exchanges.get(exchange.name)
        if current is not None:
            current.require_equivalent(exchange)
            return None
        owner_node = self._members.local_name if exchange.type == DELAYED_EXCHANGE_TYPE else ""
        record = replace(exchange.to_record(), owner_node=owner_node)
        key = keys.key_of(record)
        compares = [self._vhost_still_exists(vhost), Unchanged(key, 0)]
        return Proposal(compares, [*filter(None, [group]), Put(key, encode_record(record))])

    def delete_exchange(self, exchange: Exchange, *, if_unused: bool) -> Proposal | None:
        """Delete an exchange and the bindings to it. The caller deletes those from it later."""
        vhost = exchange.vhost_name
        entry = self._entry_of(vhost, exchange)
        if entry is None:
            return None
        compares: list[Compare] = [self._unchanged(entry.key)]
        if if_unused:
            if exchange.bindings:
                raise precondition_failed(f"{exchange.description} in use").because("in_use")
            compares.append(NoneNewer(keys.vhost_prefix("bind/", vhost), self._mirror.revision))
        changes: list[Put | Delete] = [
            Delete(entry.key),
            Delete(keys.bindings_prefix(vhost, exchange), prefix=True),
        ]
        if exchange.delay_queue is not None:
            compares.append(self._group_unchanged(exchange.delay_queue))
            changes += self._drop_orders(exchange.delay_queue)
        return Proposal(compares, changes)

    def touch_exchange(self, exchange: Exchange) -> Proposal:
        """Rewrite an exchange's key, so that a node that is about to auto-delete it looks again."""
        entry = self._entry_of(exchange.vhost_name, exchange)
        if entry is None:
            raise not_found(f"no {exchange.description}")
        # Only a delayed exchange's record can change. Others need not contend with each other.
        is_fixed = exchange.delay_queue is None
        same = (
            CreatedAt(entry.key, entry.create_revision) if is_fixed else self._unchanged(entry.key)
        )
        return Proposal([same], [Put(entry.key, entry.value)])

    def move_exchange(self, record: ExchangeRecord, owner_node: str) -> Proposal | None:
        """Give a delayed exchange another owner node, unless its record has changed."""
        key = keys.key_of(record)
        entry = self._mirror.entries.get(key)
        if entry is None or decode_record(entry.value) != record:
            return None
        moved = encode_record(replace(record, owner_node=owner_node))
        return Proposal([self._unchanged(key)], [Put(key, moved)])

    def bind(self, vhost: VirtualHost, binding: Binding) -> Proposal | None:
        compares = [self._vhost_still_exists(vhost)]
        for end in [end for end in (binding.source, binding.destination) if end.id]:
            entry = self._entry_of(vhost.name, end)
            if entry is None:
                kind = "queue" if isinstance(end, Queue) else "exchange"
                raise not_found(f"no {describe(kind, end.name, vhost.name)}")
            compares.append(CreatedAt(entry.key, entry.create_revision))
        key = keys.binding_key(vhost.name, binding)
        if key in self._mirror.entries:
            return None
        value = encode_record(binding_record(binding))
        return Proposal([*compares, Unchanged(key, 0)], [Put(key, value)])

    def unbind(self, binding: Binding) -> Proposal | None:
        key = keys.binding_key(binding.source.vhost_name, binding)
        if key in self.unwritten:
            raise RetryLaterError
        is_present = key in self._mirror.entries
        return Proposal([self._unchanged(key)], [Delete(key)]) if is_present else None

    def rewrite_fence(self) -> Proposal:
        return Proposal([self._unchanged(keys.FENCE)], [Put(keys.FENCE, b"")])

    def write_provisional(
        self, key: str, record: QueueRecord | ExchangeRecord | BindingRecord, ends: list[str]
    ) -> Proposal:
        """Write what the nodes have created without etcd. `ends` are a binding's end keys."""
        compared = (key, keys.vhost_key(record.vhost), *ends)
        proposal = Proposal([*map(self._unchanged, compared)], [Put(key, encode_record(record))])
        if isinstance(record, QueueRecord):
            # If its node has restarted, that may have written it back under another name.
            recovered = keys.queue_key(record.vhost, keys.recovered_name(record.name, record.id))
            proposal.compares.append(self._unchanged(recovered))
            if recovered in self._mirror.entries:
                proposal.changes.append(Delete(recovered))
        return proposal

    def delete_outdated(self, key: str, record_id: int) -> Proposal:
        """Delete a queue or an exchange that the nodes have deleted without etcd."""
        vhost = keys.names_in(key)[0]
        bindings = Delete(keys.bindings_prefix_by_id(vhost, record_id), prefix=True)
        group = Delete(keys.group_key(vhost, record_id))  # The write of one may have landed late.
        return Proposal([self._unchanged(key)], [Delete(key), bindings, group])

    def _group_unchanged(self, queue: Queue) -> Unchanged:
        return self._unchanged(keys.group_key(queue.vhost.name, queue.id))

    def _still_leads(self, queue: Queue, epoch: int) -> bool:
        group_entry = self._mirror.entries.get(keys.group_key(queue.vhost.name, queue.id))
        if group_entry is None:
            return queue.is_local()
        group = msgspec.json.decode(group_entry.value, type=ReplicaGroup)
        expected = epoch, self._members.local_name, self._members.boot_id
        return (group.epoch, group.leader, group.boot_id) == expected

    def _all_nodes(self) -> list[str]:
        return [self._members.local_name, *self._members.peers]

    def _drop_orders(self, queue: Queue) -> list[Put | Delete]:
        """Return the writes that order nodes to delete a queue's messages."""
        # Any node may have a replica of a replicated queue, or be about to get one.
        nodes = self._all_nodes() if queue.is_replicated else [queue.owner_node]
        orders = [Put(keys.drop_key(node, queue.id), b"") for node in nodes]
        return [Delete(keys.group_key(queue.vhost.name, queue.id)), *orders]

    def _while_name_is_free(
        self, vhost: VirtualHost, name: str, for_id: int = 0
    ) -> Proposal | None:
        """Return compares that hold while a name is free. None if another queue has it."""
        if name in vhost.queues and vhost.queues[name].id != for_id:
            return None
        key, claim_key = keys.queue_key(vhost.name, name), keys.name_claim_key(vhost.name, name)
        claim = self._mirror.entries.get(claim_key)
        # A claim by this node is a leftover. Another node's queue will soon be announced or gone.
        if claim is not None and not claimed_queue_id(claim, self._members.boot_id):
            raise RetryLaterError
        return Proposal(
            [self._vhost_still_exists(vhost), Unchanged(key, 0), self._unchanged(claim_key)], []
        )

    def _entry_of(self, vhost: str, end: Destination) -> MetadataEntry | None:
        """Return the entry of a queue or an exchange, unless it is gone or a namesake has it."""
        key_of = keys.queue_key if isinstance(end, Queue) else keys.exchange_key
        key = key_of(vhost, end.name)
        if key in self.unwritten and self.unwritten[key].id == end.id:
            raise RetryLaterError
        entry = self._mirror.entries.get(key)
        return entry if entry is not None and decode_record(entry.value).id == end.id else None

    def _vhost_still_exists(self, vhost: VirtualHost) -> Compare:
        vhost.require_open()
        return self._still_exists(keys.vhost_key(vhost.name), f"vhost '{vhost.name}'")

    def _still_exists(self, key: str, description: str) -> Compare:
        entry = self._mirror.entries.get(key)
        if entry is None:
            raise RefusalError(ReplyCode.NOT_FOUND, f"no {description}")
        return CreatedAt(key, entry.create_revision)
