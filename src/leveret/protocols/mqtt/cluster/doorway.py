"""A socket's connection, until it is known which node has its session."""

from __future__ import annotations

from typing import TYPE_CHECKING

from leveret.broker.errors import RefusalError
from leveret.plugin import Connection, Link
from leveret.protocols.mqtt.cluster.whereabouts import Name
from leveret.protocols.mqtt.codes import unavailable
from leveret.protocols.mqtt.connection import MqttConnection
from leveret.protocols.mqtt.neighbours import Claim
from leveret.protocols.mqtt.realm import Realm
from leveret.runtime.future import Future

if TYPE_CHECKING:
    from leveret.protocols.mqtt.cluster.node import MqttNode


class Doorway(Claim):
    def __init__(self, node: MqttNode, link: Link, is_tunnelled: bool) -> None:
        self._node = node
        self._link = link
        self._is_tunnelled = is_tunnelled
        self._connection: Connection = MqttConnection(node.realms, node.broker, link, self)
        self._received: list[bytes] | None = []  # All so far, while it may still be passed on.
        self._name: Name | None = None
        self._is_lost = False

    def feed(self, data: bytes) -> None:
        if self._received is not None:
            self._received.append(data)
        self._connection.feed(data)

    def drained(self) -> None:
        self._connection.drained()

    def lost(self) -> None:
        self._is_lost = True
        self._connection.lost()

    def shut_down(self, reason: str) -> None:
        self._connection.shut_down(reason)

    def make(self, realm: Realm, client_id: str) -> Future:
        self._name, decided = (realm.vhost.name, client_id), Future()
        self._node.whereabouts.want(self._name)
        self._node.peers.spawn(self._locate(realm, self._name, decided))
        return decided

    def end(self) -> None:
        name, self._name, self._received = self._name, None, None
        if name is not None:
            self._node.whereabouts.stop_wanting(name)

    async def _locate(self, realm: Realm, name: Name, decided: Future) -> None:
        try:
            node = await self._node.whereabouts.node_of(realm, name)
        except RefusalError as refusal:
            decided.fail(unavailable(refusal.detail))
            return
        if node == self._node.peers.name:
            decided.resolve()
        elif self._is_tunnelled:
            decided.fail(unavailable("the session has just moved; connect again"))
        elif self._received is not None:
            self._pass_on(node, b"".join(self._received))

    def _pass_on(self, node: str, received: bytes) -> None:
        assert isinstance(self._connection, MqttConnection)
        self._connection.abandon()
        self._connection = self._node.tunnels.open(node, self._link)
        self._connection.feed(received)
        if self._is_lost:
            self._connection.lost()
