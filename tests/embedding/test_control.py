"""`BrokerControl` inspects queues, advances the clock and causes failures."""

import socket
import threading
from contextlib import closing, suppress

import pika
import pytest
from pika.exceptions import AMQPConnectionError, AMQPError, StreamLostError

from leveret import Broker
from leveret.embedding import BrokerControl, QueueState
from tests.management.client import Api
from tests.support.waiting import wait_until
from tests.support.wire import Wire

pytestmark = pytest.mark.leveret_only

DAY_S = 86_400
PERSISTENT = pika.BasicProperties(delivery_mode=2)


@pytest.fixture
def control():
    with Broker(stomp_port=0, message_memory_bytes=1 << 20) as broker:
        yield BrokerControl(broker, "shop")


def open_channel(url):
    return pika.BlockingConnection(pika.URLParameters(url + "?heartbeat=5")).channel()


@pytest.fixture
def channel(control):
    channel = open_channel(control.url)
    yield channel
    with suppress(AMQPError):
        channel.connection.close()


def declare_wait(channel, name, seconds, then):
    arguments = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": then}
    channel.queue_declare(
        name, durable=True, arguments=arguments | {"x-message-ttl": seconds * 1000}
    )


def test_inspecting_a_queue_sees_unconfirmed_publishes_and_consumes_nothing(control, channel):
    channel.queue_declare("q")
    large = bytes(range(256)) * 8192
    channel.basic_publish("", "q", b"first")
    channel.basic_get("q")
    channel.basic_publish("", "q", large, pika.BasicProperties(headers={"n": [1]}, priority=3))
    for _ in range(2):
        assert control.queues() == {"q": QueueState(ready=1, unacked=1, consumers=0)}
        [message] = control.messages("q")
        assert (message.body, message.routing_key, message.headers) == (large, "q", {"n": [1]})
        assert message.properties["priority"] == 3
    with pytest.raises(LookupError, match=r"no queue 'p', only \['q'\]"):
        control.queue("p")


def test_one_advance_carries_a_backlog_through_a_chain_of_waits(control, channel):
    declare_wait(channel, "a", 600, "b")
    declare_wait(channel, "b", 600, "c")
    declare_wait(channel, "c", 600, "d")
    for _ in range(3000):  # More than fits in memory.
        channel.basic_publish("", "a", bytes(1024))
    control.advance_clock(1500)
    ready = {name: state.ready for name, state in control.queues().items()}
    assert ready == {"a": 0, "b": 0, "c": 3000}


def test_a_delay_and_a_retry_end_when_the_clock_reaches_them(control, channel):
    channel.exchange_declare("later", "x-delayed-message", arguments={"x-delayed-type": "fanout"})
    retries = {"x-delayed-retry-type": "all", "x-delayed-retry-min": 600_000}
    channel.queue_declare("q", arguments=retries)
    channel.queue_bind("q", "later")
    channel.basic_publish("later", "", b"m", pika.BasicProperties(headers={"x-delay": 900_000}))
    control.advance_clock(800)
    assert [message.body for message in control.delayed(exchange="later")] == [b"m"]
    control.advance_clock(100)
    channel.basic_nack(channel.basic_get("q")[0].delivery_tag)
    assert control.queue("q") == QueueState(ready=0, unacked=0, consumers=0, delayed=1)
    assert [message.body for message in control.delayed("q")] == [b"m"]
    control.advance_clock(600)
    assert control.queue("q") == QueueState(ready=1, unacked=0, consumers=0, delayed=0)


def test_a_message_that_circles_does_not_keep_the_clock_from_advancing(control, channel):
    arguments = {"x-message-ttl": 1000, "x-dead-letter-exchange": "missing"}
    arguments |= {"x-queue-type": "quorum", "x-dead-letter-strategy": "at-least-once"}
    channel.queue_declare("q", durable=True, arguments=arguments | {"x-overflow": "reject-publish"})
    channel.queue_declare("lease", arguments={"x-expires": 300 * DAY_S * 1000})
    channel.basic_publish("", "q", b"tried again and again")
    control.advance_clock(301 * DAY_S)
    assert "lease" not in control.queues()


def test_connections_and_handshakes_outlast_an_advance(control, channel):
    with closing(Wire(control.url)) as unfinished:
        control.advance_clock(365 * DAY_S)
        unfinished.handshake().open_channel()
    assert channel.queue_declare("q").method.queue == "q"
    assert Api(control.http_url).get("overview")["object_totals"]["queues"] == 1


def test_the_clock_does_not_go_back(control):
    with pytest.raises(ValueError, match="forward"):
        control.advance_clock(-1)


def test_dropping_requeues_and_spares_other_virtual_hosts(control, channel):
    channel.queue_declare("q")
    channel.basic_publish("", "q", b"m")
    channel.basic_get("q")
    with open_channel(control.url.removesuffix("shop")).connection as bystander:
        assert control.drop_connections() == 1
        assert [message.redelivered for message in control.messages("q")] == [True]
        bystander.channel()
    with pytest.raises(StreamLostError):
        channel.queue_declare("q")


def test_a_blocked_publisher_is_told_and_its_message_waits(control, channel):
    blocked = threading.Event()
    channel.connection.add_on_connection_blocked_callback(lambda *_: blocked.set())
    channel.queue_declare("q")
    control.block_publishers()
    channel.basic_publish("", "q", b"m")
    wait_until(blocked.is_set, channel.connection.sleep)
    assert control.queue("q").ready == 0
    control.unblock_publishers()
    assert control.queue("q").ready == 1


def test_a_restart_keeps_ports_durable_data_and_the_clock(control, channel):
    declare_wait(channel, "waiting", 600, "due")
    channel.queue_declare("due", durable=True)
    channel.queue_declare("transient")
    control.advance_clock(DAY_S)
    channel.basic_publish("", "waiting", b"kept", PERSISTENT)
    channel.basic_publish("", "waiting", b"lost")
    url, ports = control.url, control.ports
    with control.stopped(), pytest.raises(AMQPConnectionError):
        open_channel(url)
    assert (control.url, control.ports) == (url, ports)
    socket.create_connection(("127.0.0.1", ports["stomp"])).close()
    assert sorted(control.queues()) == ["due", "waiting"]
    control.advance_clock(600)
    assert [message.body for message in control.messages("due")] == [b"kept"]
