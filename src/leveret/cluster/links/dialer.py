"""Opens authenticated connections to the cluster ports of other nodes."""

from leveret.cluster.errors import LinkError, describe_socket_error
from leveret.cluster.links.connection import PeerConnection
from leveret.cluster.links.handshake import PROBE, Greeting, NodeIdentity, handshake_timeout
from leveret.cluster.links.network import Network
from leveret.cluster.options import ClusterOptions
from leveret.cluster.tasks import BrokerHost
from leveret.cluster.tls import TlsContextLoader


class PeerDialer:
    """The connecting side of this node's links."""

    def __init__(
        self, options: ClusterOptions, identity: NodeIdentity, network: Network, host: BrokerHost
    ) -> None:
        self._timing = options.timing
        self._identity = identity
        self._network = network
        self._host = host
        self.tls = TlsContextLoader(options.tls) if options.tls else None

    async def dial(
        self, host: str, port: int, node: str, purpose: str
    ) -> tuple[PeerConnection, Greeting]:
        """Connect to `node`, and return the connection and that node's greeting.

        Raise `ConnectionRefusedError` if nothing listens there, and `LinkError` for other failures.
        """
        connection, tls = PeerConnection(self._host), self.tls
        try:
            async with handshake_timeout(self._timing):
                await self._network.connect(host, port, connection, tls.context() if tls else None)
                return connection, await self._identity.handshake_as_dialer(
                    connection, tls.fingerprint if tls else b"", node, purpose
                )
        except BaseException as error:
            connection.drop()
            is_refused = isinstance(error, ConnectionRefusedError)
            if isinstance(error, OSError | UnicodeError) and not is_refused:
                raise LinkError(describe_socket_error(error)) from None
            raise

    async def probe(self, host: str, port: int, node: str) -> bool:
        """Return whether `node` is running at that address."""
        try:
            connection, _ = await self.dial(host, port, node, PROBE)
        except (ConnectionRefusedError, LinkError):
            return False
        connection.drop()
        return True
