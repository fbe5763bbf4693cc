"""Asks the seeds where etcd is, and answers that question while this node runs no member.

The question is etcd's own request for its members, sent to the port after a seed's cluster port.
So either etcd answers there, or `StatusServer` does. A node that belongs to a cluster announces
that cluster's members in a header of the question.
"""

import asyncio
import errno
import math
import socket
import ssl
from collections.abc import Callable
from typing import NamedTuple

import aiohttp
import msgspec
from aiohttp import web

from leveret.cluster.builtin_etcd.founding import Status
from leveret.cluster.errors import ClusterError, describe_socket_error
from leveret.cluster.metadata.etcd.replies import parse
from leveret.cluster.options import TlsFiles
from leveret.cluster.tls import TlsContextLoader

_PATH = "/v3/cluster/member/list"
_STATUS_TYPE = "application/vnd.leveret.status+json"
_MEMBERS_HEADER = "Leveret-Members"
_ANSWER_SECONDS = 2
_OTHER_ANSWERS_SECONDS = 0.5  # One of them may show that the first to answer has been replaced.
ANNOUNCE_SECONDS = 1.0  # The time between announcements.


class Answer(NamedTuple):
    """What was found at one address: a node's status, a member of etcd, or a problem."""

    url: str
    status: Status | None = None
    member_urls: tuple[str, ...] = ()
    problem: str = ""
    has_other_secret: bool = False


class StatusServer:
    """Serves this node's `Status` on the client port of its etcd, while no member uses the port."""

    status: Status

    def __init__(self, bind: str, cluster_port: int, now: Callable[[], float]) -> None:
        self._bind = bind
        self._port = cluster_port + 1
        self._now = now
        self._runner: web.ServerRunner | None = None
        self._announced: list[str] = []
        self._announced_at = -math.inf

    def announced_within(self, seconds: float) -> list[str]:
        """Return the members that another node has announced so recently, if any."""
        return self._announced if self._now() - self._announced_at < seconds else []

    def require_free_ports(self) -> None:
        for port in (self._port, self._port + 1):
            self._listen(port).close()

    async def open(self, tls: TlsFiles) -> None:
        if self._runner is None:
            listener = self._listen(self._port)
            server = web.Server(self._answer, access_log=None)
            self._runner = web.ServerRunner(server, shutdown_timeout=0.1)
            await self._runner.setup()
            context = TlsContextLoader(tls, is_server=True).context()
            await web.SockSite(self._runner, listener, ssl_context=context).start()

    async def close(self) -> None:
        runner, self._runner = self._runner, None
        if runner is not None:
            await runner.cleanup()

    def _listen(self, port: int) -> socket.socket:
        try:
            family = socket.getaddrinfo(self._bind, port)[0][0]
            is_dual = self._bind == "::"  # As etcd's own sockets are.
            return socket.create_server((self._bind, port), family=family, dualstack_ipv6=is_dual)
        except OSError as error:
            problem = describe_socket_error(error)
            if error.errno == errno.EADDRINUSE:
                problem = "it is in use, and etcd needs the two ports after cluster_port"
            raise ClusterError(f"cannot listen on {self._bind}:{port}: {problem}") from None

    async def _answer(self, request: web.BaseRequest) -> web.Response:
        if request.path != _PATH:
            return web.Response(status=404, text="this node runs no member of etcd")
        if announced := request.headers.get(_MEMBERS_HEADER, "").split():
            self._announced, self._announced_at = announced, self._now()
        return web.Response(body=msgspec.json.encode(self.status), content_type=_STATUS_TYPE)


async def ask_all(urls: list[str], tls: ssl.SSLContext, members: list[str]) -> list[Answer]:
    """Ask each address at once. Once etcd itself has answered, the slow ones are left out."""
    async with _session(_ANSWER_SECONDS, members) as session:
        questions = [asyncio.create_task(_ask(session, url, tls)) for url in urls]
        try:
            for question in asyncio.as_completed(questions):
                if (await question).member_urls:
                    await asyncio.wait(questions, timeout=_OTHER_ANSWERS_SECONDS)
                    break
            return [question.result() for question in questions if question.done()]
        finally:
            for question in questions:
                question.cancel()
            await asyncio.gather(*questions, return_exceptions=True)


async def announce(urls: list[str], tls: ssl.SSLContext, members: list[str]) -> None:
    if urls:
        async with _session(ANNOUNCE_SECONDS, members) as session:
            await asyncio.gather(*[_ask(session, url, tls) for url in urls])


def _session(seconds: float, members: list[str]) -> aiohttp.ClientSession:
    # Without `hasleader`, a member that has been cut off or removed would give its old list.
    headers = {"Grpc-Metadata-hasleader": "true", _MEMBERS_HEADER: " ".join(members)}
    return aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(seconds), headers=headers)


async def _ask(session: aiohttp.ClientSession, url: str, tls: ssl.SSLContext) -> Answer:
    try:
        async with session.post(url + _PATH, data=b"{}", ssl=tls) as response:
            body = await response.read()
        if response.content_type == _STATUS_TYPE:
            return Answer(url, status=msgspec.json.decode(body, type=Status))
        members = parse(body).members
    except aiohttp.ClientConnectorCertificateError:
        problem = "it has another cluster_secret or cluster_name"
        return Answer(url, problem=problem, has_other_secret=True)
    except (aiohttp.ClientError, OSError, UnicodeError) as error:
        cause = error if isinstance(error, TimeoutError) else error.__cause__ or error
        return Answer(url, problem=describe_socket_error(cause))
    except msgspec.DecodeError:
        return Answer(url, problem="its answer cannot be read")
    voters = [member for member in members if not member.is_learner]
    urls = tuple(url for member in voters for url in member.client_urls)
    return Answer(url, member_urls=urls, problem="" if urls else "it has no leader")
