"""Syncs, alarms, slow readers and timeouts, on a broker whose clock and disk the test drives."""

from contextlib import closing
from dataclasses import replace

import pytest

from leveret.broker.events.actor import BROKER
from leveret.broker.limits import BrokerLimits
from leveret.management.statistics.readings import lengths_of
from leveret.storage.limits import StorageLimits
from tests.protocols.stream.client import (
    NO_VHOST,
    OK,
    PRECONDITION,
    Key,
    at_offset,
    entry,
    frame,
    publish_frame,
    sub_entry,
)
from tests.protocols.stream.manual import ManualClient
from tests.support.manual import ManualNode

pytestmark = pytest.mark.leveret_only

GROUP = {"single-active-consumer": "true", "name": "group"}


@pytest.fixture
def node():
    with closing(ManualNode(StorageLimits(), BrokerLimits(body_bytes_max=200_000))) as started:
        yield started


@pytest.fixture
def client(node):
    client = ManualClient(node).log_in()
    assert client.create("s") == client.declare("s") == OK
    return client


def hold_syncs(node, action):
    """Run turns, but no job of a thread, such as a sync."""
    action()
    for _ in range(50):
        node.host.scheduler.run_turn()


def test_nothing_is_confirmed_delivered_or_counted_before_its_sync(node, client):
    client.subscribe("s")
    hold_syncs(node, lambda: client.send(publish_frame(0, [entry(b"m")])))
    queue = node.broker.vhosts["/"].queues["s"]
    assert (client.link.output, lengths_of(queue)) == (b"", (0, 0))
    assert (client.confirms(1), client.receive(1), lengths_of(queue)) == ([0], {0: b"m"}, (1, 0))


def test_a_publisher_is_not_read_while_too_much_is_unconfirmed(node, client):
    sent = 0
    while client.link.reading:
        assert sent < 200_000
        data = publish_frame(0, [entry(b"")] * 20_000, sent)
        hold_syncs(node, lambda data=data: client.send(data))
        sent += 20_000
    assert client.confirms(sent) == list(range(sent))
    assert client.link.reading


def test_an_alarm_blocks_a_publisher_and_not_a_consumer(node, client):
    client.publish(b"early")
    node.broker.flow_control.set_low_on_memory(True)
    client.send(publish_frame(0, [entry(b"late")], 1))
    consumer = ManualClient(node).log_in()
    assert (consumer.declare("s"), consumer.subscribe("s")) == (PRECONDITION, OK)
    assert (consumer.receive(1), consumer.unasked()) == ({0: b"early"}, [])
    assert not client.link.reading
    node.broker.flow_control.set_low_on_memory(False)
    assert (client.confirms(1), consumer.receive(1)) == ([1], {1: b"late"})


def test_the_limits_on_bodies_and_connections_apply(node, client):
    for large in (entry(bytes(200_001)), sub_entry([bytes(200_001)])):
        client.send(publish_frame(0, [large]))
        assert client.errors() == {0: PRECONDITION}
    broker = node.broker
    broker.reconfigure(replace(broker.limits, stream_connections_max=1), broker.options)
    refused = ManualClient(node).greet()
    assert (refused.authenticate(), refused.tune_and_open()) == (OK, NO_VHOST)
    assert broker.reached_limits() == ["stream_connections_max"]


def test_the_advertised_address_follows_the_socket_unless_it_is_set(node):
    def advertised(**options):
        broker, client = node.broker, ManualClient(node)
        broker.reconfigure(broker.limits, replace(broker.options, **options))
        client.link.endpoint.host, client.link.endpoint.port = "172.17.0.2", 5552
        client.log_in().create("s")
        assert client.metadata("s")["s"][1] == client.advertised
        return client.advertised

    assert advertised(stream_advertised_tls_port=443) == ("172.17.0.2", 5552)
    assert advertised(stream_advertised_host="a.example") == ("a.example", 5552)
    assert advertised(stream_advertised_port=15552) == ("a.example", 15552)


def test_a_client_of_another_protocol_is_named_in_the_log(node, caplog):
    client = ManualClient(node)
    client.send(b"\x16\x03\x01\x02")
    assert (client.next_frame(), client.link.closed) == (None, True)
    assert "it sent a TLS handshake to a port of the stream protocol" in caplog.text


def test_a_reader_that_does_not_read_is_sent_no_more(node, client):
    reader = ManualClient(node).log_in()
    reader.subscribe("s", credit=60_000)
    reader.link.slow = True
    for _ in range(30):
        client.publish(bytes(100_000))
    assert len(reader.link.output) < 101_000
    reader.link.slow = False
    reader.link.drain()
    assert list(reader.receive(30)) == list(range(30))


def test_the_rest_of_a_cut_chunk_is_not_sent_once_it_is_discarded(node, client):
    messages = [b"%200d" % number for number in range(20)]
    client.publish(*messages)
    reader = ManualClient(node).log_in(frame_max=512)
    reader.subscribe("s", credit=2)
    assert reader.receive(4) == dict(enumerate(messages[:4]))
    node.broker.vhosts["/"].queues["s"].stream.leader.truncate(15, BROKER)
    node.host.settle()
    reader.credit(100)
    assert reader.receive(5) == dict(enumerate(messages[15:], 15))


def test_small_chunks_are_merged_for_a_reader_that_is_behind(client):
    for number in range(200):
        client.publish(b"%d" % number)
    client.subscribe("s", credit=1)
    assert client.chunk().messages == [b"%d" % number for number in range(200)]


def test_a_filter_cuts_what_it_does_not_want_from_both_ends_of_a_chunk(client):
    values = ["green", None, "red", "green", "red", None]
    client.send(b"".join(publish_frame(0, [entry(b"m")], 0, value) for value in values))
    client.confirms(len(values))
    client.subscribe("s", properties={"filter.0": "red"})
    assert (list(client.receive(3)), client.unasked()) == ([2, 3, 4], [])
    client.subscribe("s", at_offset(5), properties={"filter.0": "red"}, id=1)
    assert client.unasked() == []


def test_heartbeats_are_sent_and_a_silent_client_is_dropped(node):
    client = ManualClient(node).log_in(heartbeat=2)
    for _ in range(3):
        node.host.advance(2000)
        assert client.expect(Key.HEARTBEAT)
        client.send(frame(Key.HEARTBEAT))
    assert not client.link.closed
    node.host.advance(7000)
    assert client.link.closed


def test_a_consumer_that_does_not_answer_its_update_is_dropped_for_the_next(node, client):
    silent = ManualClient(node).log_in()
    silent.subscribe("s", properties=GROUP)
    client.subscribe("s", properties=GROUP)
    node.host.advance(59_000)
    assert (silent.link.closed, client.unasked()) == (False, [])
    node.host.advance(1000)
    assert silent.link.closed
    client.activate()
