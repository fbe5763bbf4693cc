"""In a cluster an act is recorded once, with its node's counts, and outlives that node."""

import shutil
import socket
from collections import defaultdict
from urllib.parse import urlsplit

import pika
import pytest

from tests.cluster.harness import Cluster
from tests.management.audit.searching import counts, entries, only
from tests.management.audit.test_every_change import DELAYED, IN_A_CLUSTER
from tests.management.client import Api
from tests.support.waiting import wait_until

QUORUM = {"x-queue-type": "quorum"}
LATER = {"headers": {"x-deliver-after": 3_600_000}}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(
        tmp_path_factory.mktemp("audit"), password_hashing="sha256", stomp_port=0
    ) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def apis(cluster):
    return [Api.of(node) for node in cluster.nodes]


def fill(api, queue, count, vhost="%2F", **body):
    api.put(f"queues/{vhost}/{queue}", **{"durable": True} | body)
    for _ in range(count):
        api.publish(vhost, queue)


@pytest.mark.parametrize(
    ("name", "body"),
    [("durable", {}), ("transient", {"durable": False}), ("quorum", {"arguments": QUORUM})],
)
def test_the_node_of_a_queue_counts_what_a_client_of_another_node_removes(
    cluster, apis, name, body
):
    fill(apis[1], name, 2, **body)
    with cluster.nodes[0].connect() as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        channel.queue_bind(name, "amq.direct")
        channel.queue_purge(name)
        for properties in [{}] * 3 + [LATER]:
            channel.basic_publish("", name, b"", pika.BasicProperties(**properties))
        channel.basic_get(name)
        channel.queue_delete(name)

    deleted, purged, bound, created = entries(apis[2], name=name)
    assert (created["action"], bound["action"]) == ("queue.created", "binding.created")
    assert (purged["messages"], counts(deleted)) == (2, (4, 2, 1, 1))
    for entry in (purged, deleted):
        assert (entry["user"], entry["via"], entry["node"]) == ("guest", "AMQP 0-9-1", "n2")
    line = f"queue.deleted vhost=/ name={name} "
    assert [node.log().count(line) for node in cluster.nodes] == [0, 1, 0]


def test_a_stomp_client_is_named_when_it_deletes_the_queue_of_another_node(cluster, apis):
    fill(apis[1], "inbox", 0)
    subscription = "id:1\ndurable:true\nauto-delete:false\nx-queue-name:inbox\n"
    frames = [
        "CONNECT\nlogin:guest\npasscode:guest\n",
        f"SUBSCRIBE\ndestination:/topic/news\n{subscription}",
        f"UNSUBSCRIBE\n{subscription}",
    ]
    port = urlsplit(cluster.nodes[0].listener("stomp")).port
    with socket.create_connection(("127.0.0.1", port)) as client:
        client.sendall("".join(f"{frame}\n\0" for frame in frames).encode())
        entry = only(apis[2], action="queue.deleted", name="inbox")
    assert (entry["user"], entry["via"], entry["node"]) == ("guest", "STOMP 1.0", "n2")


def test_exchanges_are_recorded_once(apis):
    apis[1].put("exchanges/%2F/later", **DELAYED)
    apis[1].publish("%2F", "", exchange="later", headers={"x-delay": 3_600_000})
    apis[0].delete("exchanges/%2F/later")
    assert only(apis[2], action="exchange.deleted", name="later")["messages"] == 1

    apis[0].put("exchanges/%2F/passing", type="direct", auto_delete=True)
    apis[1].post("bindings/%2F/e/passing/e/amq.direct", routing_key="key")
    apis[2].delete("bindings/%2F/e/passing/e/amq.direct/key")
    assert "last binding" in only(apis[0], action="exchange.deleted", name="passing")["reason"]


def test_every_node_counts_its_part_of_a_deleted_vhost(apis):
    apis[0].put("vhosts/shop")
    for number, api in enumerate(apis):
        fill(api, f"q{number}", number + 1, "shop")
    fill(apis[2], "replicated", 4, "shop", arguments=QUORUM)
    apis[0].delete("vhosts/shop")

    assert only(apis[1], action="vhost.deleted")["messages"] == 10
    wait_until(lambda: len(entries(apis[1], vhost="shop", action="queue.deleted")) >= 4)
    found = entries(apis[1], vhost="shop", action="queue.deleted")
    assert sorted((entry["name"], entry["messages"], entry["user"]) for entry in found) == [
        ("q0", 1, "guest"),
        ("q1", 2, "guest"),
        ("q2", 3, "guest"),
        ("replicated", 4, "guest"),
    ]


def test_changes_of_replicas_are_recorded(apis):
    api = apis[0]
    api.put("policies/%2F/it", pattern="^it$", definition={"ha-mode": "all"})
    fill(api, "it", 0, arguments=QUORUM)
    api.put("exchanges/%2F/it", durable=True, **DELAYED)
    values = defaultdict(lambda: "it", vhost="%2F", node="n3")
    for number, (route, action) in enumerate(list(IN_A_CLUSTER.items())[:-1]):
        method, path = route.split()
        body = {"node": "n2" if "promote" in path else "n3"}
        request = method, path.format_map(values), body, {"User-Agent": f"step-{number}-"}
        wait_until(lambda request=request: api.status(*request) < 300)
        assert only(api, search=f"step-{number}-")["action"] == action


def test_an_act_outlives_its_node_and_the_answer_says_that_a_node_is_missing(cluster, apis):
    fill(apis[2], "deleted", 2)
    fill(apis[2], "stranded", 1)
    fill(apis[2], "passing", 1, durable=False)
    apis[2].delete("queues/%2F/deleted")
    only(apis[0], action="queue.deleted", name="deleted", scope="node")
    cluster.nodes[2].stop()
    shutil.rmtree(cluster.nodes[2].data_dir)

    page = apis[0].get("audit?action=queue.deleted&name=deleted")
    assert [(entry["node"], entry["messages"]) for entry in page["items"]] == [("n3", 2)]
    assert not page["complete"]
    assert "node 'n3' did not answer" in page["gaps"][0]
    assert "'n3' has stopped" in only(apis[1], action="queue.lost", name="passing")["reason"]

    wait_until(lambda: apis[0].status("DELETE", "nodes/n3") == 204)
    assert only(apis[1], action=IN_A_CLUSTER["DELETE /api/nodes/{node}"])["name"] == "n3"
    stranded = only(apis[1], action="queue.deleted", name="stranded")
    assert (stranded["user"], stranded["messages"]) == ("guest", None)
    assert apis[1].get("audit")["complete"]
