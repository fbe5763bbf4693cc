"""Decides whether this node may route messages, or must pause.

Invariant: a node routes only if it has every binding that has been confirmed to a client.

A change is confirmed once every node has applied it that is live, or was heard within a lease. So
this node is safe for nearly a lease from the moment that it sent either of these:

- a renewal that the metadata store granted, or
- a heartbeat that every node which may be routing has echoed,

provided that it has applied the revision in the answer. The second keeps messages flowing while the
store is down. For the same reason, a barrier never needs to wait longer than a lease. It waits less
for a node that is dead or silent, which `PublishHold` makes safe.
"""

import math
from collections.abc import Callable

from leveret.cluster.membership.node_lease import NodeLease
from leveret.cluster.membership.peer import Peer
from leveret.cluster.membership.publish_hold import PublishHold
from leveret.cluster.metadata.mirror import MetadataMirror
from leveret.cluster.options import Timing
from leveret.cluster.tasks import Tasks

_STARTING = "it is starting"


class RoutingLease:
    """This node's permission to route. Without it, the node is paused."""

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
        self.reevaluate_at = -math.inf  # From then on, `reevaluate` must run before any routing.
        # Reevaluates the peers too, so that what the store has of them is read before any routing.
        self.on_overdue: list[Callable[[], None]] = []
        self.on_pause: list[Callable[[str], None]] = []
        self.on_resume: list[Callable[[], None]] = []
        self.is_leaving = False
        self._withdrew_at = -math.inf

    def leave(self) -> None:
        self.is_leaving, self.pause_reason = True, "it is stopping"

    def heartbeat_timestamp(self) -> float:
        """Return the `sent_at` of a heartbeat: the time, or 0 to withdraw.

        A node that is paused and cannot catch up withdraws, so that no barrier waits for it.
        """
        now = self._tasks.now()
        is_stuck = self.is_leaving or self._mirror.lag_seconds() > self._timing.retry_interval
        if self.pause_reason is None or not is_stuck:
            return now
        self._withdrew_at = now
        return 0

    def reevaluate_if_overdue(self) -> None:
        if self.pause_reason is None and self._tasks.now() >= self.reevaluate_at:
            self._tasks.notify(self.on_overdue)

    def reevaluate(self) -> None:
        """Pause or resume the node, according to the grants that it holds now."""
        now, running = self._tasks.now(), self._running_peers()
        trusted = self._timing.trusted_lease
        granted_at, unheard = self._lease.grant.granted_at(), []
        if self.pause_reason != _STARTING:  # Only the store can let a node start.
            peer_grants = {peer.name: self._granted_by(peer) for peer in running}
            unheard = [name for name, at in peer_grants.items() if at + trusted <= now]
            granted_at = max(granted_at, min([now, *peer_grants.values()]))
        expires_at = granted_at + trusted
        reason = None
        if self.publish_hold.was_taken_for_dead():
            reason = "other nodes have taken it for dead, so its consumers may have missed messages"
        elif self._mirror.lag_seconds() > self._timing.lag_max:
            reason = "it has fallen behind etcd"
        elif expires_at <= now:
            reason = f"it has heard from neither etcd nor {', '.join(map(repr, unheard))}"
        self.publish_hold.reevaluate(now, running, is_paused=reason is not None)
        self.reevaluate_at = (
            math.inf if reason else min(expires_at, self.publish_hold.reevaluate_at)
        )
        if reason is None and self.pause_reason is not None:
            self.pause_reason = None
            self._tasks.notify(self.on_resume)
        elif reason is not None and self.pause_reason is None:
            self.pause_reason = reason
            self._tasks.notify(self.on_pause, reason)

    def _granted_by(self, peer: Peer) -> float:
        """Return the time of the peer's latest grant. A withdrawal voids earlier grants."""
        granted_at = peer.grant.granted_at()
        return granted_at if granted_at > self._withdrew_at else -math.inf

    def _running_peers(self) -> list[Peer]:
        """Return the peers that must echo this node's heartbeats."""
        routing = [peer for peer in self._peers.values() if peer.may_be_routing()]
        # A node that died just before the store went down still has its lease. A firewall can
        # make a node look dead too, so only a majority may leave dead nodes out.
        alive = [peer for peer in routing if not peer.seems_dead]
        is_majority = 2 * (len(alive) + 1) > len(routing) + 1
        return alive if is_majority else routing
