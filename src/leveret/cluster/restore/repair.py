"""The writes that bring a restored etcd up to what a node has seen.

None of them orders messages deleted: a node that still has those of a queue whose key is removed
here puts the key back.
"""

from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass

import msgspec

from leveret.broker.broker import Broker
from leveret.broker.queue.queue import Queue
from leveret.broker.records import (
    BindingRecord,
    ExchangeRecord,
    QueueRecord,
    Record,
    VhostRecord,
    decode_record,
    restore_order,
)
from leveret.cluster.definitions import keys
from leveret.cluster.definitions.batches import Proposal
from leveret.cluster.definitions.local_records import encoded_definitions, queues_and_delay_queues
from leveret.cluster.membership.records import NODE_PREFIX
from leveret.cluster.metadata.operations import Delete, Entry, Put, Unchanged
from leveret.cluster.replica_group import EPOCHS_SKIPPED, ReplicaGroup
from leveret.cluster.replication.placement import replication_policy_of

View = dict[str, bytes]  # Values by key.

_REPAIRED = (*keys.DEFINITIONS, keys.STATES, keys.DROPS, NODE_PREFIX)
_ACCESS = ("user/", "perm/", "topicperm/")


def running_view(entries: Mapping[str, Entry]) -> View:
    return {key: entry.value for key, entry in entries.items() if key.startswith(_REPAIRED)}


def stored_view(broker: Broker) -> View:
    """What a node that is starting knows from its data directory."""
    view = encoded_definitions(broker)
    for vhost in broker.vhosts.values():
        for queue in queues_and_delay_queues(vhost):
            if queue.id in broker.replica_records or replication_policy_of(queue) is not None:
                group = assumed_group(queue, len(broker.node_record.members))
                view[keys.state_key(vhost.name, queue.id)] = msgspec.json.encode(group)
    return view | broker.node_record.members


def assumed_group(queue: Queue, cluster_size: int) -> ReplicaGroup:
    """Make up a group, with no copy in sync, for a replicated queue that has none in etcd."""
    wish = replication_policy_of(queue)
    minimum = min(wish.copies, cluster_size) // 2 + 1 if wish and wish.is_quorum else 1
    return ReplicaGroup(EPOCHS_SKIPPED, "", "", (queue.owner_node,), {}, minimum, 0)


@dataclass(frozen=True)
class ClientChanges:
    """What clients have changed since the restore, which a repair leaves as it is."""

    after: int = 0  # The revision after which they were made. 0 if there can be none yet.
    repair_revisions: frozenset[int] = frozenset()  # Later ones that are not theirs.
    deleted: Set[str] | None = frozenset()  # None if etcd has compacted that history.

    def has_written(self, entry: Entry) -> bool:
        is_later = 0 < self.after < entry.mod_revision
        return is_later and entry.mod_revision not in self.repair_revisions

    def may_have_deleted(self, key: str, record: Record | None) -> bool:
        """Whether they deleted the key, its user or its virtual host. In doubt, access is gone."""
        if self.deleted is None:
            return key.startswith(_ACCESS)
        user, vhost = getattr(record, "user", ""), getattr(record, "vhost", "")
        return not self.deleted.isdisjoint([key, keys.user_key(user), keys.vhost_key(vhost)])


class RepairPlan:
    def __init__(
        self,
        entries: Mapping[str, Entry],
        view: View | None,
        is_whole: bool,
        clients: ClientChanges,
        is_first: bool,
    ) -> None:
        """Compare etcd's `entries` with a node's `view`, which is None if it is no newer.

        `is_first` unless an earlier repair has emptied the lists of copies in sync.
        """
        self._entries = entries
        self._view = view
        self._is_whole = is_whole
        self._clients = clients
        self._is_first = is_first
        self._changes: dict[str, bytes | None] = {}
        self.left_out: list[str] = []  # Keys of the view that clients may have deleted.

    def proposals(self, stored: Mapping[str, Entry]) -> list[Proposal]:
        """The writes, in an order that running nodes can follow.

        A queue is written together with its group. `stored` is what etcd holds, including the
        values that are not authentic.
        """
        if self._view is not None:
            self._restore_definitions(self._view)
            self._restore_drop_orders(self._view)
        self._reset_groups(self._view or {})
        changes, units = self._changes, []
        for key in sorted(
            (key for key in changes if not key.startswith(keys.STATES)), key=self._rank
        ):
            record = _record_of(key, changes[key] or self._value_of(key))
            units.append([key, *[state for state in _state_keys(record) if state in changes]])
        taken = {key for unit in units for key in unit}
        units += [[key] for key in changes if key not in taken]
        return [self._proposal(unit, stored) for unit in units]

    def _restore_definitions(self, view: View) -> None:
        kinds = (*keys.DEFINITIONS, NODE_PREFIX)
        dropped_ids = {
            keys.queue_id_of_state_key(key)
            for key, entry in self._entries.items()
            if key.startswith(keys.DROPS) and not self._is_old(entry)
        }
        for key, value in view.items():
            entry = self._entries.get(key)
            if key.startswith(kinds) and (entry is None or self._is_outdated(entry, value)):
                record = _record_of(key, value)
                if entry is None and self._clients.may_have_deleted(key, record):
                    self.left_out.append(key)
                elif record is None or record.id not in dropped_ids:
                    self._changes[key] = value
        for key, entry in self._entries.items():
            if key.startswith(kinds) and key not in view and self._is_old(entry):
                record = _record_of(key, entry.value)
                if self._is_whole or not isinstance(record, ExchangeRecord) or record.durable:
                    self._changes[key] = None

    def _is_outdated(self, entry: Entry, value: bytes) -> bool:
        if entry.value == value or not self._is_old(entry):
            return False
        old, new = _record_of(entry.key, entry.value), _record_of(entry.key, value)
        if isinstance(old, QueueRecord | ExchangeRecord) and new is not None and old.id == new.id:
            # Only the home can differ. That of a replicated queue counts for nothing.
            return not any(key in self._entries for key in _state_keys(old))
        return not isinstance(old, BindingRecord)

    def _restore_drop_orders(self, view: View) -> None:
        """Bring back lost orders to drop messages, and remove those that had been withdrawn.

        An operator withdraws them to let a forgotten node return.
        """
        alive = {record.id for record in self._owners()}
        for key, entry in self._entries.items():
            is_order = key.startswith(keys.DROPS) and self._is_old(entry)
            if is_order and keys.queue_id_of_state_key(key) in alive:
                self._changes[key] = None
        for key, value in view.items():
            is_lost = key.startswith(keys.DROPS) and key not in self._entries
            if is_lost and keys.queue_id_of_state_key(key) not in alive:
                self._changes[key] = value

    def _reset_groups(self, view: View) -> None:
        """Empty each list of copies in sync that is from before the restore."""
        wanted = {key for record in self._owners() for key in _state_keys(record)}
        for key in [key for key in {*self._entries, *view} if key.startswith(keys.STATES)]:
            entry = self._entries.get(key)
            if key not in wanted:
                if entry is not None:
                    self._changes[key] = None
            elif entry is None or self._is_first:
                is_seen = entry is None or (self._is_whole and key in view and self._is_old(entry))
                group = msgspec.json.decode(
                    view[key] if is_seen else self._value_of(key), type=ReplicaGroup
                )
                if (value := msgspec.json.encode(group.reset_for_recovery())) != self._value_of(
                    key
                ):
                    self._changes[key] = value

    def _owners(self) -> Iterator[VhostRecord | QueueRecord | ExchangeRecord]:
        """The virtual hosts, queues and exchanges that exist after the changes so far."""
        for key in {*self._entries, *self._changes}:
            value = self._changes[key] if key in self._changes else self._value_of(key)
            record = None if value is None else _record_of(key, value)
            if isinstance(record, VhostRecord | QueueRecord | ExchangeRecord):
                yield record

    def _rank(self, key: str) -> tuple[int, int]:
        """Sort a write after those that it needs.

        Deletions come last, or an auto-delete exchange might be unbound for a moment.
        """
        value = self._changes[key]
        record = _record_of(key, value or self._value_of(key))
        return (0, 0) if record is None else (1 + (value is None), restore_order(record))

    def _proposal(self, unit: list[str], stored: Mapping[str, Entry]) -> Proposal:
        proposal = Proposal([], [])
        for key in unit:
            entry, value = stored.get(key), self._changes[key]
            proposal.compares.append(Unchanged(key, 0 if entry is None else entry.mod_revision))
            proposal.changes.append(Delete(key) if value is None else Put(key, value))
        return proposal

    def _is_old(self, entry: Entry) -> bool:
        return not self._clients.has_written(entry)

    def _value_of(self, key: str) -> bytes:
        entry = self._entries.get(key)
        return b"" if entry is None else entry.value


def _record_of(key: str, value: bytes) -> Record | None:
    return decode_record(value) if key.startswith(keys.DEFINITIONS) else None


def _state_keys(record: Record | None) -> list[str]:
    """The key of its group, if it is of a kind that can have one."""
    if isinstance(record, QueueRecord | ExchangeRecord):
        return [keys.state_key(record.vhost, record.id)]
    return []
