"""A shovel runs on one node of a cluster, and on another when that one goes."""

from contextlib import closing

import pytest

from tests.cluster.harness import Cluster
from tests.cluster.restore.commands import leveret
from tests.management.client import Api
from tests.plugins.shovel.sides import Side
from tests.support.messaging import numbered, publish
from tests.support.waiting import wait_until

pytestmark = pytest.mark.leveret_only

NAMES = [f"s{number}" for number in range(8)]
ROOM_FOR_ONE = {"x-max-length": 1, "x-overflow": "reject-publish"}
PERSISTENT = {"routing_key": "", "properties": {"delivery_mode": 2}, "payload_encoding": "string"}


def running_on(api):
    return {item["name"]: item["node"] for item in api.get("shovels") if item["state"] == "running"}


def wait_until_each_runs_once(api, nodes):
    def is_settled():
        consumed = sorted(item["queue"]["name"] for item in api.get("consumers"))
        placed = running_on(api)
        return consumed == list(placed) == NAMES and set(placed.values()) == nodes and placed

    return wait_until(is_settled)


def test_each_shovel_runs_on_one_node_and_moves_when_that_dies(tmp_path):
    with Cluster(tmp_path) as cluster:
        api, last = Api.of(cluster.nodes[0]), cluster.nodes[2]
        ends = {"src-uri": "amqp://", "dest-uri": "amqp://", "dest-queue": "out"}
        api.put("queues/%2F/out", durable=True)
        for name in NAMES:
            api.put(f"queues/%2F/{name}", durable=True, node="n2")
            api.put(f"parameters/shovel/%2F/{name}", value=ends | {"src-queue": name})
        placed = wait_until_each_runs_once(api, {"n1", "n2", "n3"})
        assert running_on(Api.of(last)) == placed
        far = next(name for name, node in placed.items() if node == "n3")
        api.publish("%2F", far, "first")
        wait_until(lambda: api.get(f"shovels/vhost/%2F/{far}")["forwarded"] == 1)
        api.delete(f"shovels/vhost/%2F/{far}/restart")
        assert api.get(f"shovels/vhost/%2F/{far}")["forwarded"] == 0
        wait_until_each_runs_once(api, {"n1", "n2", "n3"})

        last.kill()
        moved = wait_until_each_runs_once(api, {"n1", "n2"})
        assert all(moved[name] == node for name, node in placed.items() if node != "n3")
        api.publish("%2F", far, "second")
        wait_until(lambda: api.get("queues/%2F/out")["messages"] == 2)
        last.start()
        assert wait_until_each_runs_once(api, {"n1", "n2", "n3"}) == placed

        api.put("queues/%2F/once", durable=True)
        api.publish("%2F", "once", "third")
        once = {"src-queue": "once", "src-delete-after": "queue-length"}
        api.put("parameters/shovel/%2F/once", value=ends | once)
        wait_until(lambda: api.names("shovels") == NAMES)
        assert [item["payload"] for item in api.take("%2F", "out")] == ["first", "second", "third"]

        api.put("queues/%2F/later", durable=True, arguments=ROOM_FOR_ONE)
        tap = {"src-exchange": "amq.fanout", "dest-queue": "later"}
        api.put(f"parameters/shovel/%2F/{far}", value=ends | tap)
        own = wait_until(lambda: [name for name in cluster.groups() if "shovel" in name])[0]
        wait_until(lambda: len(cluster.groups()[own].in_sync) == 3 and far in running_on(api))
        for payload in ("fills", "waits"):
            api.post("exchanges/%2F/amq.fanout/publish", **PERSISTENT, payload=payload)
        last.kill()
        taken = []
        wait_until(lambda: taken.extend(api.take("%2F", "later")) or "waits" in str(taken))


def test_buffered_messages_are_moved_first_when_the_broker_founds_a_cluster(tmp_path, far):
    with Cluster(tmp_path, size=0) as cluster:
        node = cluster.add()
        clustered = dict(node.settings)
        del node.settings["etcd"], node.settings["cluster_secret"]
        with closing(Side(node.start(), "v")) as near:
            near.define(far.uri, near.inside, src_exchange="amq.fanout", src_prefetch_count=1)
            near.wait_until_running()
        node.stop()
        publish(far.channel, "", *numbered(50), exchange="amq.fanout")
        [former] = set(far.api.names(f"queues/{far.vhost}")) - {"q"}
        node.settings = clustered
        with closing(Side(node.start(), "v")) as near:
            publish(far.channel, "", b"newer", exchange="amq.fanout")
            assert near.take_bodies(51)[:51] == [*numbered(50), b"newer"]
            wait_until(lambda: former not in far.api.names(f"queues/{far.vhost}"))


def test_a_node_that_leaves_takes_over_the_buffer_queue_only_if_the_cluster_has_stopped(
    tmp_path, far
):
    def leave(node):
        leveret(node, "leave-cluster", "--yes")
        del node.settings["etcd"], node.settings["cluster_secret"]
        return closing(Side(node.start(), "v"))

    with Cluster(tmp_path) as cluster:
        with closing(Side(cluster.nodes[0], "v")) as near:
            near.define(far.uri, far.uri, src_exchange="amq.fanout")
            near.wait_until_running()
            runner = near.status()["node"]
        [former] = set(far.api.names(f"queues/{far.vhost}")) - {"q"}
        path = f"queues/{far.vhost}/{former}"
        [runner] = [node for node in cluster.nodes if node.name == runner]
        early, late = (node for node in cluster.nodes if node is not runner)
        for node in (early, late):
            wait_until(lambda node=node: Api.of(node).get("parameters/shovel"))
        early.stop()
        with leave(early) as near:
            wait_until(lambda: "is left to the cluster" in early.log())
            assert "amq.fanout" in [each["source"] for each in far.api.get(f"{path}/bindings")]
        for node in (early, late, runner):
            node.stop()
        wait_until(lambda: not far.api.get(path)["consumers"])
        publish(far.channel, "", *numbered(5), exchange="amq.fanout")
        with leave(late):
            assert far.take_bodies(5) == numbered(5)
            wait_until(lambda: former not in far.api.names(f"queues/{far.vhost}"))
