"""Keeps a queue that has messages here when etcd no longer has it, and puts it back there.

Messages are deleted only on an order that names the id of their queue or of its virtual host. A
key that is absent, or that names another queue, is no such order.
"""

from __future__ import annotations

import logging
from functools import partial
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from leveret.broker.broker import Broker
from leveret.broker.definitions.vhost import DELAY_QUEUE_PREFIX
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
from leveret.cluster.definitions import keys
from leveret.cluster.definitions.applier import KeyedDefinition
from leveret.cluster.definitions.batches import Proposal
from leveret.cluster.definitions.local_records import (
    Definition,
    admin_records_in,
    binding_record,
    exchange_record,
    is_transient_queue,
    queue_record,
    queues_and_delay_queues,
)
from leveret.cluster.metadata.operations import Entry, Put
from leveret.cluster.restore.repair import assumed_group
from leveret.storage.queue.backlog import Backlog
from leveret.storage.subqueue_keys import DEDUPLICATION_SUBQUEUES

if TYPE_CHECKING:
    from leveret.cluster.definitions.registry import ClusterRegistry

_KEPT_NAME_BYTES_MAX = 200

_log = logging.getLogger("leveret.cluster")


def has_messages(backlog: Backlog | None) -> bool:
    subqueues = {} if backlog is None else backlog.subqueues
    return any(
        key not in DEDUPLICATION_SUBQUEUES and not subqueue.is_empty()
        for key, subqueue in subqueues.items()
    )


def recovered_name(name: str, record_id: int) -> str:
    stem = name.encode(errors="ignore")[:_KEPT_NAME_BYTES_MAX].decode(errors="ignore")
    return f"{stem}.recovered-{record_id:x}"


class OrphanedQueues:
    def __init__(self, registry: ClusterRegistry) -> None:
        self._registry = registry
        self._broker = registry.broker
        self._members = registry.members
        self._entries = registry.members.mirror.entries
        self._everything = registry.queues_by_id

    def find(
        self, gone: list[KeyedDefinition], present: list[KeyedDefinition], with_copies: bool
    ) -> list[Queue]:
        """The queues and waiting rooms whose messages these changes would delete without an order.

        One whose name another has taken is renamed.
        """
        found: dict[Queue, None] = {}
        for _, record in present:
            if isinstance(record, VhostRecord):
                self._adopt_id(record)
            elif isinstance(record, QueueRecord | ExchangeRecord):
                self._follow_renaming(record)
        for _, record in present:
            if isinstance(record, QueueRecord | ExchangeRecord):
                rival = _named(self._broker, record)
                if rival and rival.id != record.id and self._is_kept(rival, with_copies):
                    _rename(rival, recovered_name(record.name, rival.id))
                    found[rival] = None
        for key, record in gone:
            if isinstance(record, QueueRecord | ExchangeRecord):
                queue = self._everything.get(record.id)
                if queue and _key_of(queue) == key and self._is_kept(queue, with_copies):
                    found[queue] = None
            elif isinstance(record, VhostRecord) and record.name in self._broker.vhosts:
                queues = queues_and_delay_queues(self._broker.vhosts[record.name])
                found |= {queue: None for queue in queues if self._is_kept(queue, with_copies)}
        return list(found)

    def required_definitions(self, queue: Queue, with_bindings: bool) -> list[KeyedDefinition]:
        """The definitions that make an orphan usable. Each comes after all that it needs."""
        vhost, exchange = queue.vhost, queue.delayed_exchange
        needed: list[KeyedDefinition] = []
        if keys.vhost_key(vhost.name) not in self._entries:
            users = vhost.broker.users.by_name.values()
            known = [user for user in users if keys.key_of(user.record) in self._entries]
            needed += [(keys.key_of(each), each) for each in admin_records_in(vhost, known)]
        if exchange is None and is_transient_queue(queue):
            return needed
        needed.append((_key_of(queue), _record_of(queue)))
        bindings = list((exchange or queue).inbound_bindings) if with_bindings else []
        if exchange is not None:
            bindings += [
                b for b in exchange.bindings.values() if not is_transient_queue(b.destination)
            ]
        for binding in bindings:
            if binding.source.id and binding.source is not exchange:
                source = exchange_record(vhost.name, binding.source)
                needed.append((keys.key_of(source), source))
            needed.append(
                (keys.binding_key(vhost.name, binding), binding_record(vhost.name, binding))
            )
        return needed

    async def write_back(self, queue: Queue, needed: list[KeyedDefinition]) -> None:
        """Write the `needed` definitions that etcd lacks, and the queue's group if that is gone."""
        _log.warning("etcd has lost %r, which has messages here. It is back.", queue.description())
        for key, record in needed:
            await self._registry.proposer.propose_until_done(
                partial(self._plan, queue, key, record)
            )

    def write_back_group(self, queue: Queue) -> None:
        self._members.spawn(self.write_back(queue, [(_key_of(queue), _record_of(queue))]))

    def _plan(self, queue: Queue, key: str, record: Definition) -> Proposal | None:
        if queue.deleted or queue.vhost.deletion is not None:
            return None
        unchanged, proposal = self._registry.proposer.unchanged, Proposal([], [])
        entry, value = self._entries.get(key), encode_record(record)
        is_own = record.id == queue.id
        if is_own and key != _key_of(queue):
            return None  # It has been renamed since, and is put back under that name.
        if entry is None or (isinstance(record, BindingRecord) and _is_renamed(entry, record)):
            proposal.changes.append(Put(key, value))
        state = keys.state_key(queue.vhost.name, queue.id)
        if is_own and queue.is_replicated and (entry is None or state not in self._entries):
            known = self._registry.groups.get(queue.id)
            group = known or assumed_group(queue, len(self._members.peers) + 1)
            proposal.changes.append(Put(state, msgspec.json.encode(group.reset_for_recovery())))
        if not proposal.changes:
            return None
        proposal.compares.extend(map(unchanged, {key, state, keys.vhost_key(queue.vhost.name)}))
        return proposal

    def _is_kept(self, queue: Queue, with_copies: bool) -> bool:
        """Whether the queue has messages here, and no order to drop them."""
        is_over = queue.deleted or queue.vhost.deletion is not None
        if is_over or self._has_drop_order(queue.id) or self._has_drop_order(queue.vhost.record.id):
            return False
        copies = self._broker.replica_records.get(queue.id, []) if with_copies else []
        backlogs = [self._broker.store.backlogs.get(copy.backlog_id) for copy in copies]
        return any(map(has_messages, [queue.backlog, *backlogs]))

    def _has_drop_order(self, record_id: int) -> bool:
        return keys.drop_key(self._members.local_name, record_id) in self._entries

    def _adopt_id(self, record: VhostRecord) -> None:
        """Merge this node's virtual host into one of the same name that was made meanwhile."""
        vhost = self._broker.vhosts.get(record.name)
        if vhost is None or vhost.deletion is not None or vhost.record.id == record.id:
            return
        if not self._has_drop_order(vhost.record.id):
            self._broker.record_store.write(vhost.record.id, None)
            vhost.record = replace(vhost.record, id=record.id)
            self._broker.record_store.write(record.id, vhost.record)

    def _follow_renaming(self, record: QueueRecord | ExchangeRecord) -> None:
        """Give a queue the name that it has in etcd, if another node has renamed its copy."""
        queue = self._everything.get(record.id)
        if queue is not None and not queue.deleted and _named(self._broker, record) is None:
            _rename(queue, record.name)


def _named(broker: Broker, like: QueueRecord | ExchangeRecord) -> Queue | None:
    """The stored queue, or the waiting room, that has that name here."""
    vhost = broker.vhosts.get(like.vhost)
    if vhost is None:
        return None
    if isinstance(like, QueueRecord):
        queue = vhost.queues.get(like.name)
        return queue if queue is not None and queue.stored else None
    exchange = vhost.exchanges.get(like.name)
    return None if exchange is None else exchange.delay_queue


def _record_of(queue: Queue) -> QueueRecord | ExchangeRecord:
    exchange = queue.delayed_exchange
    return queue_record(queue) if exchange is None else exchange_record(queue.vhost.name, exchange)


def _key_of(queue: Queue) -> str:
    return keys.key_of(_record_of(queue))


def _is_renamed(entry: Entry, binding: BindingRecord) -> bool:
    known = decode_record(entry.value)
    return isinstance(known, BindingRecord) and known.source != binding.source


def _rename(queue: Queue, name: str) -> None:
    """Rename a queue or a delayed exchange, and remove the bindings to it.

    Publishers that use those bindings mean whatever has its former name.
    """
    vhost, exchange = queue.vhost, queue.delayed_exchange
    write = vhost.broker.record_store.write
    _log.warning("%r is now called %r: another has its name.", queue.description(), name)
    for binding in list((exchange or queue).inbound_bindings):
        vhost.removals.unbind(binding)
    if exchange is None:
        vhost.queues[name] = vhost.queues.pop(queue.name)
        queue.name = name
    else:
        vhost.exchanges[name] = vhost.exchanges.pop(exchange.name)
        exchange.name, queue.name = name, DELAY_QUEUE_PREFIX + name
        exchange.description = describe("exchange", name, vhost.name)
        for binding in [each for each in exchange.bindings.values() if each.is_stored()]:
            write(binding.id, binding_record(vhost.name, binding))
    vhost.router.version += 1
    if queue.stored:
        write(queue.id, _record_of(queue))
