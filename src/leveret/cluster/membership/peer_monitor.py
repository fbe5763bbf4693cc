"""The other nodes: who they are by etcd's keys, and how they are by their heartbeats."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable

from msgspec.structs import replace

from leveret.cluster.errors import ClusterError, LinkError, MetadataError
from leveret.cluster.links.connection import PeerConnection
from leveret.cluster.links.control import encode
from leveret.cluster.links.handshake import PROBE, Greeting
from leveret.cluster.links.listener import NotReadyError, PeerListener
from leveret.cluster.membership.lease_grant import LeaseGrant
from leveret.cluster.membership.node_lease import NodeLease
from leveret.cluster.membership.peer import Heartbeat, Peer
from leveret.cluster.membership.peer_links import LinkContext, PeerLinks
from leveret.cluster.membership.records import (
    CLUSTER_KEY,
    LIVE_PREFIX,
    NODE_PREFIX,
    LiveRecord,
    NodeRecord,
    read_json,
)
from leveret.cluster.membership.routing_lease import RoutingLease
from leveret.cluster.metadata.client import MetadataClient
from leveret.cluster.metadata.mirror import MetadataMirror
from leveret.cluster.metadata.operations import Change, Entry
from leveret.cluster.options import Timing
from leveret.cluster.tasks import Signal, Tasks

HEARTBEAT = "members.heartbeat"

_log = logging.getLogger("leveret.cluster")


class PeerMonitor:
    def __init__(
        self,
        name: str,
        door: PeerListener,
        etcd: MetadataClient,
        mirror: MetadataMirror,
        lease: NodeLease,
        timing: Timing,
        tasks: Tasks,
    ) -> None:
        self._name = name
        self._etcd = etcd
        self._mirror = mirror
        self._lease = lease
        self._timing = timing
        self._tasks = tasks
        self.peers: dict[str, Peer] = {}
        self.links: dict[str, PeerLinks] = {}
        self.routing_lease = RoutingLease(lease, mirror, self.peers, timing, tasks)
        self.link_context = LinkContext(
            name, door, mirror, self.routing_lease, tasks, self.review_soon
        )
        self.changed = Signal()  # Also at every heartbeat, so that waiters can watch the time.
        self.local_alarm: Callable[[], str | None] = lambda: None
        self.on_review: list[Callable[[], None]] = []
        self._is_started = False
        self._is_review_due = False
        self._timer: asyncio.TimerHandle | None = None
        self._told: dict[str, object] = {}  # The news in the last heartbeat to each.
        self._complaints: dict[str, str] = {}
        self.routing_lease.on_pause.append(self._drop_streams)

    def watch_member_keys(self) -> None:
        present = self._mirror.with_prefix(NODE_PREFIX) + self._mirror.with_prefix(LIVE_PREFIX)
        self._apply(self._mirror.revision, [Change(entry.key, None, entry) for entry in present])
        self._mirror.subscribe(self._apply)

    def start(self) -> None:
        self._is_started = True
        self._mirror.on_advance.append(self.review_soon)
        self._lease.on_renewed.append(self.review_soon)
        self.link_context.listener.open(self._require_welcome, self._take)
        for contact in self.links.values():
            contact.start()
        self._tasks.spawn(self._keep_beating())

    async def leave(self) -> None:
        """What has been written to the links is still sent, if the peer reads it soon."""
        self.routing_lease.leave()
        self.link_context.listener.close()
        self._beat(always=True)
        for contact in self.links.values():
            contact.stop_dialling()
        peers = self.peers.values()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._timing.request_timeout / 2):
                await _close([each for peer in peers for each in peer.data_links.values()])
                await _close([peer.control.connection for peer in peers if peer.control])
        for contact in self.links.values():
            contact.drop_links()

    def on_heartbeat(self, peer: Peer, beat: Heartbeat) -> None:
        if beat.is_paused != peer.heartbeat.is_paused:
            peer.redial.fire()
        peer.heartbeat, peer.heard_at, peer.has_withdrawn = beat, time.monotonic(), not beat.sent_at
        peer.grace_period = beat.grace or peer.timing.lease
        peer.has_left = beat.is_leaving if beat.grace else peer.has_withdrawn
        self._mirror.expect_change(beat.changed_at)
        if beat.echo:
            peer.grant.extend(beat.changed_at, beat.echo)
        for name, revision in (beat.hears | {peer.name: beat.revision}).items():
            if (other := self.peers.get(name)) is not None:
                other.revision = max(other.revision, revision)
        self.review_soon()

    def on_initial_state_sent(self, peer: Peer, _: None) -> None:
        peer.has_initial_state = True
        self.review_soon()

    def review_soon(self) -> None:
        if self._is_started and not self._is_review_due:
            self._is_review_due = True
            asyncio.get_running_loop().call_soon(self._tasks.host.guard, self.review)

    def review(self) -> None:
        self._is_review_due = False
        if self.routing_lease.has_left:
            return
        for contact in self.links.values():
            peer = contact.peer
            self._judge_death(peer)
            if not peer.is_live and not peer.is_up:
                contact.end_boot()
        self.routing_lease.review()
        self._beat(always=False)
        for contact in self.links.values():
            if contact.missing_data_link():
                contact.peer.redial.fire()
        self._tasks.notify(self.on_review)
        self.changed.fire()
        self._set_timer()

    def _set_timer(self) -> None:
        """Schedule a review for any deadline that comes before the next heartbeat."""
        if self._timer is not None:
            self._timer.cancel()
        now = time.monotonic()
        deadlines = [peer.grace_ends_at() for peer in self.peers.values()]
        at = min([self.routing_lease.review_at, *(each for each in deadlines if each > now)])
        if at < now + self._timing.heartbeat_interval:
            self._timer = asyncio.get_running_loop().call_later(at - now, self.review_soon)

    async def _keep_beating(self) -> None:
        period = self._timing.heartbeat_interval
        while not self.routing_lease.has_left and not self._tasks.host.is_halted():
            self.review()
            self._beat(always=True)
            await asyncio.sleep(period)
            # However late this is, it counts as one period: our own stall is no peer's silence.
            for contact in self.links.values():
                contact.check_silence(period)
                self._complain_of(contact.peer)

    def _beat(self, always: bool) -> None:
        """News goes at once, since barriers wait for it."""
        standing, linked = self.routing_lease, [peer for peer in self.peers.values() if peer.is_up]
        beat = Heartbeat(
            self._mirror.revision,
            self._mirror.changed_at,
            standing.heartbeat_timestamp(),
            is_paused=standing.pause_reason is not None,
            alarm=self.local_alarm(),
            hears={peer.name: peer.revision for peer in linked},
            grace=self._timing.grace_period,
            is_leaving=standing.has_left,
            encryption="required" if self._etcd.protection.is_required else "able",
        )
        news = beat.revision, not beat.sent_at, beat.is_paused, beat.alarm, list(beat.hears)
        for peer in linked:
            told = news, peer.control, not peer.heartbeat.sent_at
            if peer.control is not None and (always or self._told.get(peer.name) != told):
                self._told[peer.name] = told
                sent = {
                    purpose: each.endpoint.sent_bytes for purpose, each in peer.data_links.items()
                }
                own = replace(beat, echo=peer.heartbeat.sent_at, sent_bytes=sent)
                peer.control.send(HEARTBEAT, encode(own))
                peer.control.flush()

    def _judge_death(self, peer: Peer) -> None:
        """Decide whether a peer's process has ended, by its closed links and port.

        A firewall that resets connections looks the same, which `Hold` makes safe.
        """
        is_heard = any(peer.name in other.heartbeat.hears for other in self.peers.values())
        is_dead = peer.closed_last_link and peer.refuses_connections and not is_heard
        if is_dead and not peer.is_dead and peer.live_entry is not None:
            self._tasks.spawn(self._revoke(peer, peer.live_entry))
        peer.is_dead = is_dead

    async def _revoke(self, peer: Peer, live: Entry) -> None:
        while peer.is_dead and peer.live_entry is live:
            try:
                return await self._etcd.revoke_lease(live.lease)
            except MetadataError:
                await asyncio.sleep(self._timing.retry_interval)

    def _complain_of(self, peer: Peer) -> None:
        is_overdue = time.monotonic() - peer.last_seen_at() > peer.timing.lease
        problem = peer.dial_error if peer.is_live and is_overdue and not peer.is_dead else ""
        if problem and problem != self._complaints.get(peer.name):
            _log.warning(
                "Node %r is running, but cannot be reached at %s:%d: %s.",
                *(peer.name, peer.record.host, peer.record.port, problem),
            )
        self._complaints[peer.name] = problem

    def _drop_streams(self, _: str) -> None:
        for contact in self.links.values():
            contact.drop_data_links()

    def _require_welcome(self, greeting: Greeting) -> None:
        if greeting.purpose == PROBE:
            return
        if greeting.sender in self.links:
            self.links[greeting.sender].check_greeting(greeting)
        elif greeting.booted_at > self._mirror.revision:
            self._mirror.catch_up_to(greeting.booted_at)
            raise NotReadyError("this node has not heard of it yet")
        else:
            raise LinkError(f"node {greeting.sender!r} is not in the cluster")

    def _take(self, stream: PeerConnection, greeting: Greeting) -> None:
        if greeting.purpose == PROBE:
            stream.close()
        else:
            self.links[greeting.sender].attach(stream, greeting)

    def _apply(self, _: int, changes: list[Change]) -> None:
        for key, _old, new in changes:
            if key == CLUSTER_KEY and new is None:
                raise ClusterError("the cluster has been deleted from etcd")
            if key.startswith(NODE_PREFIX):
                self._apply_node(key.removeprefix(NODE_PREFIX), new)
        for key, _old, new in changes:
            if key.startswith(LIVE_PREFIX):
                self._apply_live(key.removeprefix(LIVE_PREFIX), new)

    def _apply_node(self, name: str, entry: Entry | None) -> None:
        if name == self._name:
            if self._is_started:
                self._lease.require_registered(entry)
        elif entry is None:
            del self.peers[name]
            contact = self.links.pop(name)
            contact.stop_dialling()
            contact.end_boot()
            self._told.pop(name, None)
        else:
            record = read_json(entry, NodeRecord)
            if name not in self.peers:
                self.peers[name] = Peer(name, record, LeaseGrant(self._mirror))
                self.links[name] = PeerLinks(self.peers[name], self.link_context)
                if self._is_started:
                    self.links[name].start()
            peer = self.peers[name]
            peer.record, peer.timing = record, Timing(max(record.lease_seconds, self._timing.lease))

    def _apply_live(self, name: str, entry: Entry | None) -> None:
        if name == self._name:
            self._lease.renewal_due.fire()
        elif (peer := self.peers.get(name)) is not None:
            peer.live_entry = entry
            if entry is None:
                peer.lease_ended_at = time.monotonic()
            else:
                self.links[name].on_boot_seen(
                    read_json(entry, LiveRecord).boot_id, entry.mod_revision
                )
                peer.seen_live_at = time.monotonic()
                peer.closed_last_link = peer.refuses_connections = peer.is_dead = peer.has_left = (
                    False
                )
                peer.redial.fire()


async def _close(streams: list[PeerConnection]) -> None:
    for stream in streams:
        stream.close()
    for stream in streams:
        await stream.wait_closed()
