"""A single node founds a cluster with its data, and others join it."""

import subprocess
import sys

import pytest

from tests.cluster.clients import DELAYED, api_of, at_once
from tests.cluster.harness import Cluster
from tests.support.messaging import HOUR_MS, drain, is_routed, numbered, publish
from tests.support.process import BrokerProcess
from tests.support.waiting import wait_until

pytestmark = pytest.mark.leveret_only

QUEUES = 4000


def alone(node):
    return BrokerProcess(node.data_dir, amqp_port=node.settings["amqp_port"])


def state_of(cluster):
    return cluster.etcd.values("/leveret/default/cluster").get("", b"")


def count_of(cluster, prefix):
    key = f"/leveret/default/{prefix}".encode()
    answer = cluster.etcd.ask("kv/range", key=key, range_end=key + b"\xff", count_only=True)
    return int(answer.get("count", 0))


def kill_during_import(cluster, node):
    process = subprocess.Popen(
        [sys.executable, "-m", "leveret", "serve"],
        env=node._environment(),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    try:
        wait_until(lambda: count_of(cluster, "q/"))
    finally:
        process.kill()
        process.wait()


def test_the_first_node_brings_its_data_though_it_crashes_during_the_import(tmp_path, on):
    with Cluster(tmp_path, size=0) as cluster:
        first, second = cluster.add(), cluster.add()
        with alone(first) as single:
            first.url, api = single.url, api_of(single)
            channel = on(first)
            channel.queue_declare("orders", durable=True)
            channel.exchange_declare("shop", "topic", durable=True)
            channel.queue_bind("orders", "shop", "order.*")
            channel.exchange_declare("later", durable=True, **DELAYED)
            publish(channel, "order.new", *numbered(50), exchange="shop", delivery_mode=2)
            publish(channel, "", b"waits", exchange="later", headers={"x-delay": HOUR_MS})
            api.put("users/ann", password="secret", tags="administrator")
            many = [{"name": f"q{n}", "vhost": "/", "durable": True} for n in range(QUEUES)]
            api.post("definitions", queues=many)

        kill_during_import(cluster, first)
        assert b"importing" in state_of(cluster)
        cluster.start(first, second)

        assert count_of(cluster, "q/") == QUEUES + 1
        assert api_of(second).as_user("ann").get("whoami")["name"] == "ann"
        channel = on(second)
        assert drain(channel, "orders") == numbered(50)
        assert is_routed(channel, "order.old", "shop")
        assert is_routed(channel, f"q{QUEUES - 1}")
        assert api_of(first).get("exchanges/%2F/later")["messages_delayed"] == 1


def test_a_node_is_refused_rather_than_lose_its_messages(tmp_path, on):
    with Cluster(tmp_path, size=2) as cluster:
        first, forgotten, late = *cluster.nodes, cluster.add()
        with alone(late) as single:
            late.url = single.url
            for node in (forgotten, late):
                channel = on(node)
                channel.queue_declare(node.name, durable=True)
                publish(channel, node.name, b"kept", delivery_mode=2)
        forgotten.stop()
        wait_until(lambda: api_of(first).status("DELETE", "nodes/n2") == 204)
        before = cluster.etcd.written_at()

        foreign, removed = at_once(late.refusal, forgotten.refusal)

        assert "has data of its own" in foreign
        assert "has been removed from the cluster" in removed
        assert cluster.etcd.written_at() == before
        orders = b"/leveret/default/drop/n2/"
        cluster.etcd.ask("kv/deleterange", key=orders, range_end=orders + b"\xff")
        forgotten.start()
        assert drain(on.when_reached(first, "n2"), "n2") == [b"kept"]
        with alone(late):
            assert drain(on(late), "n3") == [b"kept"]
