"""MQTT on one node of a cluster."""

import asyncio
import time
from functools import partial

from leveret.broker.errors import Code, RefusalError
from leveret.mqtt.cluster.doorway import Doorway
from leveret.mqtt.cluster.retained import RetainedCopies
from leveret.mqtt.cluster.tunnels import Tunnels
from leveret.mqtt.cluster.whereabouts import Whereabouts
from leveret.mqtt.neighbours import Neighbours
from leveret.mqtt.realm import Realm, Realms
from leveret.mqtt.wills import Will
from leveret.plugin import Connection, Link, Peers, Runtime
from leveret.runtime.pending import Pending

_RETRY_SECONDS = 1
_START_SECONDS = 30  # A node that does not know MQTT for this long is taken not to serve it.


class MqttNode(Neighbours):
    def __init__(self, runtime: Runtime, peers: Peers, realms: Realms) -> None:
        self.broker = runtime.broker
        self.peers = peers
        self.realms = realms
        self.whereabouts = Whereabouts(runtime, peers, realms)
        self.tunnels = Tunnels(peers, partial(Doorway, self, is_tunnelled=True))
        self._copies = RetainedCopies(runtime, peers, realms)
        peers.handle("share", tuple[str, str], self._on_share)
        peers.watch(self._copies.catch_up, self.tunnels.lose_all_to)
        self._copies.start()

    def connect(self, link: Link) -> Connection:
        return Doorway(self, link, is_tunnelled=False)

    def spread_retained(self, realm: Realm, key: bytes) -> Pending:
        return self._copies.spread(realm, key)

    def gather_retained(self) -> Pending:
        return self._copies.gather()

    def are_in_step(self) -> bool:
        return self._copies.are_in_step()

    def revive_wills(self, realm: Realm, wills: list[tuple[Will, int]]) -> None:
        if wills:
            self.peers.spawn(self._revive_wills(realm, wills))

    def release_share(self, realm: Realm, name: str) -> None:
        self.peers.spawn(self._end_share_if_unused(realm, name))

    async def _revive_wills(self, realm: Realm, wills: list[tuple[Will, int]]) -> None:
        for will, expiry_seconds in wills:
            is_back = await self.whereabouts.is_connected((realm.vhost.name, will.client_id))
            if not realm.is_running():
                return
            if is_back:
                will.discard()
            else:
                will.start_delay(expiry_seconds)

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
                if refusal.code != Code.NOT_IMPLEMENTED:
                    starting_until = time.monotonic() + _START_SECONDS
                elif time.monotonic() > starting_until:
                    break
            await asyncio.sleep(_RETRY_SECONDS)
        return False

    def _on_share(self, node: str, share: tuple[str, str]) -> bool:
        vhost = self.broker.vhosts.get(share[0])
        return vhost is not None and self.realms.of(vhost).has_share(share[1])
