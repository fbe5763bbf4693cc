"""What one node has of a queue's history."""

from dataclasses import dataclass

from leveret.storage.subqueue_keys import METADATA_SUBQUEUES
from tests.support.histories import read_history


@dataclass
class HistoryCopy:
    is_leader: bool
    is_queue_empty: bool
    start: int
    committed: int
    records: list


def history_copy(broker, name):
    """Return None if the node has no history of that queue."""
    queue, store = broker.vhosts["/"].queues.get(name), broker.store
    if queue is None:
        return None
    backlog, replicas = queue.backlog, broker.replica_records.get(queue.id)
    if replicas and not queue.is_local():
        backlog = store.backlogs.get(replicas[-1].backlog_id)
    log = backlog and store.histories.find(backlog)
    if log is None:
        return None
    subqueues = [each for key, each in backlog.subqueues.items() if key not in METADATA_SUBQUEUES]
    return HistoryCopy(
        queue.is_local(),
        all(subqueue.is_empty() for subqueue in subqueues),
        log.start_offset,
        log.committed_offset,
        read_history(store, backlog),
    )
