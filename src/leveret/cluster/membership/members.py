"""The cluster as the rest of a node sees it: etcd's keys, the other nodes, and barriers."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncGenerator, Callable
from typing import Any, TypeVar

import msgspec

from leveret.cluster.errors import PeerDownError
from leveret.cluster.links.control import EMPTY_BODY, ControlLink, Topic, encode
from leveret.cluster.links.handshake import FORWARDING, REPLICATION, NodeIdentity
from leveret.cluster.links.listener import PeerListener
from leveret.cluster.membership.joining import ClusterJoiner
from leveret.cluster.membership.node_lease import NodeLease
from leveret.cluster.membership.peer import Heartbeat, Peer
from leveret.cluster.membership.peer_links import INITIAL_STATE_SENT, ReceiverFactory
from leveret.cluster.membership.peer_monitor import HEARTBEAT, PeerMonitor
from leveret.cluster.metadata.client import MetadataClient
from leveret.cluster.metadata.mirror import MetadataMirror
from leveret.cluster.options import ClusterOptions
from leveret.cluster.tasks import BrokerHost, Tasks

_FLUSH = "members.flush"

_T = TypeVar("_T")


class Members:
    """Its life is `open`, then `enter`, then `leave`, which must follow even if those fail."""

    def __init__(self, options: ClusterOptions, loop: BrokerHost) -> None:
        self.local_name = options.node_name
        self.boot_id = secrets.token_hex(8)
        self.timing = timing = options.timing
        self.is_founder = False  # Then it must import its definitions, and `mark_ready`.
        self._identity = identity = NodeIdentity("", self.local_name, self.boot_id)
        self._tasks = tasks = Tasks(loop)
        self.spawn = tasks.spawn
        self.metadata = MetadataClient(options.etcd, timing, loop.fail)
        self.listener = PeerListener(options, identity, tasks)
        self.mirror = MetadataMirror(self.metadata, timing, tasks)
        self.lease = NodeLease(identity, self.metadata, self.mirror, timing, tasks)
        self._admission = ClusterJoiner(
            options, identity, self.listener, self.metadata, self.mirror
        )
        self.monitor = PeerMonitor(
            self.local_name, self.listener, self.metadata, self.mirror, self.lease, timing, tasks
        )
        self.peers = self.monitor.peers

        self.on_up = (
            self.monitor.link_context.on_up
        )  # Each new link. Send all state before returning.
        self.on_down = self.monitor.link_context.on_down
        self.on_gone = (
            self.monitor.link_context.on_gone
        )  # Neither live nor up, or it has a new boot id.
        self.on_lease_replaced = self.lease.on_replaced
        self.on_pause = self.monitor.routing_lease.on_pause
        self.on_resume = self.monitor.routing_lease.on_resume
        self.handle(HEARTBEAT, Heartbeat, self.monitor.on_heartbeat)
        self.handle(
            INITIAL_STATE_SENT, type(None), self.monitor.on_initial_state_sent, in_step=True
        )
        self.handle(_FLUSH, type(None), lambda _peer, _nothing: None, in_step=True)

    @property
    def uuid(self) -> str:
        return self._identity.cluster

    @property
    def pause_reason(self) -> str | None:
        """Why this node may not route."""
        return self.monitor.routing_lease.pause_reason

    async def open(self, disk_id: int, known_uuid: str = "", known_revision: int = 0) -> None:
        """Until the mirror is loaded and the cluster is ready, or this node is to make it so."""
        self._identity.disk_id = f"{disk_id:x}"
        self.is_founder = await self._admission.open(known_uuid, known_revision)
        self.monitor.watch_member_keys()

    async def mark_ready(self) -> None:
        await self._admission.mark_ready()
        self.is_founder = False

    async def enter(self) -> None:
        """Until this node may route, and has links with the live nodes that can be reached."""
        self.lease.id, self._identity.booted_at = await self._admission.register()
        self.spawn(self.lease.keep_alive())
        await self.wait_applied(self._identity.booted_at)
        self.monitor.start()
        await self.monitor.changed.until(lambda: self.pause_reason is None)
        deadline = time.monotonic() + self.timing.silence_timeout
        await self.monitor.changed.until(lambda: self._has_met_all() or time.monotonic() > deadline)
        self.spawn(self._admission.encryption_upgrade.run(self.peers, self.monitor.changed))

    async def leave(self) -> None:
        if self.monitor.routing_lease.has_left:
            return
        try:
            await self.monitor.leave()
            await self._tasks.cancel()
            await self.lease.revoke()
        finally:
            await self.metadata.gateway.close()

    async def wait_applied(self, revision: int) -> None:
        await self.mirror.wait_applied(revision)

    async def barrier(self, revision: int) -> None:
        """Until no node routes without that revision. See `Standing` for why a lease is enough."""
        await self.wait_applied(revision)
        revision, began_at = min(revision, self.mirror.changed_at), time.monotonic()
        await self.monitor.changed.until(
            lambda: all(
                peer.revision >= revision
                or not peer.may_be_routing()
                or time.monotonic() > began_at + peer.timing.lease
                for peer in self.peers.values()
            )
        )

    async def flush(self) -> None:
        """Until every node that may be routing has handled what was sent to it so far.

        A peer that has been out of reach for a lease is left out. It gets no traffic link until it
        has handled what `on_up` sends.
        """
        await asyncio.gather(*[self._flush_to(peer) for peer in self.peers.values()])

    def handle(
        self,
        topic: str,
        kind: type[_T],
        handler: Callable[[Peer, _T], object],
        in_step: bool = False,
    ) -> None:
        """The handler gives a result, an awaitable of one, or an async generator for `stream`.

        Messages `in_step` keep their order among themselves, and each waits until this node has
        applied the revision that its sender had.
        """
        assert topic not in self.monitor.link_context.topics
        decode = msgspec.msgpack.Decoder(kind).decode
        self.monitor.link_context.topics[topic] = Topic(decode, handler, in_step)

    def serve_forwarding(self, connect: ReceiverFactory) -> None:
        """`connect` is given each new stream to a peer, once the last one's receiver was `lost`."""
        self.monitor.link_context.receiver_factories[FORWARDING] = connect

    def serve_replication(self, connect: ReceiverFactory) -> None:
        self.monitor.link_context.receiver_factories[REPLICATION] = connect

    def send(self, name: str, topic: str, message: object) -> None:
        """It is dropped if the link is down."""
        with contextlib.suppress(PeerDownError):
            self._link(name).send(topic, encode(message))

    def broadcast(self, topic: str, message: object) -> None:
        body = encode(message)
        for peer in self.peers.values():
            if peer.control is not None:
                peer.control.send(topic, body)

    async def wait_writable(self, name: str) -> None:
        """For whoever sends much: until the link has room, or is down."""
        with contextlib.suppress(PeerDownError):
            await self._link(name).wait_writable()

    async def call(self, name: str, topic: str, message: object, kind: type[_T]) -> _T:
        """Raises the handler's RefusalError, or PeerDownError."""
        answer = await self._link(name).call(topic, encode(message))
        return msgspec.msgpack.decode(answer, type=kind)

    async def call_stream(
        self, name: str, topic: str, message: object, kind: type[_T]
    ) -> AsyncGenerator[_T]:
        async with contextlib.aclosing(
            self._link(name).call_stream(topic, encode(message))
        ) as parts:
            async for part in parts:
                yield msgspec.msgpack.decode(part, type=kind)

    def _link(self, name: str) -> ControlLink:
        peer = self.peers.get(name)
        if peer is None or peer.control is None:
            raise PeerDownError(name)
        return peer.control

    def _has_met_all(self) -> bool:
        return not any(
            (
                not peer.has_initial_state
                or not peer.heartbeat.sent_at
                or contact.missing_data_link()
            )
            for contact in self.monitor.links.values()
            if (peer := contact.peer).is_live and not peer.refuses_connections
        )

    async def _flush_to(self, peer: Peer) -> None:
        def is_awaited() -> bool:
            is_recent = time.monotonic() - peer.last_seen_at() < peer.timing.lease
            is_member = self.peers.get(peer.name) is peer
            return is_member and is_recent and peer.may_be_routing() and not peer.has_withdrawn

        while is_awaited():
            if peer.control is None:
                await self.monitor.changed.wait()
                continue
            answer: asyncio.Task[Any] = self.spawn(_is_answered(peer.control))
            try:
                while is_awaited() and not answer.done():
                    await asyncio.wait([answer], timeout=self.timing.retry_interval)
                if answer.done() and not answer.cancelled() and answer.result():
                    return
            finally:
                answer.cancel()


async def _is_answered(link: ControlLink) -> bool:
    try:
        await link.call(_FLUSH, EMPTY_BODY)
    except PeerDownError:
        return False
    return True
