"""Syncs, alarms, slow readers and heart-beats, on a broker whose clock and disk the test drives."""

import gc
from contextlib import closing

import pytest

from leveret.broker.limits import BrokerLimits
from leveret.protocols.stomp.connection import StompConnection
from leveret.protocols.stomp.handler import FrameHandler
from leveret.storage.limits import StorageLimits
from tests.protocols.stomp.client import frame, frames_in
from tests.support.manual import ManualNode, ManualSocket

pytestmark = pytest.mark.leveret_only


@pytest.fixture
def node():
    with closing(ManualNode(StorageLimits(reserve_bytes=16), BrokerLimits(1 << 20))) as running:
        yield running


def log_in(node, slow=False, **headers):
    socket = ManualSocket(node.broker, slow, StompConnection)
    socket.connection.feed(frame("CONNECT", accept_version="1.2", **headers))
    node.host.settle()
    (socket.connected,) = take(socket)
    socket.drain()
    return socket


def take(socket):
    frames = frames_in(socket.output)
    socket.output.clear()
    return frames


def run_without_syncs(node):
    """Run turns, but finish no sync. Syncs are jobs, which only `step` finishes."""
    for _ in range(20):
        node.host.scheduler.run_turn()


def ready(node):
    return node.broker.vhosts["/"].queues["q"].ready()


def send(**headers):
    return frame("SEND", b"m", destination="/queue/q", **headers)


STORED = send(persistent="true")


@pytest.mark.parametrize(
    ("data", "receipts"),
    [
        (send(persistent="true", receipt="1"), "1"),
        (send(persistent="true", receipt="1") + send(receipt="2"), "12"),
        (STORED + send(receipt="1"), "1"),
        (STORED + frame("BEGIN", transaction="t", receipt="1"), "1"),
        (STORED + frame("DISCONNECT", receipt="1"), "1"),
        (frame("SEND", destination="/queue/new", receipt="1"), "1"),
        (frame("SUBSCRIBE", destination="/queue/new", id="s", receipt="1"), "1"),
        (
            frame("BEGIN", transaction="t")
            + send(persistent="true", transaction="t", receipt="1")
            + frame("COMMIT", transaction="t", receipt="2"),
            "12",
        ),
    ],
    ids=["send", "in order", "later send", "later begin", "disconnect", "new", "subscribe", "tx"],
)
def test_a_receipt_waits_for_the_disk(node, data, receipts):
    socket = log_in(node)
    socket.connection.feed(send(receipt="0"))
    node.host.settle()
    take(socket)
    socket.connection.feed(data)
    run_without_syncs(node)
    assert (take(socket), socket.closed) == ([], False)
    node.host.settle()
    assert [received["receipt-id"] for received in take(socket)] == list(receipts)


def test_the_receipt_of_a_subscription_precedes_its_messages(node):
    socket = log_in(node)
    subscribe = frame("SUBSCRIBE", destination="/queue/q", id="s", receipt="2")
    socket.connection.feed(send(persistent="true", receipt="1") + STORED + subscribe + STORED)
    node.host.settle()
    assert [received.command for received in take(socket)] == ["RECEIPT"] * 2 + ["MESSAGE"] * 3


def test_an_alarm_blocks_a_publisher_and_not_a_consumer(node):
    publisher, consumer = log_in(node, heart_beat="1000,0"), log_in(node)
    publisher.connection.feed(send())
    node.broker.flow_control.set_low_on_memory(True)
    publisher.connection.feed(send(receipt="late"))
    consumer.connection.feed(frame("SUBSCRIBE", destination="/queue/q", id="s"))
    node.host.advance(10_000)
    assert (len(take(consumer)), take(publisher)) == (1, [])
    assert (publisher.reading, publisher.closed) == (False, False)
    node.broker.flow_control.set_low_on_memory(False)
    node.host.settle()
    assert (len(take(consumer)), take(publisher)[0]["receipt-id"]) == (1, "late")


def test_messages_stay_in_the_queue_while_a_subscriber_does_not_read(node):
    publisher, consumer = log_in(node), log_in(node, slow=True)
    consumer.connection.feed(frame("SUBSCRIBE", destination="/queue/q", id="s"))
    for _ in range(50):
        publisher.connection.feed(frame("SEND", b"x" * 100_000, destination="/queue/q"))
        node.host.settle()
    assert ready(node) == 49
    while ready(node):
        consumer.drain()
        node.host.settle()
    assert len(take(consumer)) == 50


def test_a_client_that_reads_no_receipts_is_no_longer_read(node):
    socket = log_in(node, slow=True)
    for _ in range(100):
        if socket.reading:
            socket.connection.feed(send(receipt="r" * 60_000))
            node.host.settle()
    assert not socket.reading
    assert ready(node) < 100


def test_a_body_without_a_length_is_refused_past_the_limit(node):
    socket = log_in(node)
    socket.connection.feed(send()[:-1] + b"x" * (1 << 20))
    node.host.settle()
    assert (take(socket)[0]["message"], socket.closed) == ("Frame too large", True)
    assert (node.broker.partial_body_budget.used, node.broker.store.bodies.files) == (0, {})


def test_heart_beats_are_sent_and_expected_each_at_its_own_pace(node):
    socket = log_in(node, heart_beat="4000,10")
    assert socket.connected["heart-beat"] == "1000,4000"
    for _ in range(3):
        for _ in range(8):
            socket.output.clear()
            node.host.advance(1000)
            assert set(socket.output) == set(b"\n")
        socket.connection.feed(b"\r\n")
    assert not socket.closed
    node.host.advance(12_000)
    assert socket.closed


def test_without_heart_beats_a_client_may_idle_but_not_before_connect(node):
    idle, silent = log_in(node), ManualSocket(node.broker, False, StompConnection)
    node.host.advance(600_000)
    assert (idle.output, idle.closed, silent.closed) == (b"", False, True)


@pytest.mark.parametrize("login", [{}, {"login": "guest", "passcode": "guest"}])
def test_there_is_no_guest_from_another_host(node, login):
    socket = ManualSocket(node.broker, False, StompConnection)
    socket.endpoint.is_loopback = False
    socket.connection.feed(frame("CONNECT", **login))
    node.host.advance(1000)
    assert (take(socket)[0]["message"], socket.closed) == ("Bad CONNECT", True)


def test_a_closed_connection_is_freed_without_the_cycle_collector(node):
    socket = log_in(node)
    socket.connection.feed(frame("SUBSCRIBE", destination="/queue/q", id="1"))
    node.host.settle()
    gc.collect()
    gc.disable()
    try:
        socket.connection.lost()
        del socket.connection
        node.host.advance(5000)
        before = list(map(type, gc.get_objects())).count(FrameHandler)
        gc.collect()
        assert list(map(type, gc.get_objects())).count(FrameHandler) == before
    finally:
        gc.enable()
