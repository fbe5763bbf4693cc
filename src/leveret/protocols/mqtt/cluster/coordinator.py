"""Assembles MQTT's cluster parts on one node, behind the `Coordinator` interface."""

import asyncio
import contextlib
from collections.abc import Callable
from functools import partial

from leveret.broker.errors import RefusalError, ReplyCode
from leveret.broker.queue.queue import Queue
from leveret.plugin import Connection, Link, Peers, Runtime
from leveret.protocols.mqtt.cluster.locator import SessionLocator
from leveret.protocols.mqtt.cluster.retained import RetainedReplicator
from leveret.protocols.mqtt.cluster.router import ConnectionRouter
from leveret.protocols.mqtt.cluster.tunnels import Tunnels
from leveret.protocols.mqtt.state.coordinator import Coordinator
from leveret.protocols.mqtt.state.vhosts import MqttState
from leveret.runtime.future import Future

_RETRY_SECONDS = 1
_CONCURRENT_LOOKUPS_MAX = 64
_START_SECONDS = 30  # A node that has no MQTT handlers for this long is assumed not to serve MQTT.


class ClusterCoordinator(Coordinator):
    """Answers the questions of this node's MQTT state by asking the other nodes."""

    def __init__(self, runtime: Runtime, peers: Peers, state: MqttState) -> None:
        self._peers = peers
        self._state = state
        self._locator = SessionLocator(peers, state)
        self._tunnels = Tunnels(peers, partial(ConnectionRouter, state, peers, self._locator, None))
        self._retained = RetainedReplicator(runtime, peers, state)
        self._lookup_slots = asyncio.Semaphore(_CONCURRENT_LOOKUPS_MAX)
        peers.handle("share", tuple[str, str], self._on_share)
        peers.handle("share.members", tuple[str, str], self._on_share_members)
        peers.handle("replicate", tuple[str, str], self._on_replicate)
        peers.watch(self._retained.catch_up, self._on_node_lost)
        runtime.on_nodes_changed(self._check_pause)
        self._retained.start()

    def connect(self, link: Link) -> Connection:
        return ConnectionRouter(self._state, self._peers, self._locator, self._tunnels, link)

    def is_clustered(self) -> bool:
        return True

    def replicate_queue(self, queue: Queue) -> None:
        if queue.is_local():
            self._state.broker.registry.placement.replicate(queue)
        elif not queue.is_replicated:
            self._peers.spawn(self._ask_to_replicate(queue))

    def next_stamp(self, previous: int) -> int:
        return self._retained.clock.next_stamp(previous)

    def replicate_retained(self, vhost: str, key: bytes) -> Future:
        return self._retained.replicate(vhost, key)

    def flush_retained(self) -> Future:
        return self._retained.flush()

    def can_drop_tombstones(self) -> bool:
        return self._retained.is_in_sync()

    def is_caught_up(self) -> bool:
        return self._retained.is_caught_up()

    def is_connected_elsewhere(self, vhost: str, client_id: str) -> Future[bool]:
        answer: Future[bool] = Future()
        self._peers.spawn(self._find_connection(vhost, client_id, answer))
        return answer

    def has_member_elsewhere(
        self, vhost: str, share: str, is_relevant: Callable[[], bool]
    ) -> Future[bool]:
        answer: Future[bool] = Future()
        self._peers.spawn(self._find_member((vhost, share), is_relevant, answer))
        return answer

    def _on_node_lost(self, node: str) -> None:
        self._retained.on_node_lost(node)
        self._tunnels.close_all_to(node)

    def _check_pause(self) -> None:
        if self._state.broker.pause_reason is not None:
            self._retained.on_pause()
            for node in self._peers.members():
                self._tunnels.close_all_to(node)

    async def _find_connection(self, vhost: str, client_id: str, answer: Future[bool]) -> None:
        async with self._lookup_slots:
            is_connected = await self._locator.is_connected_elsewhere((vhost, client_id))
        answer.set_result(is_connected)

    async def _ask_to_replicate(self, queue: Queue) -> None:
        """Ask once. The session asks again at its next connection, and under its next leader."""
        with contextlib.suppress(RefusalError):
            message = queue.vhost.name, queue.name
            await self._peers.call(queue.owner_node, "replicate", message, type(None))

    def _on_replicate(self, node: str, names: tuple[str, str]) -> None:
        vhost = self._state.broker.vhosts.get(names[0])
        if vhost is not None and names[1] in vhost.queues:
            self._state.broker.registry.placement.replicate(vhost.queues[names[1]])

    async def _find_member(
        self, share: tuple[str, str], is_relevant: Callable[[], bool], answer: Future[bool]
    ) -> None:
        """Ask all nodes, and again if a replicated session was on none of them, or on two."""
        queues, clocks = self._state.session_queues, self._state.broker.scheduler.peer_clocks
        while is_relevant():
            checksum = 0
            for node in self._peers.members():
                has_members, served = await self._ask_for_members(node, share, is_relevant)
                if has_members:
                    answer.set_result(True)
                    return
                checksum ^= served
            is_whole = checksum ^ queues.served.checksum == queues.replicated.checksum
            if is_relevant() and (is_whole or clocks.may_be_outdated()):
                answer.set_result(False)
                return
            await asyncio.sleep(_RETRY_SECONDS)

    async def _ask_for_members(
        self, node: str, share: tuple[str, str], is_relevant: Callable[[], bool]
    ) -> tuple[bool, int]:
        """Ask one node until it answers, since a node that is down may have a member."""
        now = asyncio.get_running_loop().time
        starting_until = now() + _START_SECONDS
        while node in self._peers.members() and is_relevant():
            try:
                if self._state.broker.scheduler.peer_clocks.may_be_outdated():
                    return await self._peers.call(node, "share", share, bool), 0
                return await self._peers.call(node, "share.members", share, tuple[bool, int])
            except RefusalError as refusal:
                if refusal.code != ReplyCode.NOT_IMPLEMENTED:
                    starting_until = now() + _START_SECONDS
                elif now() > starting_until:
                    break
            await asyncio.sleep(_RETRY_SECONDS)
        return False, 0

    def _on_share(self, node: str, share: tuple[str, str]) -> bool:
        state = self._state.find(share[0])
        return state is not None and state.shares.has_members(share[1])

    def _on_share_members(self, node: str, share: tuple[str, str]) -> tuple[bool, int]:
        return self._on_share(node, share), self._state.session_queues.served.checksum
