"""The stream protocol on three nodes: metadata, any node's answers, and a failover."""

import asyncio
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from pika.exceptions import ChannelClosedByBroker
from rstream import Consumer, Producer

from tests.cluster.harness import Cluster
from tests.protocols.stream.client import (
    NOT_AVAILABLE,
    OK,
    Key,
    StreamClient,
    entry,
    port_of,
    publish_frame,
)
from tests.protocols.stream.driving import Inbox, address_of, numbered
from tests.support.waiting import wait_until

pytestmark = pytest.mark.leveret_only

GROUP = {"single-active-consumer": "true", "name": "group"}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("streams"), size=2, lease=3, stream_port=0)
    cluster.add(stream_advertised_host="127.0.0.1")
    with cluster:
        yield cluster


@pytest.fixture
def clients(cluster):
    with ExitStack() as stack:
        yield [
            stack.enter_context(closing(StreamClient(port_of(node)))).log_in()
            for node in cluster.nodes
        ]


def test_every_node_names_the_addresses_that_each_advertises(cluster, clients):
    first, second, third = addresses = [client.advertised for client in clients]
    hosts = "localhost", "localhost", "127.0.0.1"
    assert addresses == list(zip(hosts, map(port_of, cluster.nodes), strict=True))
    assert clients[2].create("everywhere", {"queue-leader-locator": "client-local"}) == OK
    for client in clients:
        assert client.metadata("everywhere")["everywhere"] == (OK, third, sorted([first, second]))


def test_a_node_without_a_copy_serves_publishers_groups_and_offsets(clients):
    owner, first, second = clients
    assert owner.create("one", {"initial-cluster-size": 1}) == first.declare("one", "app") == OK
    assert first.metadata("one")["one"] == (OK, owner.advertised, [])
    assert first.subscribe("one", properties=GROUP) == OK
    first.activate()
    assert second.subscribe("one", properties=GROUP) == OK
    assert first.publish(b"0", b"1") == first.publish(b"0", b"1") == [0, 1]
    assert first.receive(2) == {0: b"0", 1: b"1"}
    first.store_offset("group", "one", 1)
    assert (second.unasked(), first.call(Key.UNSUBSCRIBE, b"\0")) == ([], OK)
    assert second.consumer_update()[1]
    assert second.query(Key.QUERY_OFFSET, "group", "one") == (OK, 1)
    assert second.stats("one")[1]["committed_offset"] == 1
    assert owner.delete("one") == OK
    assert first.metadata_update() == second.metadata_update() == (NOT_AVAILABLE, "one")


def test_the_consumers_of_every_node_count_at_once_even_on_standby(cluster, clients):
    owner, *others = clients
    assert owner.create("used", {"queue-leader-locator": "client-local"}) == OK
    with cluster.nodes[0].connect() as connection:
        for count, client in enumerate(others, 1):
            assert client.subscribe("used", properties=GROUP) == OK
            assert connection.channel().queue_declare("used", True).method.consumer_count == count
        for client in others:
            with pytest.raises(ChannelClosedByBroker, match="in use"):
                connection.channel().queue_delete("used", if_unused=True)
            assert client.call(Key.UNSUBSCRIBE, b"\0") == OK
        connection.channel().queue_delete("used", if_unused=True)


def test_a_frame_reaches_the_leader_without_those_that_were_read_with_it(cluster, clients):
    def bytes_read():
        return int(Path(f"/proc/{cluster.nodes[0].pid}/io").read_text().split()[1])

    owner, other, _ = clients
    assert owner.create("far", {"initial-cluster-size": 1}) == other.declare("far") == OK
    frames = b"".join(publish_frame(0, [entry(bytes(100))], first_id=id) for id in range(500))
    before = bytes_read()
    other.send(frames)
    assert other.confirms(500) == list(range(500))
    assert len(frames) < bytes_read() - before < 20 * len(frames)


def test_rstream_goes_on_after_a_failover_with_nothing_lost_or_repeated(cluster, clients):
    leader, survivor, _ = cluster.nodes
    address, watcher = address_of(survivor), clients[1]
    assert clients[0].create("orders", {"queue-leader-locator": "client-local"}) == OK

    async def publish(numbers):
        async with Producer(**address) as producer:
            for number in numbers:
                await producer.send_wait("orders", numbered(number), publisher_name="till")

    async def store_offset():
        async with Consumer(**address) as consumer:
            await consumer.store_offset("orders", "app", 4)
            assert await consumer.query_offset("orders", "app") == 4

    async def read():
        async with Consumer(**address) as consumer:
            inbox = await Inbox().subscribe(consumer, "orders")
            await inbox.bodies(20)
            return inbox, await consumer.query_offset("orders", "app")

    asyncio.run(publish(range(1, 11)))
    asyncio.run(store_offset())
    assert watcher.declare("orders") == OK
    leader.kill()
    assert watcher.metadata_update() == (NOT_AVAILABLE, "orders")
    living = [client.advertised for client in clients[1:]]
    wait_until(lambda: watcher.metadata("orders")["orders"][1] in living)
    asyncio.run(publish(range(6, 21)))
    expected = [(offset, b"%d" % (offset + 1)) for offset in range(20)]
    assert asyncio.run(read()) == (expected, 4)
