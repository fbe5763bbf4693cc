"""A broker that has stopped holds no port, connection or lock, whatever its program has done."""

import asyncio
import socket
import subprocess
import sys

import psutil
import pytest

from leveret import Broker
from tests.server.network.test_tls import Authority
from tests.support.waiting import DEADLINE_S

pytestmark = pytest.mark.leveret_only

# The child lives until the test closes its input.
FORKING = """
import os, socket, sys
from leveret import Broker
from leveret.embedding import BrokerControl

with Broker(data_dir=sys.argv[1]) as broker:
    forked, tell = os.pipe()
    if not os.fork():
        os.write(tell, b".")
        sys.stdin.read()
        os._exit(0)
    if sys.argv[2] == "restart":
        BrokerControl(broker).restart()
    os.read(forked, 1)
    print(broker.ports["amqp"], flush=True)
    os._exit(0)
"""


@pytest.mark.parametrize("then", ["restart", "die"])
def test_a_forked_child_keeps_neither_the_ports_nor_the_lock(tmp_path, then):
    command = [sys.executable, "-c", FORKING, tmp_path, then]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        assert parent.wait(DEADLINE_S) == 0
        port = int(parent.stdout.readline())

        with Broker(data_dir=str(tmp_path), amqp_port=port) as broker:
            assert broker.ports["amqp"] == port


def test_an_unfinished_tls_handshake_ends_with_the_broker(tmp_path):
    authority = Authority(tmp_path)
    authority.install()

    def accepted(port):
        return [
            connection
            for connection in psutil.Process().net_connections("tcp")
            if connection.laddr.port == port and connection.raddr
        ]

    async def run():
        with socket.socket() as client:
            async with Broker(tls_certificate=authority.certificate) as broker:
                port = broker.ports["amqp/ssl"]
                client.connect(("127.0.0.1", port))
                async with asyncio.timeout(DEADLINE_S):
                    while not accepted(port):
                        await asyncio.sleep(0.001)
            return accepted(port)

    assert asyncio.run(run()) == []
