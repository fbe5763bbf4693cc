"""MQTT on one node of a cluster."""

import asyncio
import time
from collections.abc import Callable
from functools import partial

from leveret.broker.errors import RefusalError, ReplyCode
from leveret.plugin import Connection, Link, Peers, Runtime
from leveret.protocols.mqtt.cluster.doorway import Doorway
from leveret.protocols.mqtt.cluster.retained import RetainedCopies
from leveret.protocols.mqtt.cluster.tunnels import Tunnels
from leveret.protocols.mqtt.cluster.whereabouts import Whereabouts
from leveret.protocols.mqtt.neighbours import Neighbours
from leveret.protocols.mqtt.realm import Realm, Realms
from leveret.runtime.future import Future

_RETRY_SECONDS = 1
_ASKED_AT_ONCE = 64
_START_SECONDS = 30  # A node that does not know MQTT for this long is taken not to serve it.


class MqttNode(Neighbours):
    def __init__(self, runtime: Runtime, peers: Peers, realms: Realms) -> None:
        self.broker = runtime.broker
        self.peers = peers
        self.realms = realms
        self.whereabouts = Whereabouts(runtime, peers, realms)
        self.tunnels = Tunnels(peers, partial(Doorway, self, is_tunnelled=True))
        self._copies = RetainedCopies(runtime, peers, realms)
        self._asking = asyncio.Semaphore(_ASKED_AT_ONCE)
        peers.handle("share", tuple[str, str], self._on_share)
        peers.watch(self._copies.catch_up, self._lose)
        runtime.on_nodes_changed(self._note_pause)
        self._copies.start()

    def connect(self, link: Link) -> Connection:
        return Doorway(self, link, is_tunnelled=False)

    def spread_retained(self, realm: Realm, key: bytes) -> Future:
        return self._copies.spread(realm, key)

    def gather_retained(self) -> Future:
        return self._copies.gather()

    def are_in_step(self) -> bool:
        return self._copies.are_in_step()

    def is_caught_up(self) -> bool:
        return self._copies.is_caught_up()

    def ask_if_connected(self, realm: Realm, client_id: str, tell: Callable[[bool], None]) -> None:
        self.peers.spawn(self._ask_if_connected(realm, client_id, tell))

    def release_share(self, realm: Realm, name: str) -> None:
        self.peers.spawn(self._end_share_if_unused(realm, name))

    def _lose(self, node: str) -> None:
        self._copies.lose(node)
        self.tunnels.lose_all_to(node)

    def _note_pause(self) -> None:
        if self.broker.pause_reason is not None:
            self._copies.note_pause()
            for node in self.peers.members():
                self.tunnels.lose_all_to(node)

    async def _ask_if_connected(
        self, realm: Realm, client_id: str, tell: Callable[[bool], None]
    ) -> None:
        async with self._asking:
            is_connected = await self.whereabouts.is_connected((realm.vhost.name, client_id))
        if realm.is_running():
            tell(is_connected)

    async def _end_share_if_unused(self, realm: Realm, name: str) -> None:
        """A node that is down may have a member, so that is waited for."""
        for node in self.peers.members():
            if await self._has_member(node, realm, name):
                realm.forget_share(name)
                return
        if realm.is_running() and not realm.has_share(name):
            realm.end_share(name)

    async def _has_member(self, node: str, realm: Realm, name: str) -> bool:
        starting_until = time.monotonic() + _START_SECONDS
        while node in self.peers.members() and realm.is_running() and not realm.has_share(name):
            try:
                return await self.peers.call(node, "share", (realm.vhost.name, name), bool)
            except RefusalError as refusal:
                if refusal.code != ReplyCode.NOT_IMPLEMENTED:
                    starting_until = time.monotonic() + _START_SECONDS
                elif time.monotonic() > starting_until:
                    break
            await asyncio.sleep(_RETRY_SECONDS)
        return False

    def _on_share(self, node: str, share: tuple[str, str]) -> bool:
        vhost = self.broker.vhosts.get(share[0])
        return vhost is not None and self.realms.of(vhost).has_share(share[1])
