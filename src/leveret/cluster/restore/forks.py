"""Keeps this node's copy of a queue that another node has led from an older copy.

A node that has been down since a snapshot may not notice that etcd was restored from it. It then
leads a mirrored queue alone, and each side has confirmed messages that the other lacks. Catching up
would erase one side, so the copies that return become a queue of their own.
"""

import logging
from collections.abc import Mapping
from hashlib import blake2b

import msgspec
from msgspec.structs import replace

from leveret.broker.broker import Broker
from leveret.broker.definitions.restore import restore_queue
from leveret.broker.queue.queue import Queue
from leveret.cluster.definitions import keys
from leveret.cluster.definitions.local_records import queue_record
from leveret.cluster.metadata.operations import Entry
from leveret.cluster.replica_group import ReplicaGroup
from leveret.cluster.replication.stored_replica import StoredReplica
from leveret.cluster.restore.orphans import has_messages, recovered_name

_log = logging.getLogger("leveret.cluster")


def forked_queues(broker: Broker, entries: Mapping[str, Entry], nodes: set[str]) -> list[Queue]:
    """Return the queues with messages here that one of those nodes could have led alone."""

    def is_forked(queue: Queue) -> bool:
        state = entries.get(keys.state_key(queue.vhost.name, queue.id))
        group = None if state is None else msgspec.json.decode(state.value, type=ReplicaGroup)
        if group is None or group.minimum > 1 or nodes.isdisjoint(group.nodes):
            return False
        copies = broker.replica_records.get(queue.id, [])
        return any(has_messages(broker.store.backlogs.get(copy.backlog_id)) for copy in copies)

    queues = [queue for vhost in broker.vhosts.values() for queue in vhost.queues.values()]
    return list(filter(is_forked, queues))


def set_aside(queue: Queue, gap_number: int) -> None:
    """Give the queue's copies to a new queue, which is the same on every node that does this.

    Call it before the copies are opened. `Orphans` then writes the new queue to etcd.
    """
    vhost, broker = queue.vhost, queue.vhost.broker
    digest = blake2b(f"{queue.id} {gap_number}".encode(), digest_size=7).digest()
    new_id = int.from_bytes(digest)
    name = recovered_name(queue.name, new_id)
    _log.warning(
        "%r was led from an older copy after etcd was restored. The messages here are now in %r.",
        queue.description(),
        name,
    )
    copies = [replace(copy, queue_id=new_id) for copy in broker.replica_records.pop(queue.id)]
    broker.replica_records[new_id] = copies
    record = replace(queue_record(queue), id=new_id, name=name)
    broker.record_store.write(new_id, record)
    restore_queue(vhost, record, True, None)
    for copy in copies:
        broker.record_store.write(copy.id, copy)
    StoredReplica.create(broker, queue.id, vhost.record.id)  # So that it stays replicated here.
