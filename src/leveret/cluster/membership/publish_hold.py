"""Makes publishers wait while other nodes may take this one for killed.

A firewall that resets connections makes a running node look like a killed one. The others then
revoke its lease, and confirm changes without it after `Timing.grace`. So this node routes only
within that time of sending either of these:

- a renewal that found its `live/` key in etcd, or
- a heartbeat that every node that may be running has echoed.

`Standing` covers the much longer time after which others give up on a node that is only silent.
"""

import logging
import math
from collections.abc import Callable, Iterable
from enum import Enum, auto

from leveret.cluster.membership.node_lease import NodeLease
from leveret.cluster.membership.peer import Peer
from leveret.cluster.options import Timing
from leveret.cluster.tasks import Tasks

_TRUSTED_SHARE = 0.9  # Of the grace period. Clocks drift.
_SHARE_UNTIL_ETCD_IS_ASKED = 0.6  # An echo takes up to two heartbeats, which is half of it.

_log = logging.getLogger("leveret.cluster")


class HoldScope(Enum):
    NOTHING = auto()
    # A majority has lost etcd and takes the rest for killed, but those may be adding bindings.
    # They cannot delete a queue that is served here, so its name still leads to it.
    ALL_BUT_BY_QUEUE_NAME = auto()
    ALL = auto()


class PublishHold:
    def __init__(
        self, lease: NodeLease, peers: dict[str, Peer], timing: Timing, tasks: Tasks
    ) -> None:
        self._lease = lease
        self._peers = peers
        self._timing = timing
        self._tasks = tasks
        self.scope = HoldScope.NOTHING
        self.review_at = -math.inf  # Until then, the passing of time changes nothing.
        self.on_change: list[Callable[[HoldScope], None]] = []
        self._warn_at = math.inf

    def review(self, now: float, view: list[Peer], is_paused: bool) -> None:
        """Decide which publishes must wait now, and tell `on_change` if that is new.

        `view` has the nodes that this one, or a majority with it, takes to be running.
        """
        grace = self._timing.grace_period
        possible = [peer for peer in self._peers.values() if self._may_be_running(peer)]
        echoed_at = _echoed_at(possible, now)
        ask_etcd_at = echoed_at + _SHARE_UNTIL_ETCD_IS_ASKED * grace
        self._lease.set_needed(is_paused or ask_etcd_at <= now)

        safe_until = (
            max(echoed_at, self._lease.grant.continuously_granted_at()) + _TRUSTED_SHARE * grace
        )
        view_safe_until = _echoed_at(view, now) + _TRUSTED_SHARE * grace
        deadlines = ask_etcd_at, safe_until, view_safe_until
        self.review_at = min([at for at in deadlines if at > now], default=math.inf)
        if safe_until > now:
            held = HoldScope.NOTHING
        else:
            held = HoldScope.ALL_BUT_BY_QUEUE_NAME if view_safe_until > now else HoldScope.ALL

        if held is HoldScope.NOTHING or is_paused:
            self._warn_at = math.inf
        elif self.scope is HoldScope.NOTHING:
            self._warn_at = now + self._timing.request_timeout
        elif self._warn_at <= now:
            self._warn_at = math.inf
            _log.warning(
                "Publishers wait: this node hears from neither etcd nor all other nodes, so it may"
                " be missing new bindings."
            )
        if held is not self.scope:
            self.scope = held
            self._tasks.notify(self.on_change, held)

    def _may_be_running(self, peer: Peer) -> bool:
        """Whether the peer may be changing bindings, even if its lease has just ended.

        A node whose lease was revoked by mistake takes a new one at once, if it has etcd.
        """
        if peer.has_left:
            return False
        return (
            peer.may_be_routing()
            or self._lease.grant.granted_at() < peer.lease_ended_at + peer.grace_period
        )


def _echoed_at(peers: Iterable[Peer], now: float) -> float:
    return min([peer.grant.continuously_granted_at() for peer in peers], default=now)
