"""The cluster as the rest of a node sees it: its metadata, the other nodes, and barriers."""

import asyncio
import contextlib
import math
from collections.abc import AsyncGenerator, Callable
from itertools import compress
from typing import TypeVar

import msgspec

from leveret.broker.errors import RefusalError
from leveret.cluster.environment import Environment
from leveret.cluster.errors import PeerDownError
from leveret.cluster.links.control import ControlLink, Topic
from leveret.cluster.links.control_frames import EMPTY_BODY, encode
from leveret.cluster.links.dialer import PeerDialer
from leveret.cluster.links.ephemeral_tls import EphemeralTls
from leveret.cluster.links.handshake import FORWARDING, REPLICATION, NodeIdentity
from leveret.cluster.links.listener import PeerListener
from leveret.cluster.membership.generations import KnownGeneration
from leveret.cluster.membership.joining import ClusterJoiner
from leveret.cluster.membership.node_lease import NodeLease
from leveret.cluster.membership.peer import Heartbeat, Peer
from leveret.cluster.membership.peer_links import INITIAL_STATE_SENT, ReceiverFactory
from leveret.cluster.membership.peer_monitor import CAUGHT_UP, HEARTBEAT, PeerMonitor
from leveret.cluster.membership.records import LIVE_PREFIX
from leveret.cluster.metadata.client import MetadataClient
from leveret.cluster.metadata.mirror import MetadataMirror
from leveret.cluster.options import ClusterOptions
from leveret.cluster.tasks import BrokerHost, Tasks

_FLUSH = "members.flush"
_FIRST_GENERATION = KnownGeneration()

_T = TypeVar("_T")


class Members:
    """This node's membership of the cluster, and its way to send messages to the other nodes.

    Call `open`, then `enter`, and finally `leave`, which is needed even if the others fail.
    """

    def __init__(self, options: ClusterOptions, host: BrokerHost, environment: Environment) -> None:
        self.local_name = options.node_name
        self.advertised_host = options.advertised_host
        self.boot_id = environment.random.randbytes(8).hex()
        self._zone = options.zone
        self.timing = timing = options.timing
        self._poll_seconds = timing.heartbeat_interval / 4  # While a silent peer is awaited.
        self.is_founder = False  # The founder must upload its definitions, and then `mark_ready`.
        self._tasks = tasks = Tasks(host)
        self.spawn = tasks.spawn
        self.now = tasks.now  # The monotonic time in seconds. The cluster reads no other clock.
        self._identity = identity = NodeIdentity(
            self.local_name, self.boot_id, ephemeral_tls=None if options.tls else EphemeralTls()
        )
        self.metadata = metadata = MetadataClient(environment.store, on_replaced=host.fail)
        self.mirror = mirror = MetadataMirror(metadata, timing, tasks)
        self.node_lease = NodeLease(identity, metadata, mirror, timing, tasks)
        self.dialer = PeerDialer(options, identity, environment.network, host)
        self.listener = PeerListener(options, identity, environment.network, tasks)
        self._joiner = ClusterJoiner(
            options,
            environment,
            identity=identity,
            port=self.listener.port,
            dialer=self.dialer,
            metadata=metadata,
            mirror=mirror,
            now=tasks.now,
        )
        self.monitor = monitor = PeerMonitor(
            options,
            dialer=self.dialer,
            metadata=metadata,
            mirror=mirror,
            lease=self.node_lease,
            tasks=tasks,
        )
        self.peers = monitor.peers
        self.routing_lease = monitor.routing_lease
        self._link_context = monitor.link_context

        # A control link has opened. Send the peer all the state that it needs before returning.
        self.on_up = self._link_context.on_up
        self.on_down = self._link_context.on_down  # The control link has ended.
        # The peer's process is gone: it is neither live nor up, or it has restarted.
        self.on_gone = self._link_context.on_gone
        self.on_reevaluated = monitor.on_reevaluated  # Anything about the peers may have changed.
        self.on_pause = self.routing_lease.on_pause
        self.on_resume = self.routing_lease.on_resume
        self.handle(HEARTBEAT, Heartbeat, monitor.on_heartbeat)
        self.handle(
            INITIAL_STATE_SENT, type(None), monitor.on_initial_state_sent, after_metadata=True
        )
        self.handle(CAUGHT_UP, int, monitor.on_caught_up, after_metadata=True)
        self.handle(_FLUSH, type(None), lambda _peer, _body: None, after_metadata=True)

    @property
    def uuid(self) -> str:
        """The cluster's UUID."""
        return self._identity.cluster

    @property
    def generation(self) -> int:
        """The generation of the metadata store."""
        return self._identity.generation

    @property
    def pause_reason(self) -> str | None:
        """Why this node may not route, or None if it may."""
        return self.routing_lease.pause_reason

    def zones(self) -> dict[str, str]:
        """Return the zone of each node, by name. It is empty for a node that has none."""
        peers = self.peers.values()
        return {self.local_name: self._zone} | {peer.name: peer.record.zone for peer in peers}

    # Joining and leaving

    async def open(
        self,
        disk_id: int,
        known_uuid: str = "",
        known_revision: int = 0,
        known_generation: KnownGeneration = _FIRST_GENERATION,
    ) -> None:
        """Find or found the cluster, and load the mirror. Other nodes do not see this one yet.

        The `known` arguments are what the data directory has recorded, if anything.
        """
        self._identity.disk_id = f"{disk_id:x}"
        self.is_founder = await self._joiner.open(known_uuid, known_revision, known_generation)
        self.monitor.table.watch_member_keys()

    async def mark_ready(self) -> None:
        """Let other nodes join, once a new or rebuilt store has its definitions."""
        await self._joiner.mark_ready()
        self.is_founder = False

    async def enter(self) -> None:
        """Register this node, and wait until it may route and has links to the reachable nodes."""
        self.node_lease.id, self._identity.booted_at = await self._joiner.register()
        self.spawn(self.node_lease.keep_alive())
        await self.wait_applied(self._identity.booted_at)
        self.monitor.start(self.listener)
        await self.monitor.changed.until(lambda: self.pause_reason is None)
        deadline = self.now() + self.timing.silence_timeout
        await self.monitor.changed.until(lambda: self._has_all_links() or self.now() > deadline)
        self.spawn(self._joiner.encryption_upgrade.run(self.peers, self.monitor.changed))

    async def leave(self) -> None:
        """Close the links and give up the lease. A second call does nothing."""
        if self.routing_lease.is_leaving:
            return
        try:
            self.listener.close()
            await self.monitor.leave()
            await self._tasks.cancel()
            await self.node_lease.revoke()
        finally:
            await self.metadata.close()

    # Barriers

    async def wait_applied(self, revision: int) -> None:
        """Wait until this node has applied `revision`."""
        await self.mirror.wait_applied(revision)

    async def barrier(self, revision: int, applied_at: float = math.inf) -> None:
        """Wait until every node that routes has applied `revision`.

        After a lease, a node that has not applied it has paused. `RoutingLease` explains why. One
        that does not answer holds its publishes much sooner, counted from `applied_at` if the
        caller knows that this node had the revision by then.
        """
        await self.wait_applied(revision)
        revision, began_at = min(revision, self.mirror.changed_at), self.now()
        while awaited := [
            peer
            for peer in self.peers.values()
            if peer.revision < revision
            and peer.may_be_routing()
            and not self._is_holding_publishes(peer, min(applied_at, began_at))
            and self.now() <= began_at + peer.timing.node_lease
        ]:
            are_responsive = all(peer.is_responsive for peer in awaited)
            await self.monitor.changed.wait(None if are_responsive else self._poll_seconds)

    async def flush(self) -> None:
        """Wait until every node that may be routing has handled the messages sent to it so far.

        A peer that has been unreachable for a lease is skipped. That is safe, because it gets no
        data link until it has handled what `on_up` sends. So is a peer that `is_absent`, which may
        still route by what the store has: put there what it must know, and use `barrier`.
        """
        peers = list(self.peers.values())
        while peers:
            were_absent = await asyncio.gather(*map(self._flush_to, peers))
            peers = [peer for peer in compress(peers, were_absent) if not peer.is_absent()]

    # Messages

    def handle(
        self,
        topic: str,
        message_type: type[_T],
        handler: Callable[[Peer, _T], object],
        *,
        after_metadata: bool = False,
    ) -> None:
        """Register the handler of a topic on the control link.

        The handler returns a result, an awaitable of one, or an async generator for `call_stream`.
        With `after_metadata`, a message waits until this node has applied the metadata that its
        sender had, and stays in order with the other messages of such topics.
        """
        assert topic not in self._link_context.topics
        decode = msgspec.msgpack.Decoder(message_type).decode
        self._link_context.topics[topic] = Topic(decode, handler, after_metadata)

    def serve_forwarding(self, factory: ReceiverFactory) -> None:
        """Pass each new forwarding link to `factory`, after the last one's receiver was `lost`."""
        self._link_context.receiver_factories[FORWARDING] = factory

    def serve_replication(self, factory: ReceiverFactory) -> None:
        """Pass each new replication link to `factory`, after the last one's receiver was `lost`."""
        self._link_context.receiver_factories[REPLICATION] = factory

    def send(self, node: str, topic: str, message: object) -> None:
        """Send a message that gets no reply. It is dropped if the link is down."""
        with contextlib.suppress(PeerDownError):
            self._control_link(node).send(topic, encode(message))

    def broadcast(self, topic: str, message: object) -> None:
        """Send a message to every peer that is up."""
        body = encode(message)
        for peer in self.peers.values():
            if peer.control is not None:
                peer.control.send(topic, body)

    async def wait_writable(self, node: str) -> None:
        """Wait until the link to `node` has room for more messages, or is down."""
        with contextlib.suppress(PeerDownError):
            await self._control_link(node).wait_writable()

    async def call(self, node: str, topic: str, message: object, reply_type: type[_T]) -> _T:
        """Return the result of a peer's handler. Raise its `RefusalError`, or `PeerDownError`."""
        reply = await self._control_link(node).call(topic, encode(message))
        return msgspec.msgpack.decode(reply, type=reply_type)

    async def try_call(
        self, node: str, topic: str, message: object, reply_type: type[_T], seconds: float
    ) -> _T | None:
        """Return the result of a peer's handler, or None if it is down, refuses or is too slow."""
        with contextlib.suppress(PeerDownError, RefusalError, TimeoutError):
            async with asyncio.timeout(seconds):
                return await self.call(node, topic, message, reply_type)
        return None

    async def call_unless_silent(
        self, node: str, topic: str, message: object, reply_type: type[_T]
    ) -> _T:
        """Do as `call` does, but take a peer for down as soon as it falls silent."""
        call = asyncio.create_task(self.call(node, topic, message, reply_type))
        try:
            while not call.done() and node in self.peers and not self.peers[node].is_silent:
                await asyncio.wait([call], timeout=self._poll_seconds)
        finally:
            call.cancel()
        if not call.done():
            raise PeerDownError(node)
        return call.result()

    async def call_stream(
        self, node: str, topic: str, message: object, part_type: type[_T]
    ) -> AsyncGenerator[_T]:
        """Yield what a peer's handler yields. It raises as `call` does."""
        parts = self._control_link(node).call_stream(topic, encode(message))
        async with contextlib.aclosing(parts):
            async for part in parts:
                yield msgspec.msgpack.decode(part, type=part_type)

    def _control_link(self, node: str) -> ControlLink:
        peer = self.peers.get(node)
        if peer is None or peer.control is None:
            raise PeerDownError(node)
        return peer.control

    def _has_all_links(self) -> bool:
        """Return whether every live peer that accepts connections is fully linked."""
        return all(
            peer.has_initial_state and peer.heartbeat.sent_at and not links.missing_data_link()
            for links in self.monitor.table.links.values()
            if (peer := links.peer).is_live and not peer.refuses_connections
        )

    def _is_holding_publishes(self, peer: Peer, applied_at: float) -> bool:
        """Return whether the peer routes nothing without what this node had applied by then."""
        # A peer awaits the echoes only of the nodes that it knows to be running.
        own_entry = self.mirror.entries.get(LIVE_PREFIX + self.local_name)
        knows_this_node = own_entry is not None and peer.revision >= own_entry.mod_revision
        is_over = self.now() > peer.stale_routing_ends_at(applied_at)
        return knows_this_node and is_over and peer.is_absent()

    async def _flush_to(self, peer: Peer) -> bool:
        """Flush one peer. Return whether it was skipped for being absent."""

        def must_wait() -> bool:
            is_member = self.peers.get(peer.name) is peer
            is_routing = peer.may_be_routing() and not peer.stopped_routing and not peer.is_absent()
            return is_member and is_routing and peer.is_recently_seen(self.now())

        while must_wait():
            if peer.control is None:
                await self.monitor.changed.wait()
                continue
            round_trip = self.spawn(_round_trip(peer.control))
            try:
                while must_wait() and not round_trip.done():
                    await asyncio.wait([round_trip], timeout=self._poll_seconds)
                if round_trip.done() and not round_trip.cancelled() and round_trip.result():
                    return False
            finally:
                round_trip.cancel()
        return peer.is_absent()


async def _round_trip(link: ControlLink) -> bool:
    """Wait until the peer has handled all earlier messages. Return False if the link ends first."""
    try:
        await link.call(_FLUSH, EMPTY_BODY)
    except PeerDownError:
        return False
    return True
