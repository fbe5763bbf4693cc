"""STOMP over WebSocket: its messages, and stomp.js in Chromium."""

from contextlib import closing
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import pytest
import websocket
from websocket import ABNF

from tests.protocols.stomp.client import frame, frames_in, port_of
from tests.support.browser import browser, new_page, page  # noqa: F401
from tests.support.messaging import drain, get, publish
from tests.support.waiting import DEADLINE_S

pytestmark = pytest.mark.leveret_only

SITE = Path(__file__).parent / "browser"

CONNECT = """([brokerURL, host, version]) => new Promise((resolve, reject) => {
    window.received = [];
    window.client = new StompJs.Client({
        brokerURL,
        connectHeaders: {login: "guest", passcode: "guest", host},
        stompVersions: new StompJs.Versions([version]),
        reconnectDelay: 0,
        onWebSocketClose: () => reject("the socket closed"),
        onStompError: (error) => { console.error(error.body); reject(error.body); },
        onConnect: () => {
            client.watchForReceipt("subscribed", () => resolve(client.webSocket.protocol));
            const headers = {ack: "client-individual", receipt: "subscribed"};
            client.subscribe("/queue/in", (message) => received.push(message), headers);
        },
    });
    client.activate();
})"""
ECHO_AND_LEAVE = """() => {
    const transaction = client.begin();
    for (const message of received) {
        const headers = {transaction: transaction.id, note: message.headers.note};
        client.publish({destination: "/queue/out", headers, binaryBody: message.binaryBody});
        message.ack({transaction: transaction.id});
    }
    transaction.commit();
    client.publish({destination: "/queue/out", body: "naïve ✓"});
    return client.deactivate();
}"""


def url_of(broker):
    return f"ws://127.0.0.1:{port_of(broker, 'ws')}/ws"


@pytest.fixture(scope="module")
def site():
    """Serve a page that loads stomp.js, and provide its URL."""
    if not (SITE / "node_modules").exists():
        pytest.skip("run: npm install --prefix tests/protocols/stomp/browser")
    handler = partial(SimpleHTTPRequestHandler, directory=SITE)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def test_each_frame_is_one_message_and_text_if_it_can_be(broker, operator):
    bodies = ["é".encode(), b"\xff\0", b"", b"x" * 100_000, b"y" * 2_000_000, b"last"]
    socket = websocket.create_connection(
        url_of(broker), DEADLINE_S, subprotocols=["v12.stomp"], skip_utf8_validation=True
    )
    with closing(socket):
        socket.send(frame("CONNECT", accept_version="1.2", host=operator.vhost))
        data = b"".join(frame("SEND", body, destination="/queue/q") for body in bodies)
        socket.send_binary(data[:10])
        socket.send_binary(data[10:] + frame("SUBSCRIBE", destination="/queue/q", id="s"))
        _, *messages = [socket.recv_data() for _ in range(1 + len(bodies))]
    assert [[received.body for received in frames_in(data)] for _, data in messages] == [
        [b] for b in bodies
    ]
    is_text = [kind == ABNF.OPCODE_TEXT for kind, _ in messages]
    assert is_text == [True, False, True, True, False, True]


@pytest.mark.parametrize("version", ["1.0", "1.1", "1.2"])
def test_stomp_js_exchanges_messages_with_pika(site, page, broker, operator, channel, version):  # noqa: F811
    bodies = ["naïve ✓".encode(), bytes(range(256)), bytes(range(256)) * 5000]
    page.goto(site)
    protocol = page.evaluate(CONNECT, [url_of(broker), operator.vhost, version])
    assert protocol == f"v{version.replace('.', '')}.stomp"

    note = "é at 12:30" if version == "1.2" else "é"  # stomp.js escapes only in 1.2.
    publish(channel, "in", *bodies, headers={"note": note})
    page.wait_for_function(f"() => received.length == {len(bodies)}")
    assert page.evaluate("received[0].body") == "naïve ✓"
    page.evaluate(ECHO_AND_LEAVE)

    echoes = [get(channel, "out") for _ in range(len(bodies) + 1)]
    assert [echo.body for echo in echoes] == [*bodies, bodies[0]]
    assert (echoes[0].headers, drain(channel, "in")) == ({"note": note}, [])
