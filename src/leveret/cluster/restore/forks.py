"""Keeps this node's replica of a queue whose leader, after a restore, had an outdated replica.

A node that has been down since a snapshot may not notice that the store was restored from it. It
then leads a mirrored queue alone, and each side has confirmed messages that the other lacks: the
queue has forked. Catching up would erase one side, so the replicas that return become a new queue.
The same goes for a node that was given up for lost after a rebuild of the store, and returns.
"""

import logging
from collections.abc import Callable, Mapping
from hashlib import blake2b

import msgspec
from msgspec.structs import replace

from leveret.broker.broker import Broker
from leveret.broker.definitions.restore import restore_queue
from leveret.broker.definitions.vhost import vhost_of
from leveret.broker.queue.queue import Queue
from leveret.broker.records import decode_record
from leveret.cluster.definitions import keys
from leveret.cluster.definitions.keys import recovered_name
from leveret.cluster.definitions.local_records import queue_record
from leveret.cluster.membership.records import LIVE_PREFIX
from leveret.cluster.metadata.operations import MetadataEntry
from leveret.cluster.replica_group import ReplicaGroup
from leveret.cluster.restore.orphans import has_replica_with_messages

# Creates an empty replica on this node, given the ids of its queue and its virtual host, and
# whether the queue is a stream.
CreateReplica = Callable[[int, int, bool], object]

_log = logging.getLogger("leveret.cluster")


def forked_queues(
    broker: Broker, entries: Mapping[str, MetadataEntry], nodes: set[str]
) -> list[Queue]:
    """Return the queues with messages here that one of those nodes could have led alone."""
    return _queues_whose_group(
        broker, entries, lambda group: group.minimum == 1 and not nodes.isdisjoint(group.nodes)
    )


def recovered_queues(broker: Broker, entries: Mapping[str, MetadataEntry]) -> list[Queue]:
    """Return the queues with messages here whose newest replica has been chosen already."""
    return _queues_whose_group(broker, entries, lambda group: not group.needs_recovery)


def queues_served_unreplicated(broker: Broker, entries: Mapping[str, MetadataEntry]) -> list[Queue]:
    """Return the queues with a replica here that a former owner node may be serving as its own.

    That node runs on a backup from before the queue was moved or replicated.
    """

    def is_served(queue: Queue) -> bool:
        vhost, owner = queue.vhost.name, queue.owner_node
        stored = entries.get(keys.queue_key(vhost, queue.name))
        is_listed = stored is not None and decode_record(stored.value).id == queue.id
        has_joined = LIVE_PREFIX + owner in entries or keys.starts_key(owner) in entries
        is_elsewhere = owner != broker.node_name and has_joined
        return is_listed and is_elsewhere and keys.group_key(vhost, queue.id) not in entries

    return list(filter(is_served, _queues_with_messages(broker)))


def queues_with_other_members(broker: Broker, entries: Mapping[str, MetadataEntry]) -> list[Queue]:
    """Return the queues with messages here for which another node may be elected."""
    return _queues_whose_group(broker, entries, lambda group: group.nodes != (broker.node_name,))


def _queues_whose_group(
    broker: Broker, entries: Mapping[str, MetadataEntry], matches: Callable[[ReplicaGroup], bool]
) -> list[Queue]:
    def is_forked(queue: Queue) -> bool:
        stored = entries.get(keys.group_key(queue.vhost.name, queue.id))
        group = None if stored is None else msgspec.json.decode(stored.value, type=ReplicaGroup)
        return group is not None and matches(group)

    return list(filter(is_forked, _queues_with_messages(broker)))


def _queues_with_messages(broker: Broker) -> list[Queue]:
    queues = [queue for vhost in broker.vhosts.values() for queue in vhost.queues.values()]
    return [queue for queue in queues if has_replica_with_messages(broker, queue.id)]


def split_off_replicas(
    broker: Broker, queue: Queue, fork_id: int, create_replica: CreateReplica | None
) -> None:
    """Give the queue's local replicas to a new queue, whose id derives from `fork_id`.

    Call this before the replicas are opened. `OrphanedQueues` then writes the queue to the store.
    With `create_replica`, the old queue stays replicated here.
    """
    digest = blake2b(f"{queue.id} {fork_id}".encode(), digest_size=7).digest()
    new_id = int.from_bytes(digest)
    name = recovered_name(queue.name, new_id)
    _log.warning(
        "After etcd was restored, a replica that may be outdated became the leader of %r."
        " This node's messages are kept in the new queue %r.",
        queue.description(),
        name,
    )
    replicas = [replace(old, queue_id=new_id) for old in broker.replica_records.pop(queue.id)]
    broker.replica_records[new_id] = replicas
    record = replace(queue_record(queue), id=new_id, name=name, owner_node=broker.node_name)
    broker.record_store.write(new_id, record)
    restore_queue(vhost_of(queue), record)
    for replica in replicas:
        broker.record_store.write(replica.id, replica)
    if create_replica is not None:
        create_replica(queue.id, vhost_of(queue).record.id, queue.stream is not None)
