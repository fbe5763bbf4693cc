"""Sends HTTP requests to etcd: it picks a member, logs in, and classifies failures."""

import asyncio
import contextlib
import ssl
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from functools import cached_property

import aiohttp
import msgspec

from leveret.cluster.errors import (
    ClusterError,
    LeaseEndedError,
    MetadataError,
    MetadataSetupError,
    MetadataUnavailableError,
    describe_socket_error,
)
from leveret.cluster.metadata.etcd.prober import LeaderChangedError, MemberProber
from leveret.cluster.metadata.etcd.replies import Reply, parse
from leveret.cluster.metadata.etcd.requests import Json
from leveret.cluster.metadata.etcd.setup_problems import setup_problem
from leveret.cluster.options import EtcdOptions
from leveret.cluster.tls import TlsContextLoader

_CONCURRENT_WRITES_MAX = 64
# The gRPC codes that say that etcd examined a request and refused it.
_REFUSAL_CODES = frozenset({3, 5, 6, 7, 8, 9, 11, 12, 16})
# The replies to these do not say which cluster sent them.
_WITHOUT_HEADER = ("maintenance/alarm", "maintenance/defragment", "maintenance/transfer-leadership")
# Parts of etcd's error messages.
_BUSY = "too many requests"
_NO_LEADER = "no leader"
_LEARNER = "rpc not supported for learner"  # Its code is 14 before etcd 3.6, and then 9.
_STARTING = "not capable"  # Likewise. The member does not know the cluster's version yet.
_NO_LEASE = "requested lease not found"
_STALE_LOGIN = ("invalid auth token", "user name is empty", "revision of auth store is old")
_NO_LOGINS = "authentication is not enabled"


class Gateway:
    """An HTTP client that sticks to one member of etcd until that member fails."""

    def __init__(
        self, options: EtcdOptions, connect_seconds: float, *, probes: bool = False
    ) -> None:
        """Prepare a client for the members in `options`.

        With `probes`, a request may fail before its timeout: see `MemberProber`.
        """
        self._options = options
        self._urls = options.urls
        self._url_index = 0
        self._token: str | None = None if options.user else ""  # None means that a login is due.
        self._login_lock = asyncio.Lock()
        self._cluster_id = ""
        is_secure = any(url.startswith("https:") for url in options.urls)
        self._tls = (
            TlsContextLoader(options.tls, checks_host=options.checks_host) if is_secure else None
        )
        self._connect_seconds = connect_seconds
        self._write_slots = asyncio.Semaphore(_CONCURRENT_WRITES_MAX)
        self._prober = MemberProber(self._probe, lambda: self._urls)
        self._probes = probes

    @property
    def url(self) -> str:
        """The URL of the member that is asked first."""
        return self._urls[self._url_index]

    def use_members(self, urls: Sequence[str]) -> None:
        """Replace the list of members. If it differs, its first member is asked next."""
        if tuple(urls) != self._urls:
            self._urls, self._url_index = tuple(urls), 0

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(sock_connect=self._connect_seconds),
            # Without `hasleader`, a member that has lost its quorum keeps a watch open and silent.
            headers={"Grpc-Metadata-hasleader": "true", "Content-Type": "application/json"},
        )

    def prepare(self, options: EtcdOptions) -> Callable[[], None]:
        """Load other certificates, and return a function that switches to them and to the login.

        The present token is used until etcd rejects it.
        """
        switch_tls = self._tls.prepare(options.tls) if self._tls else None

        def switch() -> None:
            self._options = options
            if switch_tls is not None:
                switch_tls()

        return switch

    async def close(self) -> None:
        await self._prober.close()
        await self._session.close()

    async def read(self, path: str, body: Json, seconds: float) -> Reply:
        """Send a request that is safe to repeat, trying each member in turn.

        It never queues behind writes, so they cannot delay the renewal of a lease.
        """
        return await self._try_members(path, body, seconds, may_repeat=True)

    async def write(self, path: str, body: Json, seconds: float) -> Reply:
        """Send a request at most once. Try another member only if it surely had no effect."""
        async with self._write_slots:
            return await self._try_members(path, body, seconds, may_repeat=False)

    async def stream(self, path: str, body: Json) -> AsyncGenerator[Reply]:
        """Yield the replies to a streaming request. The stream ends only by raising."""
        url = self.url
        with self._failing_over(url):
            token = await self._log_in(url)
            async with self._post(url, path, body, token) as response:
                # Lines are split here, since aiohttp's `readline` fails on long ones.
                line = bytearray()
                async for chunk in response.content.iter_any():
                    *line_ends, rest = chunk.split(b"\n")
                    for line_end in line_ends:
                        yield self._parse_or_raise(url, line + line_end)
                        line.clear()
                    line += rest
                if line:
                    yield self._parse_or_raise(url, line)
            raise MetadataUnavailableError(f"{url}: the connection was closed")

    def forget_login(self) -> None:
        """Make the next request log in again."""
        self._token = None if self._options.user else ""

    async def _try_members(
        self, path: str, body: Json, seconds: float, *, may_repeat: bool
    ) -> Reply:
        urls, first = self._urls, self._url_index
        failures: list[MetadataUnavailableError] = []
        for url in urls[first:] + urls[:first]:
            if failures and self._prober.is_silent(url):
                continue
            watching = self._prober.watching(url) if self._probes else contextlib.nullcontext()
            try:
                with self._failing_over(url):
                    async with asyncio.timeout(seconds), watching:
                        return await self._request_logged_in(url, path, body)
            except MetadataUnavailableError as failure:
                if failure.may_have_applied and not may_repeat:
                    raise
                failures.append(failure)
        is_setup = all(isinstance(failure, MetadataSetupError) for failure in failures)
        error_type = MetadataSetupError if is_setup else MetadataUnavailableError
        raise error_type("; ".join(map(str, failures)))

    async def _probe(self, url: str) -> None:
        """Ask a member for its Raft term. Raise only if it gives no answer of any kind."""
        body = {"key": self._options.prefix.encode(), "serializable": True}
        try:
            async with self._post(url, "kv/range", body, self._token or "") as response:
                text = await response.read()
        except (aiohttp.ClientError, OSError) as error:
            raise _unavailable(url, error) from None
        with contextlib.suppress(MetadataError):
            self._parse_or_raise(url, text)

    async def _request_logged_in(self, url: str, path: str, body: Json) -> Reply:
        """Send a request. If etcd rejects the token, log in and send it once more."""
        token = await self._log_in(url)
        try:
            return await self._request(url, path, body, token)
        except MetadataError as error:
            if not self._options.user or not _is_stale_login(str(error)):
                raise
        if self._token == token:
            self.forget_login()
        return await self._request(url, path, body, await self._log_in(url))

    async def _log_in(self, url: str) -> str:
        """Return the current token, which is empty if etcd needs none."""
        if self._token is not None:
            return self._token
        async with self._login_lock:
            if self._token is None:
                login = {"name": self._options.user, "password": self._options.password}
                try:
                    self._token = (await self._request(url, "auth/authenticate", login, "")).token
                except MetadataError as error:
                    if _NO_LOGINS not in str(error):
                        raise
                    self._token = ""
            return self._token

    async def _request(self, url: str, path: str, body: Json, token: str) -> Reply:
        async with self._post(url, path, body, token) as response:
            text = await response.read()
        tls = self._tls.context() if self._tls and not response.ok else None
        if problem := await setup_problem(url, response.status, text, tls):
            raise MetadataSetupError(f"{url}: {problem}")
        return self._parse_or_raise(url, text, has_header=path not in _WITHOUT_HEADER)

    def _post(
        self, url: str, path: str, body: Json, token: str
    ) -> contextlib.AbstractAsyncContextManager[aiohttp.ClientResponse]:
        return self._session.post(
            f"{url}/v3/{path}",
            data=aiohttp.BytesPayload(msgspec.json.encode(body)),
            headers={"Authorization": token} if token else None,
            ssl=self._tls.context() if self._tls else True,
            allow_redirects=False,
        )

    def _parse_or_raise(
        self, url: str, text: bytes | bytearray, *, has_header: bool = True
    ) -> Reply:
        try:
            reply = parse(text)
        except msgspec.DecodeError:
            problem = f"it answered {text[:200].decode(errors='replace').strip()!r}"
            raise MetadataUnavailableError(f"{url}: {problem}", may_have_applied=True) from None
        problem = reply.message.removeprefix("etcdserver: ")
        if problem in (_BUSY, _NO_LEADER, _LEARNER, _STARTING):
            # A write that was already proposed when the leader went can also get "no leader".
            may_have_applied = problem == _NO_LEADER
            raise MetadataUnavailableError(f"{url}: {problem}", may_have_applied=may_have_applied)
        if reply.code in _REFUSAL_CODES or _is_stale_login(problem):
            raise (LeaseEndedError if _NO_LEASE in problem else MetadataError)(problem)
        if not reply.code and not has_header:
            return reply
        if reply.code or not reply.header.cluster_id:
            problem = problem or "this is not etcd"
            raise MetadataUnavailableError(f"{url}: {problem}", may_have_applied=True)
        self._cluster_id = self._cluster_id or reply.header.cluster_id
        if reply.header.cluster_id != self._cluster_id:
            raise ClusterError(
                f"{url} belongs to another etcd cluster than the one that this node joined;"
                " if etcd has been rebuilt, restart this node"
            )
        self._prober.on_term(reply.header.raft_term)
        return reply

    @contextlib.contextmanager
    def _failing_over(self, url: str) -> Iterator[None]:
        """Turn network errors into `MetadataUnavailableError`, and move on to the next member."""
        try:
            try:
                yield
            except (aiohttp.ClientError, OSError) as error:
                raise _unavailable(url, error) from None
        except MetadataUnavailableError as failure:
            if url == self.url and not isinstance(failure, LeaderChangedError):
                self._use_next_member()
            raise

    def _use_next_member(self) -> None:
        for _ in self._urls:
            self._url_index = (self._url_index + 1) % len(self._urls)
            if not self._prober.is_silent(self.url):
                return


def _is_stale_login(problem: str) -> bool:
    return any(text in problem for text in _STALE_LOGIN)


def _unavailable(url: str, error: Exception) -> MetadataUnavailableError:
    cause = getattr(error, "certificate_error", None) or error.__cause__ or error
    if isinstance(error, TimeoutError):
        cause = error
    is_unsent = isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError)
    is_tls = isinstance(cause, ssl.SSLError) and not isinstance(cause, ssl.SSLEOFError)
    error_type = MetadataSetupError if is_tls else MetadataUnavailableError
    return error_type(f"{url}: {describe_socket_error(cause)}", may_have_applied=not is_unsent)
