"""Accepts connections on the cluster port, and passes on those that complete the handshake."""

import asyncio
import contextlib
import errno
from collections.abc import Callable, Iterator
from functools import partial

from leveret.cluster.errors import ClusterError, LinkError, describe_socket_error
from leveret.cluster.links.connection import PeerConnection
from leveret.cluster.links.handshake import Greeting, NodeIdentity, handshake_timeout
from leveret.cluster.links.network import IncomingConnection, Network
from leveret.cluster.options import ClusterOptions
from leveret.cluster.tasks import Tasks
from leveret.cluster.tls import TlsContextLoader
from leveret.runtime.rate_limited_log import RateLimitedLog

HANDSHAKES_MAX = 64  # With more in progress, the oldest is dropped.

_REFUSAL_FLUSH_SECONDS = 0.1


class NotReadyError(LinkError):
    """A link is refused for now. The next attempt may succeed, so this is not logged."""


class PeerListener:
    """The cluster port.

    The port is bound at once, but refuses connections until `open`. So peers treat a node that is
    still waiting for the metadata store as dead.
    """

    def __init__(
        self, options: ClusterOptions, identity: NodeIdentity, network: Network, tasks: Tasks
    ) -> None:
        self._options = options
        self._identity = identity
        self._tasks = tasks
        self._log = RateLimitedLog(tasks.scheduler, "leveret.cluster")
        self.tls = TlsContextLoader(options.tls, is_server=True) if options.tls else None
        self._handshakes: dict[asyncio.Task[None], None] = {}  # An ordered set, oldest first.
        with self._explaining_errors():
            self._socket = network.bind(options.bind, options.port)
        self.port = self._socket.port

    def open(
        self,
        check_greeting: Callable[[Greeting], None],
        on_link: Callable[[PeerConnection, Greeting], None],
    ) -> None:
        """Start accepting. `check_greeting` can refuse an authenticated peer with `LinkError`."""
        self._check_greeting, self._on_link = check_greeting, on_link
        with self._explaining_errors():
            self._socket.listen(self._on_accept)

    def close(self) -> None:
        self._socket.close()
        for handshake in self._handshakes:
            handshake.cancel()

    def _on_accept(self, incoming: IncomingConnection) -> None:
        if len(self._handshakes) >= HANDSHAKES_MAX:
            oldest = next(iter(self._handshakes))
            del self._handshakes[oldest]
            oldest.cancel()
        handshake = self._tasks.spawn(self._handshake(incoming))
        self._handshakes[handshake] = None
        # A `finally` would not do, since the task may be cancelled before it starts.
        handshake.add_done_callback(partial(self._on_handshake_done, incoming))

    def _on_handshake_done(self, incoming: IncomingConnection, task: asyncio.Task[None]) -> None:
        self._handshakes.pop(task, None)
        incoming.release()

    async def _handshake(self, incoming: IncomingConnection) -> None:
        connection, tls = PeerConnection(self._tasks.host), self.tls
        try:
            async with handshake_timeout(self._options.timing):
                await incoming.attach(connection, tls.context() if tls else None)
                greeting = await self._identity.handshake_as_listener(
                    connection, tls.fingerprint if tls else b"", self._check_greeting
                )
        except (LinkError, OSError) as error:
            if not isinstance(error, NotReadyError | ConnectionError | TimeoutError):
                problem = describe_socket_error(error)
                self._log.warning("Refused a link from %s: %s.", incoming.host, problem)
            connection.close()
            asyncio.get_running_loop().call_later(_REFUSAL_FLUSH_SECONDS, connection.abort)
        except BaseException:
            connection.drop()
            raise
        else:
            self._on_link(connection, greeting)

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, UnicodeError) as error:
            problem = describe_socket_error(error)
            if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
                problem = "the port is already in use; choose another with --cluster-port"
            address = f"{self._options.bind}:{self._options.port}"
            raise ClusterError(f"cannot listen on {address}: {problem}") from None
