"""Keeps a queue that has messages on this node when the metadata store has lost it.

Invariant: messages are deleted only on a drop order, a key that names the id of their queue or of
its virtual host. A key that is absent, or that names another queue, is no such order. A queue that
is gone from the store without one is an orphan, and this node writes it back.
"""

import logging
from functools import partial

import msgspec
from msgspec.structs import replace

from leveret.broker.broker import Broker
from leveret.broker.definitions.vhost import vhost_of
from leveret.broker.errors import describe
from leveret.broker.queue.queue import Queue
from leveret.broker.records import (
    BindingRecord,
    ExchangeRecord,
    QueueRecord,
    VhostRecord,
    decode_record,
    encode_record,
)
from leveret.broker.routing.destinations import DELAY_QUEUE_PREFIX
from leveret.broker.routing.exchange import binding_record, delayed_exchange_of, source_of
from leveret.cluster.definitions import keys
from leveret.cluster.definitions.batches import Proposal
from leveret.cluster.definitions.local_records import (
    Definition,
    KeyedDefinition,
    admin_records_in,
    is_transient_queue,
    queue_record,
)
from leveret.cluster.definitions.registry import ClusterRegistry
from leveret.cluster.metadata.operations import MetadataEntry, Put
from leveret.cluster.restore.repair_plan import assumed_group
from leveret.storage.queue.backlog import Backlog
from leveret.storage.stream.log import StreamLog
from leveret.storage.subqueue_keys import (
    DEDUPLICATION_SUBQUEUES,
    METADATA_SUBQUEUES,
    STATE_SUBQUEUE,
)

_log = logging.getLogger("leveret.cluster")


def has_messages(backlog: Backlog | None) -> bool:
    """Return whether a backlog holds anything but de-duplication keys and its stored state."""
    subqueues = {} if backlog is None else backlog.subqueues
    return any(
        key not in (*DEDUPLICATION_SUBQUEUES, STATE_SUBQUEUE) and not subqueue.is_empty()
        for key, subqueue in subqueues.items()
    )


def _has_stored_messages(broker: Broker, backlog_id: int) -> bool:
    """Return whether a backlog has messages, or a stream's log has ever had any.

    A log that retention has emptied still has its next offset, and what it tracks.
    """
    log = broker.store.streams.logs.get(backlog_id)
    if log is not None:
        return log.end_offset > 0
    return has_messages(broker.store.backlogs.get(backlog_id))


def has_own_messages(broker: Broker, queue: Queue) -> bool:
    """Return whether this node serves messages of a queue, or has a single broker's stream."""
    if queue.stream is None:
        return has_messages(queue.backlog)
    if queue.id in broker.replica_records:
        return queue.is_local() and has_replica_with_messages(broker, queue.id)
    return _has_stored_messages(broker, queue.id)


def has_replica_with_messages(broker: Broker, queue_id: int) -> bool:
    replicas = broker.replica_records.get(queue_id, [])
    return any(_has_stored_messages(broker, replica.backlog_id) for replica in replicas)


def count_messages(backlog: Backlog | None, log: StreamLog | None) -> int:
    """Count the messages in a stream's log, or else in a backlog that nothing serves."""
    if log is not None:
        return log.count_from(0) + log.end_offset - log.committed_offset
    subqueues = {} if backlog is None else backlog.subqueues
    return sum(each.ready for key, each in subqueues.items() if key not in METADATA_SUBQUEUES)


def count_in_sole_replica(broker: Broker, queue_id: int) -> int:
    """Count the messages in this node's replica of a queue, if no other replica was in sync."""
    store, replicas = broker.store, broker.replica_records.get(queue_id, [])
    return sum(
        count_messages(store.backlogs.get(each.backlog_id), store.streams.logs.get(each.backlog_id))
        for each in replicas
        if each.is_sole
    )


class OrphanedQueues:
    """Finds orphans before a change of definitions is applied, and writes them back."""

    def __init__(self, registry: ClusterRegistry) -> None:
        self._registry = registry
        self._broker = registry.broker
        self._members = registry.members
        self._entries = registry.members.mirror.entries
        self._queues_by_id = registry.queues_by_id

    def find(
        self, gone: list[KeyedDefinition], present: list[KeyedDefinition], *, include_replicas: bool
    ) -> list[Queue]:
        """Return the queues whose messages these changes would delete without a drop order.

        A queue whose name another has taken is renamed. The queues of delayed exchanges count too.
        With `include_replicas`, so do the messages in replicas that are not being served. Those in
        a sole replica always count.
        """
        found: dict[Queue, None] = {}
        for _, record in present:
            if isinstance(record, VhostRecord):
                self._adopt_vhost_id(record)
            elif isinstance(record, QueueRecord | ExchangeRecord):
                self._apply_rename(record)
        for _, record in present:
            if isinstance(record, QueueRecord | ExchangeRecord):
                namesake = _queue_with_name_of(self._broker, record)
                if (
                    namesake
                    and namesake.id != record.id
                    and self._must_keep(namesake, include_replicas)
                ):
                    _rename(namesake, keys.recovered_name(record.name, namesake.id))
                    found[namesake] = None
        for key, record in gone:
            if isinstance(record, QueueRecord | ExchangeRecord):
                queue = self._queues_by_id.get(record.id)
                if queue and _key_of(queue) == key and self._must_keep(queue, include_replicas):
                    found[queue] = None
            elif isinstance(record, VhostRecord) and record.name in self._broker.vhosts:
                queues = self._broker.vhosts[record.name].queues_and_delay_queues()
                found |= {
                    queue: None for queue in queues if self._must_keep(queue, include_replicas)
                }
        return list(found)

    def required_definitions(self, queue: Queue, *, with_bindings: bool) -> list[KeyedDefinition]:
        """Return the definitions that make an orphan usable, each after those that it needs."""
        vhost, exchange = vhost_of(queue), queue.delayed_exchange
        required: list[KeyedDefinition] = []
        if keys.vhost_key(vhost.name) not in self._entries:
            users = self._broker.users.by_name.values()
            known = [user for user in users if keys.key_of(user.record) in self._entries]
            required += [(keys.key_of(record), record) for record in admin_records_in(vhost, known)]
        if exchange is None and is_transient_queue(queue):
            return required
        required.append((_key_of(queue), _record_of(queue)))
        bindings = list((exchange or queue).inbound_bindings) if with_bindings else []
        if exchange is not None:
            bindings += [
                binding
                for binding in exchange.bindings.values()
                if not is_transient_queue(binding.destination)
            ]
        for binding in bindings:
            if binding.source.id and binding.source is not exchange:
                source = source_of(binding).to_record()
                required.append((keys.key_of(source), source))
            required.append((keys.binding_key(vhost.name, binding), binding_record(binding)))
        return required

    async def write_back(self, queue: Queue, required: list[KeyedDefinition]) -> None:
        """Write the `required` definitions that the store lacks, and any lost replica group."""
        _log.warning(
            "etcd has lost %r, which has messages here. Writing it back.", queue.description()
        )
        for key, record in required:
            await self._registry.proposer.propose_until_done(
                partial(self._plan_write, queue, key, record)
            )

    def write_back_group(self, queue: Queue) -> None:
        """Start writing back the replica group of a queue whose group is gone from the store."""
        self._members.spawn(self.write_back(queue, [(_key_of(queue), _record_of(queue))]))

    def _plan_write(self, queue: Queue, key: str, record: Definition) -> Proposal | None:
        if queue.deleted or queue.vhost.is_being_deleted():
            return None
        proposal = Proposal([], [])
        entry, value = self._entries.get(key), encode_record(record)
        is_own = record.id == queue.id
        if is_own and key != _key_of(queue):
            return None  # The queue has been renamed, and is written back under its new name.
        if is_own and (stem := queue.name.removesuffix(f".recovered-{queue.id:x}")) != queue.name:
            # If it was declared without etcd, other nodes may write it under its former name.
            namesakes = self._members.mirror.with_prefix(keys.queue_key(queue.vhost.name, stem))
            if any(
                each.key != key and decode_record(each.value).id == queue.id for each in namesakes
            ):
                return None
            proposal.compares.append(self._members.mirror.unchanged(keys.FENCE))
        if entry is None or (
            isinstance(record, BindingRecord) and _has_other_source(entry, record)
        ):
            proposal.changes.append(Put(key, value))
        group_key = keys.group_key(queue.vhost.name, queue.id)
        # Without a group, the queue's owner node would take it for a new and empty one.
        is_replicated = queue.is_replicated or queue.id in self._broker.replica_records
        if is_own and is_replicated and (entry is None or group_key not in self._entries):
            known = self._registry.groups.get(queue.id)
            group = known or assumed_group(self._broker, queue, len(self._members.peers) + 1)
            proposal.changes.append(Put(group_key, msgspec.json.encode(group.reset_for_recovery())))
        if not proposal.changes:
            return None
        compared = dict.fromkeys([key, group_key, keys.vhost_key(queue.vhost.name)])
        proposal.compares.extend(map(self._members.mirror.unchanged, compared))
        return proposal

    def _must_keep(self, queue: Queue, include_replicas: bool) -> bool:
        """Return whether the queue has messages here, and no order to drop them."""
        if queue.deleted or queue.vhost.is_being_deleted():
            return False
        if self.has_drop_order(queue.id) or self.has_drop_order(vhost_of(queue).record.id):
            return False
        if include_replicas and has_replica_with_messages(self._broker, queue.id):
            return True
        broker = self._broker
        return has_own_messages(broker, queue) or count_in_sole_replica(broker, queue.id) > 0

    def has_drop_order(self, record_id: int) -> bool:
        return keys.drop_key(self._members.local_name, record_id) in self._entries

    def _adopt_vhost_id(self, record: VhostRecord) -> None:
        """Merge this node's virtual host into one of the same name that was made meanwhile."""
        vhost = self._broker.vhosts.get(record.name)
        if vhost is None or vhost.deletion is not None or vhost.record.id == record.id:
            return
        if not self.has_drop_order(vhost.record.id):
            self._broker.record_store.write(vhost.record.id, None)
            vhost.record = replace(vhost.record, id=record.id)
            self._broker.record_store.write(record.id, vhost.record)

    def _apply_rename(self, record: QueueRecord | ExchangeRecord) -> None:
        """Give a queue the name that it has in the store, if another node has renamed it."""
        queue = self._queues_by_id.get(record.id)
        if (
            queue is not None
            and not queue.deleted
            and _queue_with_name_of(self._broker, record) is None
        ):
            _rename(queue, record.name)


def _queue_with_name_of(broker: Broker, record: QueueRecord | ExchangeRecord) -> Queue | None:
    """Return the local stored queue, or delayed exchange's queue, that has the record's name."""
    vhost = broker.vhosts.get(record.vhost)
    if vhost is None:
        return None
    if isinstance(record, QueueRecord):
        queue = vhost.queues.get(record.name)
        return queue if queue is not None and queue.stored else None
    exchange = vhost.exchanges.get(record.name)
    return None if exchange is None else exchange.delay_queue


def _record_of(queue: Queue) -> QueueRecord | ExchangeRecord:
    """Return the definition of a queue, or of the delayed exchange that it belongs to."""
    exchange = delayed_exchange_of(queue)
    return queue_record(queue) if exchange is None else exchange.to_record()


def _key_of(queue: Queue) -> str:
    return keys.key_of(_record_of(queue))


def _has_other_source(entry: MetadataEntry, binding: BindingRecord) -> bool:
    known = decode_record(entry.value)
    return isinstance(known, BindingRecord) and known.source != binding.source


def _rename(queue: Queue, name: str) -> None:
    """Rename a queue or a delayed exchange, and remove the bindings to it.

    Publishers that use those bindings mean the queue or exchange that has taken the old name.
    """
    vhost, exchange = vhost_of(queue), delayed_exchange_of(queue)
    write = vhost.context.record_store.write
    _log.warning("Renamed %r to %r: its name was declared again.", queue.description(), name)
    for binding in list((exchange or queue).inbound_bindings):
        vhost.removals.unbind(binding)
    if exchange is None:
        vhost.queues[name] = vhost.queues.pop(queue.name)
        queue.rename(name)
    else:
        vhost.exchanges[name] = vhost.exchanges.pop(exchange.name)
        exchange.name = name
        queue.rename(DELAY_QUEUE_PREFIX + name)
        exchange.description = describe("exchange", name, vhost.name)
        for binding in exchange.bindings.values():
            if binding.is_stored():
                write(binding.id, binding_record(binding))
    vhost.router.invalidate_routes()
    if queue.stored:
        write(queue.id, _record_of(queue))
