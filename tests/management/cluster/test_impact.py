"""Dry runs and outcomes in a cluster, and its views when nodes are lost."""

import pytest

from tests.cli.commands import Ctl
from tests.cluster.harness import Cluster
from tests.management.client import Api
from tests.management.impact.dry_runs import (
    DELAYING,
    HOUR_MS,
    confirm,
    dry_run,
    fill,
    length,
    notes,
    removed,
    totals,
)
from tests.support.waiting import wait_until

pytestmark = pytest.mark.leveret_only

V = "%2F"
QUORUM = {"x-queue-type": "quorum"}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """The last test ends two of its nodes."""
    with Cluster(tmp_path_factory.mktemp("impact"), lease=5, password_hashing="sha256") as cluster:
        yield cluster


@pytest.fixture
def api(cluster):
    api = Api.of(cluster.nodes[0])
    for name in api.names("queues"):
        api.delete(f"queues/{V}/{name}")
    return api


@pytest.mark.parametrize(
    ("method", "path", "body"),
    [
        ("DELETE", f"queues/{V}/q/contents", None),
        ("DELETE", f"queues/{V}/q", None),
        ("PUT", f"policies/{V}/p", {"pattern": "^q$", "definition": {"max-length": 0}}),
    ],
)
def test_another_nodes_queue_is_counted_there(api, method, path, body):
    fill(api, V, "q", 1, node="n2")
    shown = dry_run(api, method, path, body)
    assert shown["totals"]["messages"] == 1
    fill(api, V, "q", 2)
    refused = confirm(api, shown, method, path, body)
    assert (refused.status, length(api, V, "q")) == (409, 3)
    done = confirm(api, refused.json["impact"], method, path, body)
    assert done.json["totals"]["messages"] == 3
    assert wait_until(lambda: api.get("overview")["queue_totals"]["messages"] == 0)
    api.send("DELETE", f"policies/{V}/p")


def test_clients_of_other_nodes_are_seen(cluster, api):
    fill(api, V, "q", 2, node="n2", auto_delete=True)
    with cluster.nodes[2].connect() as connection:
        channel = connection.channel()
        channel.queue_declare("private", exclusive=True)
        channel.basic_get("q")
        assert api.get(f"queues/{V}/q")["diagnosis"][-1]["code"] == "held_without_consumer"
        (holder,) = api.get(f"queues/{V}/q/holders")
        assert (holder["via"], holder["channel_details"]["node"]) == ("get", "n3")
        channel.basic_consume("q", print)
        api.put("users/heir", password="secret", tags="administrator")
        shown = dry_run(api, "DELETE", "users/guest")
        assert removed(shown) == [("queue", "private"), ("queue", "q")]
        assert (shown["totals"]["messages"], shown["totals"]["connections"]) == (2, 1)


def test_a_duplicate_is_reported_from_another_node(api):
    fill(api, V, "q", 0, node="n2", arguments={"x-message-deduplication": True})
    body = {
        "routing_key": "q",
        "payload": "",
        "properties": {"headers": {"x-deduplication-header": "k"}},
    }
    answers = [api.post(f"exchanges/{V}/amq.default/publish?report=true", **body) for _ in range(2)]
    assert [answer["queues"][0]["outcome"] for answer in answers] == ["queued", "duplicate"]


def test_what_a_publish_pushed_out_is_reported_from_another_node(api):
    fill(api, V, "q", 1, node="n2", arguments={"x-max-length": 1})
    body = {"routing_key": "q", "payload": "", "properties": {}}
    answer = api.post(f"exchanges/{V}/amq.default/publish?report=true", **body)
    assert answer["queues"] == [{"name": "q", "outcome": "queued", "pushed_out": 1}]


def test_refusals_that_the_cluster_decides_have_their_codes(cluster, api):
    other = Api.of(cluster.nodes[1])
    other.put(f"exchanges/{V}/later", durable=True, **DELAYING)
    other.publish(V, "", exchange="later", headers={"x-delay": HOUR_MS})
    other.put("vhosts/kept", protected_from_deletion=True)
    other.put(f"exchanges/{V}/bound", durable=True)
    other.post(f"bindings/{V}/e/bound/e/amq.direct")
    for name in ("later", "bound"):
        assert api.send("DELETE", f"exchanges/{V}/{name}?if-unused=true").json["code"] == "in_use"
        api.delete(f"exchanges/{V}/{name}")
    assert api.send("DELETE", "vhosts/kept").json["code"] == "protected"


def test_sending_back_across_nodes_passes_a_full_target_and_can_be_asked_about(cluster, api):
    fill(api, V, "dead", 0, node="n2")
    to_dead = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead", "x-max-length": 2}
    for name in ("full", "open"):
        fill(api, V, name, 2, node="n3", arguments=to_dead)
        api.take(V, name, ackmode="reject_requeue_false")
    wait_until(lambda: length(api, V, "dead") == 4)
    fill(api, V, "full", 2)
    path = f"queues/{V}/dead/move"
    assert notes(dry_run(api, "POST", path, {})["notes"]) == [("may_duplicate",)]
    moved = api.post(path, id="back")
    assert (moved["moved"], moved["problem_code"], moved["blocked"]) == (2, "queue_full", ["full"])
    other = Api.of(cluster.nodes[2])
    assert other.get(f"{path}s/back") == other.post(path, id="back") == moved
    assert [length(api, V, name) for name in ("dead", "full", "open")] == [2, 2, 2]


def test_what_lost_nodes_held_is_unknown_and_never_zero(cluster, api):
    def seen(name):
        queue = api.get(f"queues/{V}/{name}?unknown=null")
        return (
            queue["state"],
            queue["messages"],
            [finding["code"] for finding in queue["diagnosis"]][:1],
        )

    fill(api, V, "alone", 5, node="n3")
    for node in ("n1", "n2"):
        fill(api, V, f"led-by-{node}", 0, node=node, arguments=QUORUM)
        wait_until(lambda: len(api.get(f"queues/{V}/led-by-{node}")["in_sync"]) == 3)  # noqa: B023
    away = {"ha-mode": "nodes", "ha-params": ["n2", "n3"]}
    api.put(f"policies/{V}/away", pattern="mirrored", definition=away)
    fill(api, V, "mirrored", 0, node="n2")
    wait_until(lambda: api.get(f"queues/{V}/mirrored")["in_sync"] == ["n2", "n3"])
    # etcd lists a queue's replicas a moment before its leader serves.
    wait_until(lambda: dry_run(api, "DELETE", f"vhosts/{V}")["totals"]["unknown"] == 0)
    before = dry_run(api, "DELETE", f"vhosts/{V}")
    assert (before["totals"]["messages"], before["totals"]["unknown"]) == (5, 0)

    cluster.nodes[2].kill()
    wait_until(lambda: seen("led-by-n1") == ("running", 0, ["unprotected"]))
    assert seen("alone") == ("down", None, ["home_down"])
    brief = api.get("queues?unknown=null&columns=messages_ready")
    assert [queue["messages_ready"] for queue in brief] == [None, 0, 0, 0]
    assert api.get(f"map/{V}?queue=alone&unknown=null")["nodes"][0]["messages"] is None
    assert api.get("overview")["queue_totals"]["queues_unknown"] == 1
    assert api.get(f"vhosts/{V}")["queues_unknown"] == 1
    ctl = Ctl("--data-dir", cluster.nodes[0].data_dir)
    assert ctl.rows("list_queues", "--offline") == [["alone", ""]]
    assert "queue 'alone': unknown" in ctl("delete_vhost", "--dry-run", "/")
    assert totals(dry_run(api, "DELETE", f"queues/{V}/alone/contents")) == {"unknown": 1}
    refused = confirm(api, before, "DELETE", f"vhosts/{V}")
    assert (refused.status, refused.json["impact"]["losses"][0]["messages"]) == (409, None)
    verdict = api.post(f"exchanges/{V}/amq.default/explain", routing_key="alone")
    assert verdict["obstacles"] == [{"queue": "alone", "code": "down"}]

    cluster.nodes[1].kill()
    wait_until(lambda: seen("led-by-n1")[::2] == ("minority", ["minority"]))
    assert seen("led-by-n2") == ("minority", None, ["minority"])
    assert seen("mirrored") == ("down", None, ["no_leader"])
