"""The cluster port, and dialling those of other nodes. Only authenticated streams get past it."""

import asyncio
import contextlib
import errno
import socket
from collections.abc import Callable, Iterator
from functools import partial

from leveret.cluster.errors import ClusterError, LinkError, describe_socket_error
from leveret.cluster.links.connection import PeerConnection
from leveret.cluster.links.ephemeral_tls import EphemeralTls
from leveret.cluster.links.handshake import Greeting, NodeIdentity
from leveret.cluster.options import ClusterOptions
from leveret.cluster.tasks import Tasks
from leveret.cluster.tls import TlsContextLoader
from leveret.runtime.rate_limited_log import RateLimitedLog

HANDSHAKES_MAX = 64  # Past that, the one who has had the longest to prove itself is dropped.

_ACCEPT_RETRY_SECONDS = 0.1


class NotReadyError(LinkError):
    """A refusal that the next attempt may not get, and that is not worth a line in the log."""


class PeerListener:
    def __init__(self, options: ClusterOptions, identity: NodeIdentity, tasks: Tasks) -> None:
        self._identity = identity
        self._tasks = tasks
        self._loop = asyncio.get_running_loop()
        self._seconds = max(options.timing.silence_timeout, 2)
        self._log = RateLimitedLog(tasks.host.scheduler, "leveret.cluster")
        self._as_server = options.tls and TlsContextLoader(options.tls, is_server=True)
        self._as_client = options.tls and TlsContextLoader(options.tls)
        identity.ephemeral_tls = None if options.tls else EphemeralTls()
        self._strangers: dict[asyncio.Task[None], None] = {}
        self._place = f"{options.bind}:{options.port}"
        with self._explaining():
            self._socket = _bind(options.bind, options.port)
        self.address: str = self._socket.getsockname()[0]
        self.port: int = self._socket.getsockname()[1]

    def open(
        self,
        require_welcome: Callable[[Greeting], None],
        take: Callable[[PeerConnection, Greeting], None],
    ) -> None:
        """Until now the port has refused: a node that waits for etcd is as good as dead."""
        with self._explaining():
            self._socket.listen()
        self._require_welcome, self._take = require_welcome, take
        self._watch_socket()

    def close(self) -> None:
        if self._socket.fileno() >= 0:
            self._loop.remove_reader(self._socket.fileno())
            self._socket.close()
        for task in self._strangers:
            task.cancel()

    async def dial(
        self, host: str, port: int, name: str, purpose: str
    ) -> tuple[PeerConnection, Greeting]:
        """Raises ConnectionRefusedError if nothing listens there, and otherwise LinkError."""
        stream, tls = PeerConnection(self._tasks.host), self._as_client
        try:
            async with asyncio.timeout(self._seconds):
                connected = await self._connect(host, port)
                await self._loop.create_connection(
                    lambda: stream,
                    sock=connected,
                    ssl=tls.context() if tls else None,
                    server_hostname="" if tls else None,
                )
                fingerprint = tls.fingerprint if tls else b""
                return stream, await self._identity.handshake_as_dialer(
                    stream, fingerprint, name, purpose
                )
        except BaseException as error:
            stream.drop()
            if isinstance(error, OSError | UnicodeError) and not _is_refusal(error):
                raise LinkError(describe_socket_error(error)) from None
            raise

    async def _connect(self, host: str, port: int) -> socket.socket:
        """A name with several addresses counts as refusing only if all of them do."""
        failure: OSError = ConnectionRefusedError()
        for family, kind, protocol, _, place in await self._loop.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        ):
            attempt = socket.socket(family, kind, protocol or socket.IPPROTO_TCP)
            try:
                attempt.setblocking(False)
                await self._loop.sock_connect(attempt, place)
                if attempt.getsockname() == attempt.getpeername():  # TCP allows it, on loopback.
                    raise ConnectionRefusedError
                return attempt
            except BaseException as error:
                attempt.close()
                if not isinstance(error, OSError):
                    raise
                failure = failure if _is_refusal(error) else error
        raise failure

    def _watch_socket(self) -> None:
        if self._socket.fileno() >= 0:
            self._loop.add_reader(self._socket.fileno(), self._accept)

    def _accept(self) -> None:
        try:
            accepted, place = self._socket.accept()
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError:  # No file descriptor to spare just now.
            self._loop.remove_reader(self._socket.fileno())
            self._loop.call_later(_ACCEPT_RETRY_SECONDS, self._watch_socket)
            return
        if len(self._strangers) >= HANDSHAKES_MAX:
            oldest = next(iter(self._strangers))
            del self._strangers[oldest]
            oldest.cancel()
        task = self._tasks.spawn(self._admit(accepted, place[0]))
        self._strangers[task] = None
        task.add_done_callback(partial(self._forget_stranger, accepted))

    def _forget_stranger(self, accepted: socket.socket, task: asyncio.Task[None]) -> None:
        self._strangers.pop(task, None)
        accepted.close()  # If it was cancelled before it began. A transport has its own descriptor.

    async def _admit(self, accepted: socket.socket, host: str) -> None:
        stream, tls = PeerConnection(self._tasks.host), self._as_server
        try:
            accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            async with asyncio.timeout(self._seconds):
                await self._loop.connect_accepted_socket(
                    lambda: stream, accepted.dup(), ssl=tls.context() if tls else None
                )
                fingerprint = tls.fingerprint if tls else b""
                greeting = await self._identity.handshake_as_listener(
                    stream, fingerprint, self._require_welcome
                )
        except (LinkError, OSError) as error:
            if not isinstance(error, NotReadyError | ConnectionError | TimeoutError):
                self._log.warning("Refused a link from %s: %s.", host, describe_socket_error(error))
            stream.close()
            self._loop.call_later(_ACCEPT_RETRY_SECONDS, stream.abort)
        except BaseException:
            stream.drop()
            raise
        else:
            self._take(stream, greeting)

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (OSError, UnicodeError) as error:
            problem = describe_socket_error(error)
            if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
                problem = "the port is already in use; choose another with --cluster-port"
            raise ClusterError(f"cannot listen on {self._place}: {problem}") from None


def _bind(address: str, port: int) -> socket.socket:
    family, *_, place = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)[0]
    with socket.socket(family) as bound:
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        if family == socket.AF_INET6:
            bound.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, False)
        bound.bind(place)
        bound.setblocking(False)
        return bound.dup()


def _is_refusal(error: BaseException) -> bool:
    return isinstance(error, ConnectionRefusedError)
