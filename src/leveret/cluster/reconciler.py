"""Makes a node's definitions match the cluster's when it starts, and applies later changes.

etcd decides which definitions exist, but its lack of a queue never deletes messages. Only a drop
order does, which a deletion writes for each node that may hold some. A queue that has lost its
definition without one is an orphan, and is written back.
"""

import asyncio
import contextlib
from collections.abc import Awaitable
from functools import partial
from typing import cast

from msgspec.structs import replace

from leveret.broker.errors import RefusalError
from leveret.broker.queue.queue import Queue
from leveret.broker.records import (
    BindingRecord,
    ExchangeRecord,
    PermissionRecord,
    QueueRecord,
    UserRecord,
    VhostRecord,
    decode_record,
    encode_record,
)
from leveret.cluster.definitions import keys
from leveret.cluster.definitions.batches import Proposal
from leveret.cluster.definitions.local_records import (
    Definition,
    KeyedDefinition,
    all_definitions,
)
from leveret.cluster.definitions.registry import ClusterRegistry
from leveret.cluster.errors import ClusterError
from leveret.cluster.membership.records import NODE_PREFIX
from leveret.cluster.metadata.operations import Change, MetadataEntry, Put
from leveret.cluster.restore.backups import BackupDetector
from leveret.cluster.restore.detector import RestoreDetector
from leveret.cluster.restore.orphans import OrphanedQueues, count_in_sole_replica
from leveret.runtime.future import Future

_UPLOADS_AT_ONCE = 1024


class Reconciler:
    """Compares definitions with etcd at start-up, and then feeds the `Applier` from the watch."""

    def __init__(
        self,
        registry: ClusterRegistry,
        detector: RestoreDetector,
        orphans: OrphanedQueues,
        backups: BackupDetector,
    ) -> None:
        self._registry = registry
        self._broker = registry.broker
        self._members = registry.members
        self._mirror = registry.members.mirror
        self._detector = detector
        self._orphans = orphans
        self._backups = backups
        self._caught_up = asyncio.Event()

    async def catch_up(self, *, is_etcd_restored: bool) -> None:
        """Make this node's definitions those of etcd. The cluster's founder uploads its own first.

        Call this after `Members.open` and before `Members.enter`.
        """
        broker, members = self._broker, self._members
        if not members.is_founder:
            await self._detector.check_at_start(is_etcd_restored)
        node_entry = self._mirror.entries.get(NODE_PREFIX + members.local_name)
        if not members.is_founder and not broker.node_record.cluster:
            self._require_empty()
            broker.node_record = replace(broker.node_record, joined_at=self._mirror.revision)
        elif node_entry is None:
            self._require_nothing_to_lose()
        if members.is_founder and not broker.node_record.cluster:
            self._note_former_owner()
        revision = self._mirror.revision  # Lower than the record's if etcd has been restored.
        broker.node_record = replace(
            broker.node_record, cluster=members.uuid, name=members.local_name, revision=revision
        )
        await self._registry.wait(broker.record_store.add(broker.node_record))
        try:
            if members.is_founder:
                await self._upload()
                await members.mark_ready()
        except RefusalError as refusal:
            raise ClusterError(refusal.detail) from None
        # A node that was replaced, or runs on a backup, has missed orders to drop queues. So what
        # etcd lacks has most likely been deleted, unless etcd has been rebuilt without this node.
        has_missed_orders = not self._detector.is_new_generation() and (
            not self._detector.is_disk_registered() or self._backups.is_backup()
        )
        orphans = self._orphans
        for queue in orphans.find(*self._differences(), include_replicas=not has_missed_orders):
            await orphans.write_back(
                queue, orphans.required_definitions(queue, with_bindings=not has_missed_orders)
            )
        await self._registry.proposer.wait_until_applied()
        gone, present = self._differences()
        drops = [
            entry.key for entry in self._mirror.with_prefix(keys.drops_prefix(members.local_name))
        ]
        state = self._detector.mirror_state(revision)
        self._mirror.subscribe(self._on_revision)
        self._detector.watch()
        await self._apply_keeping_messages(
            gone, present, Future(done=True), include_replicas=not has_missed_orders
        )
        self._detector.save(state)
        self._mark_lost_queues()
        self._caught_up.set()
        self._registry.has_caught_up = True
        self._acknowledge_drops(drops)

    async def remove_leftovers(self) -> None:
        """Remove from etcd the transient exchanges and dangling bindings of an earlier run.

        Call this after `Members.enter`.
        """
        is_first = not any(peer.is_live for peer in self._members.peers.values())
        for vhost in list(self._broker.vhosts.values()) if is_first else []:
            for exchange in list(vhost.exchanges.values()):
                if exchange.stored:
                    continue
                with contextlib.suppress(RefusalError):
                    await self._registry.wait(
                        self._registry.delete_exchange(exchange, if_unused=False)
                    )
        dangling = [
            entry.key
            for entry in self._mirror.with_prefix("bind/")
            if self._is_dangling_binding(entry)
        ]
        self._registry.proposer.start(self._registry.proposer.delete_keys(dangling))
        await self._backups.count_start()

    def _mark_lost_queues(self) -> None:
        """Mark the queues that were on an earlier disk as down, rather than serve them empty."""
        entries = self._mirror.entries
        for vhost in self._broker.vhosts.values():
            for queue in [queue for queue in vhost.queues.values() if queue.is_local()]:
                entry = entries.get(keys.queue_key(vhost.name, queue.name))
                is_older = (
                    entry is not None
                    and entry.create_revision <= self._broker.node_record.joined_at
                )
                if is_older and keys.group_key(vhost.name, queue.id) not in entries:
                    queue.mark_down(
                        f"its messages were on an earlier disk of node '{queue.owner_node}';"
                        " delete it, or bring that disk back"
                    )

    def _require_empty(self) -> None:
        """Refuse to join with any data but the default virtual host, user and permission."""
        records = [record for _, record in all_definitions(self._broker)]
        kinds = [type(record) for record in records]
        seeded = (VhostRecord, UserRecord, PermissionRecord)
        is_as_seeded = len(set(kinds)) == len(kinds) and set(kinds) <= set(seeded)
        if not is_as_seeded or not self._broker.plugin_state.is_empty():
            queues = kinds.count(QueueRecord)
            raise ClusterError(
                f"the data directory has data of its own ({len(records)} definitions, {queues} of"
                " them queues); only the first node of a cluster may bring data"
            )

    def _require_nothing_to_lose(self) -> None:
        """Refuse to rejoin after being forgotten, if that would delete messages."""
        name, at_risk = self._members.local_name, 0
        for vhost in self._broker.vhosts.values():
            for queue in vhost.queues_and_delay_queues():
                if queue.is_local() and self._was_taken_away(queue):
                    at_risk += _messages_in(queue)
                if self._orphans.has_drop_order(queue.id):
                    at_risk += count_in_sole_replica(self._broker, queue.id)
        if at_risk:
            raise ClusterError(
                f"node {name!r} has been removed from the cluster, and joining again would delete"
                f" the {at_risk} messages that it still has; start it with an empty data directory"
            )

    def _was_taken_away(self, queue: Queue) -> bool:
        """Return whether the cluster has deleted a queue, or moved its delayed exchange."""
        entries, exchange = self._mirror.entries, queue.delayed_exchange
        if keys.drop_key(queue.owner_node, queue.id) in entries:
            return True
        entry = exchange and entries.get(keys.exchange_key(queue.vhost.name, exchange.name))
        record = cast(ExchangeRecord, decode_record(entry.value)) if entry else None
        return (
            record is not None and record.id == queue.id and record.owner_node != queue.owner_node
        )

    def _note_former_owner(self) -> None:
        broker = self._broker
        for record in [each for each in broker.parameters.by_key.values() if each.component]:
            noted = replace(record, former_owner=broker.id)
            broker.record_store.add(noted)
            broker.parameters.restore(noted)

    async def _upload(self) -> None:
        """Make etcd's definitions those of this node. This can be run again after a crash."""
        own = dict(all_definitions(self._broker))
        stale = [
            key
            for key in self._mirror.entries
            if key.startswith(keys.DEFINITIONS) and key not in own
        ]
        await self._registry.proposer.delete_keys(stale)
        items = list(own.items())
        for start in range(0, len(items), _UPLOADS_AT_ONCE):
            await asyncio.gather(*map(self._put, items[start : start + _UPLOADS_AT_ONCE]))

    async def _put(self, keyed: KeyedDefinition) -> None:
        await self._registry.proposer.propose(
            partial(self._plan_put, keyed[0], encode_record(keyed[1]))
        )

    def _plan_put(self, key: str, value: bytes) -> Proposal | None:
        entry = self._mirror.entries.get(key)
        if entry is not None and entry.value == value:
            return None
        return Proposal([self._mirror.unchanged(key)], [Put(key, value)])

    def _differences(self) -> tuple[list[KeyedDefinition], list[KeyedDefinition]]:
        """Return the definitions that only this node has, and all those that etcd has."""
        entries = self._mirror.entries
        gone = [
            (key, record) for key, record in all_definitions(self._broker) if key not in entries
        ]
        return gone, [_keyed(entry) for entry in entries.values() if _is_definition(entry)]

    async def _apply_keeping_messages(
        self,
        gone: list[KeyedDefinition],
        present: list[KeyedDefinition],
        applied_everywhere: Future,
        *,
        include_replicas: bool = True,
    ) -> None:
        """Apply changes, except those that would delete messages without a drop order."""
        registry, kept = self._registry, set[str]()
        present = [keyed for keyed in present if not self._is_superseded(*keyed)]
        for _, record in present:  # A queue that is written back keeps its id.
            former = registry.queues_by_id.get(record.id)
            if former is not None and former.deleted:
                await registry.applier.wait_for_removal(former)
        for queue in self._orphans.find(gone, present, include_replicas=include_replicas):
            needed = self._orphans.required_definitions(queue, with_bindings=True)
            kept.update(key for key, _ in needed)
            self._members.spawn(self._orphans.write_back(queue, needed))
        await registry.applier.apply(
            [(key, record) for key, record in gone if key not in kept], present, applied_everywhere
        )

    def _is_superseded(self, key: str, record: Definition) -> bool:
        """Return whether the nodes have deleted this, or given it another name, without etcd."""
        registry = self._registry
        queue = registry.queues_by_id.get(record.id) if registry.plans.unwritten else None
        is_renamed = (
            queue is not None
            and isinstance(record, QueueRecord)
            and record.name != queue.name
            and keys.queue_key(record.vhost, queue.name) in registry.plans.unwritten
        )
        return is_renamed or registry.applier.has_tombstone(key, record)

    def _is_dangling_binding(self, entry: MetadataEntry) -> bool:
        """Return whether etcd no longer has one of the two ends that a binding's key names."""
        record = cast(BindingRecord, decode_record(entry.value))
        ends = entry.key.split("/")[2:4]
        names = (record.destination, record.source)
        for is_queue, name, end in zip((record.to_queue, False), names, ends, strict=True):
            key = (keys.queue_key if is_queue else keys.exchange_key)(record.vhost, name)
            known = self._mirror.entries.get(key)
            is_built_in = not is_queue and end == name and known is None and name.startswith("amq.")
            if not is_built_in and (known is None or f"{decode_record(known.value).id:x}" != end):
                return True
        return False

    def _on_revision(self, revision: int, changes: list[Change]) -> Awaitable[None] | None:
        gone = [_keyed(old) for _, old, new in changes if old and not new and _is_definition(old)]
        present = [_keyed(new) for _, _, new in changes if new and _is_definition(new)]
        prefix = keys.drops_prefix(self._members.local_name)
        drops = [change.key for change in changes if change.new and change.key.startswith(prefix)]
        is_change = any(change.key == keys.CHANGED for change in changes)
        if gone or present or drops or is_change:
            return self._apply(revision, gone, present, drops)
        return None

    async def _apply(
        self,
        revision: int,
        gone: list[KeyedDefinition],
        present: list[KeyedDefinition],
        drops: list[str],
    ) -> None:
        await self._caught_up.wait()
        broker, registry = self._broker, self._registry
        if broker.stopping:
            return
        if gone or present:
            await self._apply_keeping_messages(
                gone, present, registry.proposer.start(self._members.barrier(revision))
            )
        self._detector.save(self._detector.mirror_state(revision))
        self._acknowledge_drops(drops)

    def _acknowledge_drops(self, orders: list[str]) -> None:
        """Delete drop orders from etcd once their messages are durably gone from this node."""

        async def acknowledge() -> None:
            await self._registry.applier.wait_for_removals()
            await self._registry.proposer.delete_keys(orders)

        if orders:
            self._registry.proposer.start(acknowledge())


def _messages_in(queue: Queue) -> int:
    return queue.ready() + queue.delayed() + queue.outgoing_count()


def _is_definition(entry: MetadataEntry) -> bool:
    return entry.key.startswith(keys.DEFINITIONS)


def _keyed(entry: MetadataEntry) -> KeyedDefinition:
    return entry.key, cast(Definition, decode_record(entry.value))
