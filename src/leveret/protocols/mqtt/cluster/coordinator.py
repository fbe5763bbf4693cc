"""Assembles MQTT's cluster parts on one node, behind the `Coordinator` interface."""

import asyncio
import time
from collections.abc import Callable
from functools import partial

from leveret.broker.errors import RefusalError, ReplyCode
from leveret.plugin import Connection, Link, Peers, Runtime
from leveret.protocols.mqtt.cluster.locator import SessionLocator
from leveret.protocols.mqtt.cluster.retained import RetainedReplicator
from leveret.protocols.mqtt.cluster.router import ConnectionRouter
from leveret.protocols.mqtt.cluster.tunnels import Tunnels
from leveret.protocols.mqtt.state.coordinator import Coordinator
from leveret.protocols.mqtt.state.vhosts import MqttState
from leveret.runtime.future import Future

_TIE_BITS = 20  # A stamp is a time, followed by this many bits of the node's id to break ties.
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
        peers.watch(self._retained.catch_up, self._on_node_lost)
        runtime.on_nodes_changed(self._check_pause)
        self._retained.start()

    def connect(self, link: Link) -> Connection:
        return ConnectionRouter(self._state, self._peers, self._locator, self._tunnels, link)

    def next_stamp(self, previous: int) -> int:
        broker = self._state.broker
        time_ms = max(broker.scheduler.wall_ms(), (previous >> _TIE_BITS) + 1)
        return time_ms << _TIE_BITS | broker.id >> 1 & (1 << _TIE_BITS) - 1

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

    async def _find_member(
        self, share: tuple[str, str], is_relevant: Callable[[], bool], answer: Future[bool]
    ) -> None:
        for node in self._peers.members():
            if await self._has_member(node, share, is_relevant):
                answer.set_result(True)
                return
        if is_relevant():
            answer.set_result(False)

    async def _has_member(
        self, node: str, share: tuple[str, str], is_relevant: Callable[[], bool]
    ) -> bool:
        """Ask one node until it answers, since a node that is down may have a member."""
        starting_until = time.monotonic() + _START_SECONDS
        while node in self._peers.members() and is_relevant():
            try:
                return await self._peers.call(node, "share", share, bool)
            except RefusalError as refusal:
                if refusal.code != ReplyCode.NOT_IMPLEMENTED:
                    starting_until = time.monotonic() + _START_SECONDS
                elif time.monotonic() > starting_until:
                    break
            await asyncio.sleep(_RETRY_SECONDS)
        return False

    def _on_share(self, node: str, share: tuple[str, str]) -> bool:
        state = self._state.find(share[0])
        return state is not None and state.shares.has_members(share[1])
