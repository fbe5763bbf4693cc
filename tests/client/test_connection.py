"""Both kinds of connection, against a scripted broker on loopback."""

import asyncio
import socket
import threading
from contextlib import closing, contextmanager, suppress
from dataclasses import replace

import pytest
from pika import spec

from leveret.client.async_connection import AsyncConnection
from leveret.client.blocking_connection import BlockingConnection
from leveret.client.errors import ClientError, ReplyTimeoutError
from leveret.client.sockets import Address, Poller
from leveret.client.uri import parse_uri
from leveret.protocols.amqp091 import methods
from leveret.protocols.amqp091.frames import HEARTBEAT_FRAME
from tests.support.waiting import DEADLINE_S
from tests.support.wire import method_frame

HANDSHAKE = b"".join(
    [
        method_frame(0, spec.Connection.Start(server_properties={}, mechanisms="PLAIN")),
        method_frame(0, spec.Connection.Tune(frame_max=4096)),
        method_frame(0, spec.Connection.OpenOk()),
        method_frame(1, spec.Channel.OpenOk()),
    ]
)


@contextmanager
def silent_broker():
    """Yield the URI of a broker that only shakes hands, and the bytes that it receives."""
    received = bytearray()

    def serve():
        with listener.accept()[0] as client, suppress(ConnectionError):
            client.sendall(HANDSHAKE)
            while data := client.recv(4096):
                received.extend(data)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=serve, daemon=True)
        thread.start()
        port = listener.getsockname()[1]
        yield parse_uri(f"amqp://127.0.0.1:{port}?heartbeat=1", "uri"), received
        thread.join(DEADLINE_S)


@contextmanager
def blocking_connection(uri):
    with closing(Poller(lambda: None)) as poller:
        connection = BlockingConnection(poller, Address(uri, None))
        connection.connect(DEADLINE_S)
        try:
            connection.wait_for_replies(DEADLINE_S)
            yield connection
        finally:
            connection.abort()


def test_a_blocking_connection_sends_heartbeats_and_gives_up_on_a_silent_broker():
    with silent_broker() as (uri, received), blocking_connection(uri) as connection:
        for _ in range(2):  # The second request meets the failure that the first has found.
            connection.send_request(methods.CONFIRM_SELECT, False)
            with pytest.raises(ClientError, match=r"^lost amqp://.*: its heartbeats have stopped"):
                connection.wait_for_replies(DEADLINE_S)
    assert HEARTBEAT_FRAME in received


def test_a_blocking_connection_waits_only_so_long_for_a_reply():
    with (
        silent_broker() as (uri, _),
        blocking_connection(replace(uri, heartbeat_s=0)) as connection,
    ):
        connection.send_request(methods.CONFIRM_SELECT, False)
        with pytest.raises(ReplyTimeoutError, match=r"did not answer in 0\.1 s"):
            connection.wait_for_replies(0.1)


def test_an_async_connection_sends_heartbeats_and_gives_up_on_a_silent_broker():
    async def call_twice(uri):
        connection = AsyncConnection(uri, name="test", role="source")
        await connection.connect()
        await connection.wait_until_open()
        for _ in range(2):
            with pytest.raises(
                ClientError, match=r"^source amqp://.*: its heartbeats have stopped"
            ):
                await connection.call(methods.CONFIRM_SELECT, False)
        assert connection.failed.done()
        await connection.close()

    with silent_broker() as (uri, received):
        asyncio.run(call_twice(uri))
    assert HEARTBEAT_FRAME in received
