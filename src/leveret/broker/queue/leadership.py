"""Where the leader of a replicated queue differs from an unreplicated queue.

A leader may deliver a message only once the replicas have committed it, and only while it holds
the lease that keeps another replica from delivering.
"""

from leveret.runtime.future import Future
from leveret.storage.queue.backlog import Backlog


def delivers_after_commit(backlog: Backlog) -> bool:
    return backlog.replicator is not None


def holds_leader_lease(backlog: Backlog) -> bool:
    """Return whether this node is sure to be the only leader. A commit renews an expired lease."""
    replicator = backlog.replicator
    return replicator is None or replicator.holds_leader_lease()


def barrier(backlog: Backlog) -> Future:
    """Return a commit of all changes so far. On a leader, it also proves that it still leads."""
    replicator = backlog.replicator
    return backlog.committed() if replicator is None else replicator.barrier()


def lagging_commit(backlog: Backlog) -> Future | None:
    """Return the commit that senders must wait for, if the replicas have fallen behind."""
    replicator = backlog.replicator
    return replicator.committed() if replicator is not None and replicator.is_behind() else None
