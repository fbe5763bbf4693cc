"""Routes a client's connection to the node that has its session."""

from leveret.broker.errors import RefusalError
from leveret.plugin import Connection, Link, Peers
from leveret.protocols.mqtt.cluster.locator import SessionKey, SessionLocator
from leveret.protocols.mqtt.cluster.tunnels import Tunnels
from leveret.protocols.mqtt.codec.codes import unavailable
from leveret.protocols.mqtt.connection import MqttConnection, SessionClaim
from leveret.protocols.mqtt.state.vhosts import MqttState
from leveret.runtime.future import Future


class ConnectionRouter(SessionClaim):
    """Feeds a socket to a local `MqttConnection`, or to a tunnel if the session is elsewhere."""

    def __init__(
        self,
        state: MqttState,
        peers: Peers,
        locator: SessionLocator,
        tunnels: Tunnels | None,
        link: Link,
    ) -> None:
        """`tunnels` is None if `link` is itself a tunnel, which is never passed on again."""
        self._peers = peers
        self._locator = locator
        self._tunnels = tunnels
        self._link = link
        self._connection: Connection = MqttConnection(state, link, self)
        # All input so far, kept while it may have to be replayed into a tunnel.
        self._received: list[bytes] | None = []
        self._key: SessionKey | None = None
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

    def acquire(self, vhost_name: str, client_id: str) -> Future:
        self._key, decided = (vhost_name, client_id), Future()
        self._locator.claim(self._key)
        self._peers.spawn(self._locate(self._key, decided))
        return decided

    def stop_competing(self) -> None:
        key, self._key = self._key, None
        if key is not None:
            self._locator.release(key)

    def release(self) -> None:
        self._received = None
        self.stop_competing()

    async def _locate(self, key: SessionKey, decided: Future) -> None:
        try:
            node = await self._locator.node_of(key)
        except RefusalError as refusal:
            decided.fail(unavailable(refusal.detail))
            return
        if node == self._peers.name:
            decided.resolve()
        elif self._tunnels is None:
            decided.fail(unavailable("the session has just moved; connect again"))
        elif self._received is not None:
            self._tunnel_to(self._tunnels, node, b"".join(self._received))

    def _tunnel_to(self, tunnels: Tunnels, node: str, received: bytes) -> None:
        assert isinstance(self._connection, MqttConnection)
        self._connection.abandon()
        self._connection = tunnels.open(node, self._link)
        self._connection.feed(received)
        if self._is_lost:
            self._connection.lost()
