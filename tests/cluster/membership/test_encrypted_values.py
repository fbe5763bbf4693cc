"""etcd shows no secret to whoever reads it, and gives no right to whoever writes to it."""

import base64
import json
from urllib.error import HTTPError

import pytest
from msgspec.structs import replace

from leveret.broker.records import UserRecord, decode_record, encode_record
from tests.cluster.clients import api_of
from tests.cluster.harness import Cluster
from tests.cluster.membership.plain_keys import (
    ANN_HASH,
    PREFIX,
    SHOVEL_PASSWORD,
    define,
    kept_keys,
    put_keys,
)
from tests.cluster.restore.snapshots import Snapshot
from tests.support.waiting import wait_until

pytestmark = pytest.mark.leveret_only

PROTECTED = ("user/", "perm/", "topicperm/", "param/", "policy/", "bind/")
UPGRADED = "in etcd are encrypted from now on"
NEW_SECRET = "another secret, as long as the first"


def intruder(name="eve"):
    ann = decode_record(kept_keys()["user/ann"])
    assert isinstance(ann, UserRecord)
    return {f"user/{name}": encode_record(replace(ann, name=name, id=ann.id + 1))}


def can_log_in(node, name, password="ann's password"):
    return api_of(node).as_user(name, password).status("GET", "whoami") == 200


def definitions(node):
    exported = api_of(node).get("definitions")
    kinds = "users", "permissions", "topic_permissions", "policies", "parameters", "bindings"
    return {
        kind: sorted(json.dumps(item, sort_keys=True) for item in exported[kind]) for kind in kinds
    }


def plain_keys(etcd):
    """Return the keys whose values should be encrypted, but are plain MessagePack."""
    values = etcd.values().items()
    return [key for key, value in values if key.startswith(PROTECTED) and 0x80 <= value[0] <= 0x8F]


def history(etcd):
    """Return every value of every revision that etcd has not compacted."""
    values, span = set(), {"key": PREFIX.encode(), "range_end": PREFIX.encode() + b"\xff"}
    for revision in range(1, etcd.revision() + 1):
        try:
            found = etcd.ask("kv/range", revision=revision, **span).get("kvs", [])
        except HTTPError as error:
            with error:
                if b"compacted" not in error.read():
                    raise
        else:
            values.update(base64.b64decode(kv.get("value", "")) for kv in found)
    return b"".join(values)


def shows_no_secret(etcd):
    values = history(etcd)
    return ANN_HASH.encode() not in values and SHOVEL_PASSWORD.encode() not in values


def delete_key(etcd, key):
    etcd.ask("kv/deleterange", key=(PREFIX + key).encode())


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster"), size=2) as cluster:
        define(api_of(cluster.nodes[0]))
        yield cluster


def tamper(cluster, key, value):
    """Write a value, and wait until every node has rejected it and it is gone from etcd."""
    before = [node.log().count(repr(key)) for node in cluster.nodes]
    put_keys(cluster.etcd, {key: value})
    for node, times in zip(cluster.nodes, before, strict=True):
        node.wait_for_log(repr(key), times + 1)
    wait_until(lambda: cluster.etcd.values().get(key) != value)


def test_a_new_cluster_writes_no_secret_to_etcd(running):
    assert all(any(key.startswith(kind) for key in running.etcd.values()) for kind in PROTECTED)
    assert plain_keys(running.etcd) == []
    assert shows_no_secret(running.etcd)
    assert can_log_in(running.nodes[1], "ann")


@pytest.mark.parametrize("forgery", ["plain", "another key's", "empty", "cut short"])
def test_a_user_written_to_etcd_is_rejected_and_its_name_stays_free(running, forgery):
    anns = running.etcd.values()["user/ann"]
    value = {"plain": intruder()["user/eve"], "another key's": anns, "empty": b""}.get(
        forgery, anns[:15]
    )
    tamper(running, "user/eve", value)
    assert not any(can_log_in(node, "eve") for node in running.nodes)
    api_of(running.nodes[0]).put("users/eve", password="hers", tags="management")
    assert can_log_in(running.nodes[1], "eve", "hers")
    assert api_of(running.nodes[0]).status("DELETE", "users/eve") == 204


def test_an_altered_value_of_any_kind_is_repaired(running):
    before = definitions(running.nodes[0])
    for key, value in running.etcd.values().items():
        if key.startswith(PROTECTED):
            tamper(running, key, value[:-1] + bytes([value[-1] ^ 1]))
            assert key in running.etcd.values()
    assert [definitions(node) for node in running.nodes] == [before, before]


def test_a_former_value_brings_back_neither_a_password_nor_a_deleted_user(running):
    api = api_of(running.nodes[0])
    api.put("users/bob", password="first", tags="management")
    first = running.etcd.values()["user/bob"]
    api.put("users/bob", password="second", tags="management")
    tamper(running, "user/bob", first)
    assert all(can_log_in(node, "bob", "second") for node in running.nodes)
    assert api.status("DELETE", "users/bob") == 204
    tamper(running, "user/bob", first)
    assert not any(can_log_in(node, "bob", "first") for node in running.nodes)


def test_plain_keys_are_encrypted_once_all_members_run_and_no_write_undoes_that(tmp_path):
    with Cluster(tmp_path, size=0) as cluster:
        etcd, n1, n2 = cluster.etcd, cluster.add(), cluster.add()
        put_keys(etcd, kept_keys())
        n1.start().wait_for_log("unencrypted in etcd until every member")
        api_of(n1).put("users/bob", password="his", tags="management")
        assert decode_record(etcd.values()["user/bob"]).name == "bob"  # n2 may run release 0.1.
        assert can_log_in(n1, "ann")
        before = definitions(n1)
        assert all(before.values())

        n2.start()
        n1.wait_for_log(UPGRADED)
        assert plain_keys(etcd) == []
        assert shows_no_secret(etcd)
        assert definitions(n1) == definitions(n2) == before

        # As a snapshot from before the upgrade has them, with a user more.
        former = {key: value for key, value in kept_keys().items() if not key.startswith("node/")}
        put_keys(etcd, former | intruder())
        wait_until(lambda: (n1.log() + n2.log()).count(UPGRADED) == 2)
        assert definitions(n1) == definitions(n2) == before

        n1.stop()
        n2.stop()
        put_keys(etcd, former | intruder() | intruder("guest"))
        times = n2.log().count(UPGRADED)
        n2.start().wait_for_log(UPGRADED, times + 1)
        assert definitions(n2) == before
        assert plain_keys(etcd) == []
        assert "user/eve" not in etcd.values()


def test_a_snapshot_from_before_the_upgrade_is_encrypted_again_by_running_nodes(tmp_path):
    with Cluster(tmp_path, size=0) as cluster:
        etcd, n1, n2 = cluster.etcd, cluster.add(), cluster.add()
        put_keys(etcd, kept_keys())
        n1.start()
        snapshot = Snapshot(cluster)
        n2.start()
        n1.wait_for_log(UPGRADED)
        assert api_of(n1).status("DELETE", "users/ann") == 204
        api_of(n1).put("users/bob", password="his", tags="management")
        before = definitions(n1)

        snapshot.restore(bump=True)
        wait_until(lambda: (n1.log() + n2.log()).count(UPGRADED) == 2)
        assert plain_keys(etcd) == []
        assert shows_no_secret(etcd)
        assert [key for key in etcd.values() if key.startswith("user/")] == [
            "user/bob",
            "user/guest",
        ]
        assert definitions(n1) == definitions(n2) == before


def test_the_secret_is_changed_by_a_node_that_has_seen_every_value(tmp_path):
    with Cluster(tmp_path, size=2, etcd_wait_seconds=1) as cluster:
        etcd, (n1, n2) = cluster.etcd, cluster.nodes
        n2.stop()
        define(api_of(n1))
        before, anns = definitions(n1), etcd.values()["user/ann"]
        n1.stop()
        delete_key(etcd, "secret")
        for node in cluster.nodes:
            node.settings["cluster_secret"] = NEW_SECRET

        revision = etcd.revision()
        assert "first start the node that stopped last" in n2.refusal()
        assert etcd.revision() == revision
        n1.start()
        n2.start()
        assert definitions(n1) == definitions(n2) == before
        assert can_log_in(n2, "ann")
        assert anns not in history(etcd)
        assert "Rejected" not in n1.log() + n2.log()


def test_an_empty_node_adopts_no_plain_user_when_the_secrets_key_is_gone(tmp_path):
    with Cluster(tmp_path, size=0, etcd_wait_seconds=0) as cluster:
        put_keys(cluster.etcd, kept_keys() | intruder())
        delete_key(cluster.etcd, "secret")
        assert "cannot change the cluster's secret" in cluster.add().refusal()
