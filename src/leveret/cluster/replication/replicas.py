"""Opens and creates replicas of either kind: a queue's or a stream's."""

from leveret.broker.broker import Broker
from leveret.broker.records import ReplicaRecord
from leveret.cluster.replication.queue_replica import QueueReplica
from leveret.cluster.replication.stored_replica import StoredReplica, add_replica_record
from leveret.cluster.replication.stream.replica import StreamReplica


def open_replica(broker: Broker, record: ReplicaRecord) -> StoredReplica:
    return StreamReplica(broker, record) if record.is_stream else QueueReplica(broker, record)


def create_replica(
    broker: Broker, queue_id: int, vhost_id: int, is_stream: bool, backlog_id: int = 0
) -> StoredReplica:
    """Create a replica: an empty one, or one made of the messages stored under `backlog_id`."""
    if not is_stream:
        return QueueReplica.create(broker, queue_id, vhost_id, backlog_id)
    record = add_replica_record(broker, queue_id, vhost_id, backlog_id, is_stream=True)
    return StreamReplica(broker, record)
