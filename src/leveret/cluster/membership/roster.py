"""The other nodes: who they are by etcd's keys, and how they are by their heartbeats."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable

from msgspec.structs import replace

from leveret.cluster.errors import ClusterError, EtcdError, LinkError
from leveret.cluster.etcd.client import Etcd
from leveret.cluster.etcd.mirror import Mirror
from leveret.cluster.etcd.operations import Change, Entry
from leveret.cluster.links.control import encode
from leveret.cluster.links.door import Door, NotNowError
from leveret.cluster.links.handshake import PROBE, Greeting
from leveret.cluster.links.stream import Stream
from leveret.cluster.membership.contact import Contact, Switchboard
from leveret.cluster.membership.cover import Cover
from leveret.cluster.membership.lease import Lease
from leveret.cluster.membership.peer import Heartbeat, Peer
from leveret.cluster.membership.records import CLUSTER, LIVE, NODE, LiveRecord, NodeRecord, read
from leveret.cluster.membership.standing import Standing
from leveret.cluster.options import Timing
from leveret.cluster.tasks import Signal, Tasks

HEARTBEAT = "members.heartbeat"

_log = logging.getLogger("leveret.cluster")


class Roster:
    def __init__(
        self,
        name: str,
        door: Door,
        etcd: Etcd,
        mirror: Mirror,
        lease: Lease,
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
        self.contacts: dict[str, Contact] = {}
        self.standing = Standing(lease, mirror, self.peers, timing, tasks)
        self.board = Switchboard(name, door, mirror, self.standing, tasks, self.review_soon)
        self.changed = Signal()  # Also at every heartbeat, so that waiters can watch the time.
        self.local_alarm: Callable[[], str | None] = lambda: None
        self.on_review: list[Callable[[], None]] = []
        self._is_started = False
        self._is_review_due = False
        self._timer: asyncio.TimerHandle | None = None
        self._told: dict[str, object] = {}  # The news in the last heartbeat to each.
        self._complaints: dict[str, str] = {}
        self.standing.on_pause.append(self._drop_streams)

    def follow_keys(self) -> None:
        present = self._mirror.under(NODE) + self._mirror.under(LIVE)
        self._apply(self._mirror.revision, [Change(entry.key, None, entry) for entry in present])
        self._mirror.subscribe(self._apply)

    def start(self) -> None:
        self._is_started = True
        self._mirror.on_advance.append(self.review_soon)
        self._lease.on_renewed.append(self.review_soon)
        self.board.door.open(self._require_welcome, self._take)
        for contact in self.contacts.values():
            contact.start()
        self._tasks.spawn(self._keep_beating())

    async def leave(self) -> None:
        """What has been written to the links is still sent, if the peer reads it soon."""
        self.standing.leave()
        self.board.door.close()
        self._beat(always=True)
        for contact in self.contacts.values():
            contact.stop_dialling()
        peers = self.peers.values()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._timing.answer / 2):
                await _close([each for peer in peers for each in peer.streams.values()])
                await _close([peer.control.stream for peer in peers if peer.control])
        for contact in self.contacts.values():
            contact.drop_links()

    def hear(self, peer: Peer, beat: Heartbeat) -> None:
        if beat.is_paused != peer.said.is_paused:
            peer.redial.fire()
        peer.said, peer.heard_at, peer.has_withdrawn = beat, time.monotonic(), not beat.sent_at
        peer.grace = beat.grace or peer.timing.lease
        peer.has_left = beat.is_leaving if beat.grace else peer.has_withdrawn
        self._mirror.expect(beat.changed_at)
        if beat.echo:
            peer.cover.offer(beat.changed_at, beat.echo)
        for name, revision in (beat.hears | {peer.name: beat.revision}).items():
            if (other := self.peers.get(name)) is not None:
                other.revision = max(other.revision, revision)
        self.review_soon()

    def note_introduced(self, peer: Peer, _: None) -> None:
        peer.is_introduced = True
        self.review_soon()

    def review_soon(self) -> None:
        if self._is_started and not self._is_review_due:
            self._is_review_due = True
            asyncio.get_running_loop().call_soon(self._tasks.loop.guard, self.review)

    def review(self) -> None:
        self._is_review_due = False
        if self.standing.has_left:
            return
        for contact in self.contacts.values():
            peer = contact.peer
            self._judge_death(peer)
            if not peer.is_live and not peer.is_up:
                contact.end_boot()
        self.standing.review()
        self._beat(always=False)
        for contact in self.contacts.values():
            if contact.missing_stream():
                contact.peer.redial.fire()
        self._tasks.tell(self.on_review)
        self.changed.fire()
        self._set_timer()

    def _set_timer(self) -> None:
        """Schedule a review for any deadline that comes before the next heartbeat."""
        if self._timer is not None:
            self._timer.cancel()
        now = time.monotonic()
        deadlines = [peer.grace_ends_at() for peer in self.peers.values()]
        at = min([self.standing.review_at, *(each for each in deadlines if each > now)])
        if at < now + self._timing.beat:
            self._timer = asyncio.get_running_loop().call_later(at - now, self.review_soon)

    async def _keep_beating(self) -> None:
        period = self._timing.beat
        while not self.standing.has_left and not self._tasks.loop.is_halted():
            self.review()
            self._beat(always=True)
            await asyncio.sleep(period)
            # However late this is, it counts as one period: our own stall is no peer's silence.
            for contact in self.contacts.values():
                contact.listen(period)
                self._complain_of(contact.peer)

    def _beat(self, always: bool) -> None:
        """News goes at once, since barriers wait for it."""
        standing, linked = self.standing, [peer for peer in self.peers.values() if peer.is_up]
        beat = Heartbeat(
            self._mirror.revision,
            self._mirror.changed_at,
            standing.stamp(),
            is_paused=standing.paused is not None,
            alarm=self.local_alarm(),
            hears={peer.name: peer.revision for peer in linked},
            grace=self._timing.grace,
            is_leaving=standing.has_left,
            encryption="required" if self._etcd.protection.is_required else "able",
        )
        news = beat.revision, not beat.sent_at, beat.is_paused, beat.alarm, list(beat.hears)
        for peer in linked:
            told = news, peer.control, not peer.said.sent_at
            if peer.control is not None and (always or self._told.get(peer.name) != told):
                self._told[peer.name] = told
                sent = {purpose: each.endpoint.sent_bytes for purpose, each in peer.streams.items()}
                own = replace(beat, echo=peer.said.sent_at, sent_bytes=sent)
                peer.control.send(HEARTBEAT, encode(own))
                peer.control.write_out()

    def _judge_death(self, peer: Peer) -> None:
        """Decide whether a peer's process has ended, by its closed links and port.

        A firewall that resets connections looks the same, which `Hold` makes safe.
        """
        is_heard = any(peer.name in other.said.hears for other in self.peers.values())
        is_dead = peer.hung_up and peer.refuses and not is_heard
        if is_dead and not peer.is_dead and peer.live is not None:
            self._tasks.spawn(self._revoke(peer, peer.live))
        peer.is_dead = is_dead

    async def _revoke(self, peer: Peer, live: Entry) -> None:
        while peer.is_dead and peer.live is live:
            try:
                return await self._etcd.revoke(live.lease)
            except EtcdError:
                await asyncio.sleep(self._timing.heartbeat)

    def _complain_of(self, peer: Peer) -> None:
        is_overdue = time.monotonic() - peer.last_sign_at() > peer.timing.lease
        problem = peer.problem if peer.is_live and is_overdue and not peer.is_dead else ""
        if problem and problem != self._complaints.get(peer.name):
            _log.warning(
                "Node %r is running, but cannot be reached at %s:%d: %s.",
                *(peer.name, peer.record.host, peer.record.port, problem),
            )
        self._complaints[peer.name] = problem

    def _drop_streams(self, _: str) -> None:
        for contact in self.contacts.values():
            contact.drop_streams()

    def _require_welcome(self, greeting: Greeting) -> None:
        if greeting.purpose == PROBE:
            return
        if greeting.sender in self.contacts:
            self.contacts[greeting.sender].require_welcome(greeting)
        elif greeting.booted_at > self._mirror.revision:
            self._mirror.want(greeting.booted_at)
            raise NotNowError("this node has not heard of it yet")
        else:
            raise LinkError(f"node {greeting.sender!r} is not in the cluster")

    def _take(self, stream: Stream, greeting: Greeting) -> None:
        if greeting.purpose == PROBE:
            stream.close()
        else:
            self.contacts[greeting.sender].take(stream, greeting)

    def _apply(self, _: int, changes: list[Change]) -> None:
        for key, _old, new in changes:
            if key == CLUSTER and new is None:
                raise ClusterError("the cluster has been deleted from etcd")
            if key.startswith(NODE):
                self._apply_node(key.removeprefix(NODE), new)
        for key, _old, new in changes:
            if key.startswith(LIVE):
                self._apply_live(key.removeprefix(LIVE), new)

    def _apply_node(self, name: str, entry: Entry | None) -> None:
        if name == self._name:
            if self._is_started:
                self._lease.require_listed(entry)
        elif entry is None:
            del self.peers[name]
            contact = self.contacts.pop(name)
            contact.stop_dialling()
            contact.end_boot()
            self._told.pop(name, None)
        else:
            record = read(entry, NodeRecord)
            if name not in self.peers:
                self.peers[name] = Peer(name, record, Cover(self._mirror))
                self.contacts[name] = Contact(self.peers[name], self.board)
                if self._is_started:
                    self.contacts[name].start()
            peer = self.peers[name]
            peer.record, peer.timing = record, Timing(max(record.lease_seconds, self._timing.lease))

    def _apply_live(self, name: str, entry: Entry | None) -> None:
        if name == self._name:
            self._lease.due.fire()
        elif (peer := self.peers.get(name)) is not None:
            peer.live = entry
            if entry is None:
                peer.lease_ended_at = time.monotonic()
            else:
                self.contacts[name].note_boot(read(entry, LiveRecord).boot_id, entry.mod_revision)
                peer.seen_live_at = time.monotonic()
                peer.hung_up = peer.refuses = peer.is_dead = peer.has_left = False
                peer.redial.fire()


async def _close(streams: list[Stream]) -> None:
    for stream in streams:
        stream.close()
    for stream in streams:
        await stream.ended()
