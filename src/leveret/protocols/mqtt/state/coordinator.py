"""What the state on one node needs to know of, or tell to, the other nodes."""

from collections.abc import Callable

from mypy_extensions import mypyc_attr

from leveret.broker.queue.queue import Queue
from leveret.runtime.future import Future


@mypyc_attr(allow_interpreted_subclasses=True)
class Coordinator:
    """The coordinator outside a cluster. `ClusterCoordinator` overrides every method."""

    def is_clustered(self) -> bool:
        return False

    def replicate_queue(self, queue: Queue) -> None:
        """Ask the owner node of a queue that a replicated session consumes to replicate it."""

    def next_stamp(self, previous: int) -> int:
        """Return the stamp for a change to a retained message, or 0 if it is not replicated."""
        return 0

    def replicate_retained(self, vhost: str, key: bytes) -> Future | None:
        """Send a changed retained message to the other nodes.

        The future is done when the change is on disk on every reachable node, and on a majority.
        """
        return None

    def flush_retained(self) -> Future:
        """Return a future that is done when this node has the reachable nodes' changes so far."""
        return Future(done=True)

    def can_drop_tombstones(self) -> bool:
        """Return whether every node has had all changes to retained messages for a while."""
        return True

    def is_caught_up(self) -> bool:
        """Return whether a change that is stamped now would win over all acknowledged ones."""
        return True

    def is_connected_elsewhere(self, vhost: str, client_id: str) -> Future[bool]:
        return _no()

    def has_member_elsewhere(
        self, vhost: str, share: str, is_relevant: Callable[[], bool]
    ) -> Future[bool]:
        """Ask whether a session on another node belongs to a shared subscription.

        This waits for nodes that are down. The answer may never come if `is_relevant` turns false.
        """
        return _no()


def commits_elsewhere(queue: Queue) -> bool:
    """Return whether a queue's messages commit outside the journal batch of MQTT's records."""
    return not queue.is_local() or queue.is_replicated


def _no() -> Future[bool]:
    answer: Future[bool] = Future()
    answer.set_result(False)
    return answer
