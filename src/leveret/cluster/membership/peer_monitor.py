"""Exchanges heartbeats with the other nodes, and decides which of them are dead."""

import asyncio
import contextlib
from collections.abc import Callable

from msgspec.structs import replace

from leveret.cluster.errors import MetadataError
from leveret.cluster.links.connection import PeerConnection
from leveret.cluster.links.control_frames import encode
from leveret.cluster.links.dialer import PeerDialer
from leveret.cluster.links.listener import PeerListener
from leveret.cluster.membership.node_lease import NodeLease
from leveret.cluster.membership.peer import Heartbeat, Peer
from leveret.cluster.membership.peer_links import LinkContext
from leveret.cluster.membership.peer_table import PeerTable
from leveret.cluster.membership.routing_lease import RoutingLease
from leveret.cluster.metadata.client import MetadataClient
from leveret.cluster.metadata.mirror import MetadataMirror
from leveret.cluster.metadata.operations import MetadataEntry
from leveret.cluster.options import ClusterOptions
from leveret.cluster.tasks import Signal, Tasks

HEARTBEAT = "members.heartbeat"
CAUGHT_UP = "members.caught_up"  # Follows all that a peer was sent while it was silent.


class PeerMonitor:
    """The failure detector. It judges the peers, and this node's routing lease."""

    def __init__(
        self,
        options: ClusterOptions,
        *,
        dialer: PeerDialer,
        metadata: MetadataClient,
        mirror: MetadataMirror,
        lease: NodeLease,
        tasks: Tasks,
    ) -> None:
        self._metadata = metadata
        self._mirror = mirror
        self._lease = lease
        self._timing = options.timing
        self._tasks = tasks
        self.peers: dict[str, Peer] = {}
        self.routing_lease = RoutingLease(lease, mirror, self.peers, options.timing, tasks)
        self.link_context = LinkContext(
            local_name=options.node_name,
            dialer=dialer,
            mirror=mirror,
            routing_lease=self.routing_lease,
            tasks=tasks,
            on_change=self.reevaluate_soon,
        )
        self.table = PeerTable(self.peers, self.link_context, lease, options.timing)
        self._links = self.table.links
        # Fires at least with every heartbeat, so waiters can watch the time.
        self.changed = Signal()
        self.local_alarm: Callable[[], str | None] = lambda: None
        self.on_reevaluated: list[Callable[[], None]] = []
        self._is_reevaluation_due = False
        self._deadline_timer: asyncio.TimerHandle | None = None
        self._last_sent: dict[str, object] = {}  # By peer: the urgent part of the last heartbeat.
        self.routing_lease.on_overdue.append(self.reevaluate)
        self.routing_lease.on_pause.append(self._drop_data_links)

    def start(self, listener: PeerListener) -> None:
        """Open the links, and start sending heartbeats."""
        self._mirror.on_advance.append(self.reevaluate_soon)
        self._lease.on_renewed.append(self.reevaluate_soon)
        self.table.start(listener)
        self._tasks.spawn(self._keep_sending_heartbeats())

    async def leave(self) -> None:
        """Tell the peers that this node stops, and close the links after a short time to flush."""
        self.routing_lease.leave()
        self._send_heartbeats(only_if_changed=False)
        for links in self._links.values():
            links.stop_dialling()
        peers = self.peers.values()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._timing.request_timeout / 2):
                await _close([link for peer in peers for link in peer.data_links.values()])
                await _close([peer.control.connection for peer in peers if peer.control])
        for links in self._links.values():
            links.drop_links()

    def on_heartbeat(self, peer: Peer, heartbeat: Heartbeat) -> None:
        if heartbeat.is_paused != peer.heartbeat.is_paused:
            peer.redial.fire()
        peer.heartbeat, peer.heard_at = heartbeat, self._tasks.now()
        peer.stopped_routing = not heartbeat.sent_at
        peer.holds_publishes = bool(heartbeat.grace_period)
        if peer.is_silent and peer.control is not None:
            peer.is_silent = False
            peer.control.send(CAUGHT_UP, encode(peer.absences))
        if heartbeat.grace_period:
            peer.grace_period, peer.is_leaving = heartbeat.grace_period, heartbeat.is_leaving
        else:  # Release 0.1 has no grace period, and only withdraws when it leaves.
            peer.grace_period, peer.is_leaving = peer.timing.node_lease, peer.stopped_routing
        self._mirror.expect_change(heartbeat.changed_at)
        peer.count_echo()
        for name, revision in (heartbeat.linked_nodes | {peer.name: heartbeat.revision}).items():
            if (other := self.peers.get(name)) is not None:
                other.revision = max(other.revision, revision)
        self.reevaluate_soon()

    def on_initial_state_sent(self, peer: Peer, _: None) -> None:
        peer.has_initial_state = True
        peer.count_echo()
        self.reevaluate_soon()

    def on_caught_up(self, peer: Peer, absences: int) -> None:
        peer.absences_caught_up = absences
        peer.count_echo()
        self.reevaluate_soon()

    def reevaluate_soon(self) -> None:
        if self.table.is_started and not self._is_reevaluation_due:
            self._is_reevaluation_due = True
            asyncio.get_running_loop().call_soon(self._tasks.host.guard, self.reevaluate)

    def reevaluate(self) -> None:
        """Decide which peers have crashed or ended and whether this node may route. Report it."""
        self._is_reevaluation_due = False
        if self.routing_lease.is_leaving:
            return
        for links in self._links.values():
            self._check_if_dead(links.peer)
            if not links.peer.is_live and not links.peer.is_up:
                links.end_boot()
        self.routing_lease.reevaluate()
        self._send_heartbeats(only_if_changed=True)
        for links in self._links.values():
            if links.missing_data_link():
                links.peer.redial.fire()
        self._tasks.notify(self.on_reevaluated)
        self.changed.fire()
        self._set_deadline_timer()

    def _set_deadline_timer(self) -> None:
        """Schedule a re-evaluation for any deadline that comes before the next heartbeat."""
        if self._deadline_timer is not None:
            self._deadline_timer.cancel()
        now = self._tasks.now()
        grace_ends = [peer.grace_ends_at() for peer in self.peers.values()]
        delay = min([self.routing_lease.reevaluate_at, *(t for t in grace_ends if t > now)]) - now
        if delay < self._timing.heartbeat_interval:
            self._deadline_timer = asyncio.get_running_loop().call_later(
                delay, self.reevaluate_soon
            )

    async def _keep_sending_heartbeats(self) -> None:
        interval = self._timing.heartbeat_interval
        while not self.routing_lease.is_leaving and not self._tasks.host.is_halted():
            self.reevaluate()
            self._send_heartbeats(only_if_changed=False)
            await asyncio.sleep(interval)
            # A late wake-up counts as one interval, since this node's stall is no peer's silence.
            for links in self._links.values():
                links.check_silence(interval)

    def _send_heartbeats(self, *, only_if_changed: bool) -> None:
        """Send a heartbeat to each linked peer. Changes go at once, since barriers await them."""
        routing_lease = self.routing_lease
        linked = [peer for peer in self.peers.values() if peer.is_up]
        shared = Heartbeat(
            revision=self._mirror.revision,
            changed_at=self._mirror.changed_at,
            sent_at=routing_lease.heartbeat_timestamp(),
            is_paused=routing_lease.pause_reason is not None,
            alarm=self.local_alarm(),
            linked_nodes={peer.name: peer.revision for peer in linked},
            grace_period=self._timing.grace_period,
            is_leaving=routing_lease.is_leaving,
            encryption="required" if self._metadata.protection.is_required else "able",
        )
        linked_names = list(shared.linked_nodes)
        state = shared.revision, not shared.sent_at, shared.is_paused, shared.alarm, linked_names
        last_sent, self._last_sent = self._last_sent, {}
        for peer in linked:
            urgent = self._last_sent[peer.name] = state, peer.control, not peer.heartbeat.sent_at
            if peer.control is None or (only_if_changed and last_sent.get(peer.name) == urgent):
                continue
            sent = {purpose: link.endpoint.sent_bytes for purpose, link in peer.data_links.items()}
            heartbeat = replace(
                shared, echo=peer.heartbeat.sent_at, sent_bytes=sent, absences=peer.absences
            )
            peer.control.send(HEARTBEAT, encode(heartbeat))
            peer.control.flush()

    def _check_if_dead(self, peer: Peer) -> None:
        """Revoke the lease of a peer that has closed its link and its port, and that nobody hears.

        A firewall that resets connections looks the same, which `PublishHold` makes safe.
        """
        is_heard = any(peer.name in other.heartbeat.linked_nodes for other in self.peers.values())
        seems_dead = peer.closed_last_link and peer.refuses_connections and not is_heard
        if seems_dead and not peer.seems_dead and peer.live_entry is not None:
            self._tasks.spawn(self._revoke_lease(peer, peer.live_entry))
        peer.seems_dead = seems_dead

    async def _revoke_lease(self, peer: Peer, live_entry: MetadataEntry) -> None:
        while peer.seems_dead and peer.live_entry is live_entry:
            try:
                return await self._metadata.revoke_lease(live_entry.lease)
            except MetadataError:
                await asyncio.sleep(self._timing.retry_interval)

    def _drop_data_links(self, _pause_reason: str) -> None:
        for links in self._links.values():
            links.drop_data_links()


async def _close(connections: list[PeerConnection]) -> None:
    for connection in connections:
        connection.close()
    for connection in connections:
        await connection.wait_closed()
