"""Makes publishers wait while other nodes may be confirming changes without this one.

The others go on `Timing.grace_period` after this node falls silent, or seems to have been killed,
as it does behind a firewall that resets connections. So for each node that may be running, this
node routes only within that time of sending either of these:

- a heartbeat which that node has echoed, once the changes made without this node are handled, or
- a renewal that found this node's `live/` key and no `linked/` key, once its revision is applied.

`RoutingLease` covers the much longer time after which this node must also close its connections.

The store does not have the transient queues that were declared while this node was taken for dead.
So a node that was cut off from everything also waits a short time for its peers to announce them.
"""

import math
from collections.abc import Callable, Iterable
from enum import Enum, auto

from leveret.cluster.membership.node_lease import NodeLease
from leveret.cluster.membership.peer import Peer
from leveret.cluster.options import Timing
from leveret.cluster.tasks import Tasks

# Both are fractions of the grace period.
_TRUSTED_FRACTION = 0.9  # The rest allows for clock drift.
_FRACTION_BEFORE_RENEWING = 0.6  # An echo can take two heartbeats, which is half the period.


class HoldScope(Enum):
    """Which publishes must wait."""

    NOTHING = auto()
    # This node is in a majority that has lost the store, and believes the other nodes dead. Those
    # may be adding bindings. But they cannot delete a queue that is served here, so a publish by
    # the queue's name is still routed correctly.
    ALL_BUT_BY_QUEUE_NAME = auto()
    ALL = auto()


class PublishHold:
    """Tracks which publishes must wait, and reports each change to `on_change`."""

    def __init__(
        self, lease: NodeLease, peers: dict[str, Peer], timing: Timing, tasks: Tasks
    ) -> None:
        self._lease = lease
        self._peers = peers
        self._timing = timing
        self._tasks = tasks
        self.scope = HoldScope.NOTHING
        self.reevaluate_at = -math.inf  # Until then, the passing of time changes nothing.
        self.on_change: list[Callable[[HoldScope], None]] = []
        self._was_cut_off = False
        self._await_peers_until = -math.inf
        self._lease_id_when_held = 0

    def was_taken_for_dead(self) -> bool:
        """Return whether the lease has ended during a hold. Each such time is reported once.

        Other nodes may then have forgotten this node's transient queues, and routed without them.
        """
        if self._lease_id_when_held in (0, self._lease.id):
            return False
        self._lease_id_when_held = 0
        return True

    def is_awaited(self) -> bool:
        """Return whether every peer that seems to run waits for this node to apply a change."""
        now = self._tasks.now()
        alive = [p for p in self._peers.values() if p.may_be_routing() and not p.seems_dead]
        answered_at = min(self._lease.grant.continuously_granted_at(), _echoed_by_all(alive, now))
        is_answered = now < answered_at + _TRUSTED_FRACTION * self._timing.grace_period
        return is_answered or self.scope is HoldScope.NOTHING

    def reevaluate(self, now: float, running: list[Peer], *, is_paused: bool) -> None:
        """Decide which publishes must wait now.

        `running` has the peers that this node, or a majority with it, believes to be running.
        """
        grace = self._timing.grace_period
        echoed_at = _echoed_by_all(filter(self._may_be_running, self._peers.values()), now)
        renew_at = echoed_at + _FRACTION_BEFORE_RENEWING * grace
        self._lease.set_needed(is_paused or renew_at <= now)

        renewed_at = self._lease.grant.continuously_granted_at()
        # A peer's snapshot is not read while a link to it seems open, so only its echo will do.
        unread = [peer for peer in self._peers.values() if peer.has_snapshot and peer.is_up]
        current_at = min(self._lease.linked_key.grant.granted_at(), _echoed_by_all(unread, now))
        safe_until = max(echoed_at, current_at) + _TRUSTED_FRACTION * grace
        names_safe_until = _echoed_by_all(running, now) + _TRUSTED_FRACTION * grace
        deadlines = renew_at, safe_until, names_safe_until
        self.reevaluate_at = min([at for at in deadlines if at > now], default=math.inf)
        if safe_until > now:
            scope = HoldScope.NOTHING
        else:
            scope = HoldScope.ALL_BUT_BY_QUEUE_NAME if names_safe_until > now else HoldScope.ALL
        if is_paused or renewed_at + _TRUSTED_FRACTION * grace > now:
            self._lease_id_when_held = 0  # No consumer is left, or the lease has lasted.
        elif scope is not HoldScope.NOTHING and not all(p.is_up for p in self._peers.values()):
            self._lease_id_when_held = self._lease_id_when_held or self._lease.id
        if scope is not HoldScope.NOTHING:
            self._was_cut_off |= scope is HoldScope.ALL and self._lease.problem is not None
        elif self._awaits_announcements(now):
            scope = HoldScope.ALL

        if scope is not self.scope:
            self.scope = scope
            self._tasks.notify(self.on_change, scope)

    def _awaits_announcements(self, now: float) -> bool:
        """Return whether this node has just come back, and lacks the state of a running peer.

        A peer that stays unreachable puts its transient queues in the store within that time.
        """
        if self._was_cut_off:
            self._was_cut_off, self._await_peers_until = False, now + self._timing.silence_timeout
        if all(peer.has_initial_state for peer in self._peers.values() if peer.may_be_routing()):
            self._await_peers_until = -math.inf
        return now < self._await_peers_until

    def _may_be_running(self, peer: Peer) -> bool:
        """Return whether the peer may be changing bindings, even if its lease has just ended.

        A node whose lease was revoked by mistake takes a new one at once, if it reaches the store.
        """
        if peer.is_leaving:
            return False
        new_lease_by = peer.lease_ended_at + peer.grace_period
        return peer.may_be_routing() or self._lease.grant.granted_at() < new_lease_by


def _echoed_by_all(peers: Iterable[Peer], now: float) -> float:
    """Return when the newest heartbeat was sent that all of these peers have echoed."""
    return min([peer.grant.continuously_granted_at() for peer in peers], default=now)
