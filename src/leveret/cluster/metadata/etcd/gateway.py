"""HTTP to etcd: which member is asked, logging in, and what a failure says about a write."""

import asyncio
import contextlib
import ssl
from collections.abc import AsyncGenerator, Iterator
from functools import cached_property
from typing import Any

import aiohttp
import msgspec

from leveret.cluster.errors import (
    ClusterError,
    LeaseEndedError,
    MetadataError,
    MetadataTlsError,
    MetadataUnavailableError,
    describe_socket_error,
)
from leveret.cluster.metadata.etcd.replies import Reply, parse
from leveret.cluster.options import EtcdOptions
from leveret.cluster.tls import TlsContextLoader

_CONNECTIONS_MAX = 64
# gRPC's codes for a request that was looked at and turned down.
_REFUSAL_CODES = frozenset({3, 5, 6, 7, 8, 9, 11, 12, 16})
_BUSY = "too many requests"
_NO_LEADER = "no leader"
_NO_LEASE = "requested lease not found"
_STALE_LOGIN = ("invalid auth token", "user name is empty", "revision of auth store is old")
_NO_LOGINS = "authentication is not enabled"


class Gateway:
    def __init__(self, options: EtcdOptions, connect_seconds: float) -> None:
        self._options = options
        self._current = 0
        self._token: str | None = None if options.user else ""
        self._logging_in = asyncio.Lock()
        self._cluster_id = ""
        is_secure = any(url.startswith("https:") for url in options.urls)
        self._credentials = TlsContextLoader(options.tls, checks_host=True) if is_secure else None
        self._connect_seconds = connect_seconds
        self._turns = asyncio.Semaphore(_CONNECTIONS_MAX)

    @property
    def url(self) -> str:
        """Of the member that is asked first. It changes when that one fails."""
        return self._options.urls[self._current]

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(sock_connect=self._connect_seconds),
            # Otherwise a member that has lost its quorum keeps a watch open, and silent.
            headers={"Grpc-Metadata-hasleader": "true", "Content-Type": "application/json"},
        )

    async def close(self) -> None:
        await self._session.close()

    async def read(self, path: str, body: dict[str, Any], seconds: float) -> Reply:
        """For what may be repeated. It never waits behind writes, so neither does a renewal."""
        return await self._ask_members(path, body, seconds, may_repeat=True)

    async def write(self, path: str, body: dict[str, Any], seconds: float) -> Reply:
        """Another member is asked only if the request surely had no effect."""
        async with self._turns:
            return await self._ask_members(path, body, seconds, may_repeat=False)

    async def stream(self, path: str, body: dict[str, Any]) -> AsyncGenerator[Reply]:
        """Ends only by raising."""
        url = self.url
        with self._failing_over(url):
            token = await self._log_in(url)
            async with self._post(url, path, body, token) as response:
                # aiohttp's own readline gives up on long lines.
                line = bytearray()
                async for chunk in response.content.iter_any():
                    *ends, rest = chunk.split(b"\n")
                    for end in ends:
                        yield self._check(url, line + end)
                        line.clear()
                    line += rest
                if line:
                    yield self._check(url, line)
            raise MetadataUnavailableError(f"{url}: the connection was closed")

    def forget_login(self) -> None:
        if self._options.user:
            self._token = None

    async def _ask_members(
        self, path: str, body: dict[str, Any], seconds: float, may_repeat: bool
    ) -> Reply:
        urls, first = self._options.urls, self._current
        failures = []
        for url in urls[first:] + urls[:first]:
            try:
                with self._failing_over(url):
                    async with asyncio.timeout(seconds):
                        return await self._ask_as_user(url, path, body)
            except MetadataUnavailableError as failure:
                if failure.may_have_applied and not may_repeat:
                    raise
                failures.append(failure)
        is_tls = all(isinstance(failure, MetadataTlsError) for failure in failures)
        raise (MetadataTlsError if is_tls else MetadataUnavailableError)(
            "; ".join(map(str, failures))
        )

    async def _ask_as_user(self, url: str, path: str, body: dict[str, Any]) -> Reply:
        token = await self._log_in(url)
        try:
            return await self._ask(url, path, body, token)
        except MetadataError as error:
            if not self._options.user or not any(text in str(error) for text in _STALE_LOGIN):
                raise
        if self._token == token:
            self.forget_login()
        return await self._ask(url, path, body, await self._log_in(url))

    async def _log_in(self, url: str) -> str:
        if self._token is not None:
            return self._token
        async with self._logging_in:
            if self._token is None:
                login = {"name": self._options.user, "password": self._options.password}
                try:
                    self._token = (await self._ask(url, "auth/authenticate", login, "")).token
                except MetadataError as error:
                    if _NO_LOGINS not in str(error):
                        raise
                    self._token = ""
            return self._token

    async def _ask(self, url: str, path: str, body: dict[str, Any], token: str) -> Reply:
        async with self._post(url, path, body, token) as response:
            return self._check(url, await response.read())

    def _post(
        self, url: str, path: str, body: dict[str, Any], token: str
    ) -> contextlib.AbstractAsyncContextManager[aiohttp.ClientResponse]:
        return self._session.post(
            f"{url}/v3/{path}",
            data=aiohttp.BytesPayload(msgspec.json.encode(body)),
            headers={"Authorization": token} if token else None,
            ssl=self._credentials.context() if self._credentials else True,
            allow_redirects=False,
        )

    def _check(self, url: str, text: bytes | bytearray) -> Reply:
        try:
            reply = parse(text)
        except msgspec.DecodeError:
            answer = text[:200].decode(errors="replace").strip()
            raise MetadataUnavailableError(f"{url}: it answered {answer!r}", True) from None
        problem = reply.message.removeprefix("etcdserver: ")
        if problem in (_BUSY, _NO_LEADER):
            # A write that was already proposed when the leader went can get the second answer too.
            raise MetadataUnavailableError(f"{url}: {problem}", problem == _NO_LEADER)
        if reply.code in _REFUSAL_CODES or any(text in problem for text in _STALE_LOGIN):
            raise (LeaseEndedError if _NO_LEASE in problem else MetadataError)(problem)
        if reply.code or not reply.header.cluster_id:
            raise MetadataUnavailableError(f"{url}: {problem or 'this is not etcd'}", True)
        self._cluster_id = self._cluster_id or reply.header.cluster_id
        if reply.header.cluster_id != self._cluster_id:
            raise ClusterError(
                f"{url} belongs to another etcd cluster than the one that this node joined"
            )
        return reply

    @contextlib.contextmanager
    def _failing_over(self, url: str) -> Iterator[None]:
        try:
            try:
                yield
            except (aiohttp.ClientError, OSError) as error:
                raise _unavailable(url, error) from None
        except MetadataUnavailableError:
            if url == self.url:
                self._current = (self._current + 1) % len(self._options.urls)
            raise


def _unavailable(url: str, error: Exception) -> MetadataUnavailableError:
    cause = getattr(error, "certificate_error", None) or error.__cause__ or error
    if isinstance(error, TimeoutError):
        cause = error
    is_unsent = isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError)
    is_tls = isinstance(cause, ssl.SSLError) and not isinstance(cause, ssl.SSLEOFError)
    kind = MetadataTlsError if is_tls else MetadataUnavailableError
    return kind(f"{url}: {describe_socket_error(cause)}", not is_unsent)
