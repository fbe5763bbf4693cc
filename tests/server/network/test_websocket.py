"""WebSocket listeners in a running broker."""

from contextlib import closing

import pytest
import websocket

from tests.support.process import BrokerProcess
from tests.support.waiting import DEADLINE_S

pytestmark = pytest.mark.leveret_only

CONNECT = "CONNECT\naccept-version:1.2\nhost:/\nlogin:guest\npasscode:guest\n\n\0"


def test_guest_needs_a_known_host_and_a_stop_is_announced(tmp_path):
    broker = BrokerProcess(tmp_path / "data", web_stomp_port=0)

    def log_in(**options):
        url = broker.listener("ws") + "ws"
        client = websocket.create_connection(url, DEADLINE_S, **options)
        client.send(CONNECT)
        return closing(client)

    with broker:
        with log_in(host="rebound.example", origin="http://rebound.example") as client:
            assert client.recv().startswith("ERROR\n")
        with log_in() as client:
            assert client.recv().startswith("CONNECTED\n")
            broker.stop()
            assert "shutdown" in client.recv()
            assert client.recv_frame().opcode == websocket.ABNF.OPCODE_CLOSE
    assert "'guest', who may connect from loopback only" in broker.log()
    assert "Traceback" not in broker.log(), broker.log()
