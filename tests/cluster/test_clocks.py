"""Brokers on real event loops, each with a time of day that the test sets."""

import socket
import threading
import time
from contextlib import ExitStack, closing

import pika
import pytest

from leveret import Broker
from leveret.embedding import BrokerControl
from tests.cluster.harness import SECRET, Cluster
from tests.management.client import Api
from tests.protocols.mqtt.clients import Raw
from tests.protocols.mqtt.packets import PUBLISH
from tests.support.waiting import DEADLINE_S, wait_until

pytestmark = pytest.mark.leveret_only

MINUTE_MS, HOUR_MS = 60_000, 3_600_000


class WallClocks:
    """How wrong the time of day is on each broker's thread."""

    def __init__(self):
        self._errors_ms = {}
        self._next_ms = 0
        self._time_ns = time.time_ns

    def time_ns(self):
        thread = threading.current_thread()
        if thread.name != "leveret-loop":
            return self._time_ns()
        return self._time_ns() + 1_000_000 * self._errors_ms.setdefault(thread, self._next_ms)

    def broker(self, error_ms, **settings):
        self._next_ms = error_ms
        return Broker(**settings)

    def correct(self):
        self._errors_ms, self._next_ms = {}, 0


@pytest.fixture
def clocks(monkeypatch):
    clocks = WallClocks()
    monkeypatch.setattr(time, "time_ns", clocks.time_ns)
    return clocks


def now_ms():
    return int(time.time() * 1000)


def publish(broker, queue, body, headers=None, **properties):
    with pika.BlockingConnection(pika.URLParameters(broker.url)) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        sent = pika.BasicProperties(headers=headers, delivery_mode=2, **properties)
        channel.basic_publish("", queue, body, sent)


def publish_each_kind(broker):
    publish(broker, "q", b"lasts", expiration=str(10 * MINUTE_MS))
    publish(broker, "q", b"after", {"x-deliver-after": 20 * MINUTE_MS})
    publish(broker, "q", b"at", {"x-deliver-at": now_ms() + 30 * MINUTE_MS})


def assert_each_kind_is_on_time(broker):
    control = BrokerControl(broker)

    def expect_after(minutes, *bodies):
        control.advance_clock(60 * minutes)
        wait_until(lambda: tuple(each.body for each in control.messages("q")) == bodies)

    expect_after(5, b"lasts")
    expect_after(10)
    expect_after(10, b"after")
    expect_after(10, b"after", b"at")


def test_a_message_is_released_when_the_clock_is_corrected(clocks):
    with clocks.broker(-HOUR_MS) as broker:
        Api.of(broker).put("queues/%2F/q")
        publish(broker, "q", b"due", {"x-deliver-at": now_ms()})
        control = BrokerControl(broker)
        assert control.queue("q").delayed == 1

        clocks.correct()

        wait_until(lambda: control.queue("q").ready == 1)


@pytest.mark.parametrize("restarts", [False, True])
def test_a_start_an_hour_behind_leaves_nothing_wrong(clocks, restarts):
    with clocks.broker(-HOUR_MS) as broker:
        Api.of(broker).put("queues/%2F/q", durable=True)
        publish_each_kind(broker)

        clocks.correct()
        if restarts:
            BrokerControl(broker).restart()

        assert_each_kind_is_on_time(broker)


@pytest.fixture
def joining(tmp_path):
    with Cluster(tmp_path, size=0) as cluster:
        yield {"etcd": [cluster.etcd.url], "cluster_secret": SECRET, "cluster_port": 0}


def test_a_new_leader_keeps_the_deadlines_of_one_that_started_behind(clocks, joining):
    with ExitStack() as stack:
        first = stack.enter_context(ExitStack())
        old = first.enter_context(clocks.broker(-HOUR_MS, node_name="a", **joining))
        others = [stack.enter_context(clocks.broker(0, node_name=name, **joining)) for name in "bc"]
        window = {"x-message-deduplication": True, "x-cache-ttl": 40 * MINUTE_MS}
        Api.of(old).put("queues/%2F/q", durable=True, arguments={"x-queue-type": "quorum"} | window)
        api = Api.of(others[0])
        assert api.get("queues/%2F/q")["node"].endswith("a")
        publish_each_kind(others[0])
        key = {"x-deduplication-header": "k"}
        publish(old, "q", b"original", key, expiration="0")

        clocks.correct()
        first.close()

        publish(others[0], "q", b"duplicate", key)
        assert_each_kind_is_on_time(others["bc".index(api.get("queues/%2F/q")["node"][-1])])


def test_what_passes_through_a_node_that_is_behind_keeps_its_times(clocks, joining):
    def connect(broker):
        address = "127.0.0.1", broker.ports["mqtt"]
        return closing(Raw(socket.create_connection(address, DEADLINE_S)).connect())

    with (
        clocks.broker(0, node_name="home", mqtt_port=0, **joining) as owner,
        clocks.broker(-HOUR_MS, node_name="behind", mqtt_port=0, **joining) as behind,
    ):
        Api.of(owner).put("queues/%2F/q", durable=True)
        publish_each_kind(behind)
        with connect(behind) as client:
            client.publish("t", retain=True, MessageExpiryInterval=600)
        with connect(owner) as client:
            client.subscribe("t")
            assert 500 < client.expect(PUBLISH).properties["MessageExpiryInterval"] <= 600

        assert_each_kind_is_on_time(owner)
