"""Behind a round-robin balancer, each request of one console session reaches another node."""

import hashlib

import pytest

from tests.cluster.harness import Cluster
from tests.management.client import Api
from tests.support.waiting import wait_until

pytestmark = pytest.mark.leveret_only

VALID, ENDED = [200] * 3, [401] * 3


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("balancer")
    with Cluster(folder, proxied=True, password_hashing="sha256") as cluster:
        yield cluster


def api_at(node):
    return Api(node.http_url)


def log_in(node, name="guest", password="guest"):
    token = api_at(node).as_user(name, password).post("token")["token"]
    return {"Authorization": f"Bearer {token}"}


def statuses(cluster, bearer):
    return [api_at(node).status("GET", "whoami", headers=bearer) for node in cluster.nodes]


def test_a_login_and_its_end_reach_every_node_at_once(cluster):
    first, second, third = cluster.nodes
    admin = api_at(third)
    endings = [
        lambda bearer: api_at(second).send("DELETE", "token", headers=bearer),
        lambda _: admin.put("users/ann", password="other", tags="management"),
        lambda _: admin.delete("users/ann"),
    ]
    for end in endings:
        admin.put("users/ann", password="secret", tags="management")
        record, bearer = admin.get("users/ann"), log_in(first, "ann", "secret")
        assert statuses(cluster, bearer) == VALID
        end(bearer)
        assert statuses(cluster, bearer) == ENDED
        admin.put("users/ann", **record)
        assert statuses(cluster, bearer) == ENDED


def test_a_login_has_its_users_new_tags_on_every_node(cluster):
    first, _, third = cluster.nodes
    admin = api_at(third)
    admin.put("users/cy", password="secret", tags="administrator")
    bearer = log_in(first, "cy", "secret")
    for tags, status in (("management", 401), ("administrator", 200)):
        admin.put("users/cy", **admin.get("users/cy") | {"tags": tags})
        for node in cluster.nodes:
            assert api_at(node).send("GET", "whoami", headers=bearer).json["tags"] == [tags]
            assert api_at(node).status("GET", "users", headers=bearer) == status


def test_the_session_that_changes_its_own_password_goes_on(cluster):
    first, second, _ = cluster.nodes
    api_at(first).put("users/bob", password="secret", tags="administrator")
    own, other = log_in(first, "bob", "secret"), log_in(first, "bob", "secret")
    body = {"password": "new", "tags": "administrator"}
    assert api_at(second).status("PUT", "users/bob", body, own) == 204
    assert (statuses(cluster, own), statuses(cluster, other)) == (VALID, ENDED)


def test_versions_dry_runs_and_moves_hold_on_every_node(cluster):
    apis = first, second, third = [api_at(node) for node in cluster.nodes]
    for name in ("from", "to"):
        first.put(f"queues/%2F/{name}", durable=True)
    first.put("exchanges/%2F/events", type="topic")
    first.put("policies/%2F/p", pattern="^none$", definition={"max-length": 1, "expires": 9000})
    first.publish("%2F", "from")
    for path in ("queues/%2F/to", "exchanges/%2F/events", "policies/%2F/p", "users/guest"):
        assert len({api.send("GET", path).headers["ETag"] for api in apis}) == 1, path

    moved = second.post("queues/%2F/from/move", destination="to", id="once")
    assert (moved["moved"], third.get("queues/%2F/from/moves/once")) == (1, moved)
    at_most = second.send("DELETE", "dry-run/queues/%2F/to").json["at_most"]
    first.publish("%2F", "to")
    assert third.status("DELETE", f"queues/%2F/to?at_most={at_most}") == 409


def test_a_node_that_restarts_knows_the_logins_and_logouts(cluster):
    first, second, _ = cluster.nodes
    kept, ended = log_in(first), log_in(first)
    first.kill()
    api_at(second).send("DELETE", "token", headers=ended)
    meanwhile = log_in(second)
    first.start()
    assert [statuses(cluster, each) for each in (kept, meanwhile, ended)] == [VALID, VALID, ENDED]


def test_a_node_that_was_cut_off_does_not_bring_a_login_back(cluster):
    first, second, third = cluster.nodes
    bearer = log_in(first)
    downs = second.log().count("Node 'n3' is down.")
    cluster.cut([third], [second])
    second.wait_for_log("Node 'n3' is down.", downs + 1)
    api_at(second).send("DELETE", "token", headers=bearer)
    assert statuses(cluster, bearer) == [401, 401, 200]
    cluster.heal()
    wait_until(lambda: statuses(cluster, bearer) == ENDED)


def test_etcd_neither_holds_logins_nor_is_needed_for_them(cluster):
    first, second, _ = cluster.nodes
    wait_until(lambda: statuses(cluster, log_in(first)) == VALID)
    token = log_in(first)["Authorization"].removeprefix("Bearer ").encode()
    stored = b"".join(cluster.etcd.values("/leveret/").values())
    assert token not in stored
    assert hashlib.sha256(token).digest() not in stored

    cluster.cut(cluster.nodes, [cluster.etcd])
    bearer = log_in(first)
    assert statuses(cluster, bearer) == VALID
    api_at(second).send("DELETE", "token", headers=bearer)
    assert statuses(cluster, bearer) == ENDED
    cluster.heal()
