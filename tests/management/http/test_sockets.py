"""Timeouts of HTTP connections, and the limit on their number."""

import asyncio
import socket
from contextlib import suppress
from types import SimpleNamespace

import pytest
from aiohttp import web

from leveret.management.http.sockets import HttpSocket, SocketRegistry
from tests.support.waiting import DEADLINE_S


def with_sockets(sockets, scenario):
    """Serves an endless answer on real sockets, whose limits a running broker does not expose."""

    async def answer_for_ever(request):
        request.protocol.begin_answer()
        response = web.StreamResponse()
        await response.prepare(request)
        while True:
            await response.write(bytes(1 << 16))

    async def run():
        http_server = web.Server(answer_for_ever)
        server = await asyncio.get_running_loop().create_server(
            lambda: HttpSocket(http_server, sockets, is_private=False), "127.0.0.1", 0
        )
        writers = []

        async def connect():
            reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
            writers.append(writer)
            return reader, writer

        async with asyncio.timeout(DEADLINE_S):
            await scenario(connect)
        for writer in writers:
            writer.close()
        server.close()
        await http_server.shutdown(0.1)

    asyncio.run(run())


@pytest.mark.parametrize(
    "sent", [b"", b"GET / HTTP/1.1\r\nHo", b"GET / HTTP/1.1\r\nHost: a\r\n\r\n"]
)
def test_a_client_that_stalls_is_cut_off(sent):
    sockets = SocketRegistry(open_max=10, timeout_seconds=0.05)

    async def stall(connect):
        reader, writer = await connect()
        writer.write(sent)
        with suppress(ConnectionError):
            await reader.read(1)  # The end, or the start of an answer that is never read.
        while sockets.open:
            await asyncio.sleep(0.005)

    with_sockets(sockets, stall)


def test_at_the_cap_the_longest_idle_connection_is_evicted():
    sockets = SocketRegistry(open_max=2)

    async def crowd(connect):
        oldest, *_ = [(await connect())[0] for _ in range(3)]
        assert await oldest.read() == b""
        assert len(sockets.open) == 2

    with_sockets(sockets, crowd)


def test_a_waiting_login_is_abandoned_when_its_client_goes():
    async def leave(login):
        link = HttpSocket(web.Server(None), SocketRegistry(1), is_private=True)
        ours, theirs = socket.socketpair()
        await asyncio.get_running_loop().connect_accepted_socket(lambda: link, ours)
        link.login = login
        theirs.close()
        async with asyncio.timeout(DEADLINE_S):
            while link.transport is not None:
                await asyncio.sleep(0)

    login = SimpleNamespace(abandoned=False)
    asyncio.run(leave(login))
    assert login.abandoned
