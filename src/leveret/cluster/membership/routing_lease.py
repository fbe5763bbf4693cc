"""Whether this node may route, which it may only with every binding that has been confirmed.

A change is confirmed once each node has applied it that is live, or was heard within a lease. So
this node is safe for nearly a lease from the moment that it sent either of these:

- a renewal that etcd granted, or
- a heartbeat that every node of its last view has echoed,

provided that it has applied the revision in the answer. The second keeps messages flowing while
etcd is down. For the same reason a barrier need never wait longer than a lease.
It waits less for a node that seems killed, which `PublishHold` makes safe.
"""

import logging
import math
import time
from collections.abc import Callable

from leveret.cluster.membership.node_lease import NodeLease
from leveret.cluster.membership.peer import Peer
from leveret.cluster.membership.publish_hold import PublishHold
from leveret.cluster.metadata.mirror import MetadataMirror
from leveret.cluster.options import Timing
from leveret.cluster.tasks import Tasks

_STARTING = "it is starting"

_log = logging.getLogger("leveret.cluster")


class RoutingLease:
    def __init__(
        self,
        lease: NodeLease,
        mirror: MetadataMirror,
        peers: dict[str, Peer],
        timing: Timing,
        tasks: Tasks,
    ) -> None:
        self._lease = lease
        self._mirror = mirror
        self._peers = peers
        self._timing = timing
        self._tasks = tasks
        self.pause_reason: str | None = _STARTING
        self.publish_hold = PublishHold(lease, peers, timing, tasks)
        self.review_at = -math.inf  # It must be reviewed by then, before anything is routed.
        self.on_pause: list[Callable[[str], None]] = []
        self.on_resume: list[Callable[[], None]] = []
        self.has_left = False
        self._withdrew_at = -math.inf

    def leave(self) -> None:
        self.has_left, self.pause_reason = True, "it is stopping"

    def heartbeat_timestamp(self) -> float:
        """For a heartbeat. A node that is paused and stuck withdraws, and holds up no barrier."""
        now = time.monotonic()
        is_stuck = self.has_left or self._mirror.lag_seconds() > self._timing.retry_interval
        if self.pause_reason is None or not is_stuck:
            return now
        self._withdrew_at = now
        return 0

    def review(self) -> None:
        now, view = time.monotonic(), self._view()
        leased_at = self._lease.grant.granted_at()
        safe_until = leased_at + self._timing.trusted_lease
        unheard = []
        if self.pause_reason != _STARTING:
            vouched = {peer.name: self._vouched_at(peer) for peer in view}
            unheard = [
                name for name, at in vouched.items() if at + self._timing.trusted_lease <= now
            ]
            safe_until = max(leased_at, min([now, *vouched.values()])) + self._timing.trusted_lease
        reason = None
        if self._mirror.lag_seconds() > self._timing.lag_max:
            reason = "it has fallen behind etcd"
        elif safe_until <= now:
            reason = f"it has heard from neither etcd nor {', '.join(map(repr, unheard))}"
        self.publish_hold.review(now, view, reason is not None)
        self.review_at = math.inf if reason else min(safe_until, self.publish_hold.review_at)
        if reason is None and self.pause_reason is not None:
            if self.pause_reason != _STARTING:
                _log.info("This node is in step with the cluster again, and takes clients.")
            self.pause_reason = None
            self._tasks.notify(self.on_resume)
        elif reason is not None and self.pause_reason is None:
            _log.warning("This node closes its clients' connections and pauses: %s.", reason)
            self.pause_reason = reason
            self._tasks.notify(self.on_pause, reason)

    def _vouched_at(self, peer: Peer) -> float:
        """The time from which that peer is known to wait for this node to apply each change."""
        return since if (since := peer.grant.granted_at()) > self._withdrew_at else -math.inf

    def _view(self) -> list[Peer]:
        view = [peer for peer in self._peers.values() if peer.may_be_routing()]
        # A node that died too shortly before etcd went is still in the view. A firewall can feign
        # such a death, so only a majority believes in it.
        running = [peer for peer in view if not peer.is_dead]
        return running if 2 * (len(running) + 1) > len(view) + 1 else view
