"""etcd is restored from a snapshot, and nothing that was confirmed since is lost."""

import shutil

import pytest
from msgspec.structs import replace

from leveret.broker.records import decode_record, encode_record
from tests.cluster.clients import DELAYED, api_of, code_of
from tests.cluster.harness import Cluster
from tests.cluster.replicas import groups, wait_until_in_sync
from tests.cluster.restore.snapshots import Snapshot
from tests.management.health.outputs import conditions, expect, queues_of
from tests.support.messaging import HOUR_MS, QUORUM, depth, drain, numbered, publish
from tests.support.waiting import wait_until

pytestmark = pytest.mark.leveret_only
MIRRORED = {"x-ha-policy": "all"}
KINDS = {"classic": {}, "quorum": QUORUM, "mirrored": MIRRORED}
PREFIX = b"/leveret/default/"


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path, lease=3) as cluster:
        yield cluster


def start(cluster, nodes, is_declared):
    for node in nodes:
        node.variables["LEVERET_ETCD_RESTORED"] = str(is_declared).lower()
    cluster.start(*nodes)


def kill(*nodes):
    for node in nodes:
        node.freeze()
    for node in nodes:
        node.kill()


def declare_before(cluster, on):
    channel, api = on(cluster.nodes[1]), api_of(cluster.nodes[0])
    for kind, arguments in KINDS.items():
        channel.queue_declare(f"replaced {kind}", durable=True, arguments=arguments)
        channel.queue_declare(f"deleted {kind}", durable=True, arguments=arguments)
    channel.queue_declare("converted", durable=True)
    api.put("users/dismissed", password="secret", tags="")
    api.put("policies/%2F/short", pattern="^new", definition={"max-length": 1})
    api.put("vhosts/replaced")


def declare_after(cluster, on):
    """Change definitions, and return the queues bound to `shop`. Each has three messages."""
    channel, api = on(cluster.nodes[2]), api_of(cluster.nodes[2])
    api.delete("users/dismissed")
    api.delete("policies/%2F/short")
    api.delete("vhosts/replaced")
    api.put("policies/%2F/ha", pattern="^converted", definition={"ha-mode": "all"})
    channel.exchange_declare("shop", "fanout", durable=True)
    bound = ["converted"]
    for kind, arguments in KINDS.items():
        channel.queue_delete(f"deleted {kind}")
        channel.queue_delete(f"replaced {kind}")
        for name in (f"replaced {kind}", f"new {kind}"):
            channel.queue_declare(name, durable=True, arguments=arguments)
            bound.append(name)
    channel.queue_declare("new and empty", durable=True, arguments=QUORUM)
    for name in bound:
        channel.queue_bind(name, "shop")
    publish(channel, "", *numbered(3), exchange="shop", delivery_mode=2)
    channel.exchange_declare("later", durable=True, **DELAYED)
    publish(channel, "", b"waits", exchange="later", headers={"x-delay": HOUR_MS})
    for vhost in ("new", "replaced"):
        api.put(f"vhosts/{vhost}")
        api.put(f"permissions/{vhost}/guest", configure=".*", write=".*", read=".*")
        api.put(f"queues/{vhost}/orders", durable=True)
        api.publish(vhost, "orders", "kept", delivery_mode=2)
    wait_until(lambda: len(groups(cluster)) == 7)
    wait_until_in_sync(cluster)
    return bound


def assert_all_is_kept(cluster, on, bound):
    node, api = cluster.nodes[0], api_of(cluster.nodes[0])
    wait_until(lambda: len(groups(cluster)) == 7)
    wait_until_in_sync(cluster)
    channel = on.when_reached(node, "new classic")
    publish(channel, "", b"3", exchange="shop", delivery_mode=2)
    assert {name: drain(channel, name) for name in bound} == dict.fromkeys(bound, numbered(4))
    assert sorted(api.names("queues/%2F")) == sorted([*bound, "new and empty"])
    assert api.get("exchanges/%2F/later")["messages_delayed"] == 1
    assert api.names("users") == ["guest"]
    for vhost in ("new", "replaced"):
        assert [message["payload"] for message in api.take(vhost, "orders")] == ["kept"]


def test_running_nodes_keep_all_that_came_after_the_snapshot(cluster, on):
    declare_before(cluster, on)
    snapshot = Snapshot(cluster)
    cluster.nodes[1].stop()
    cluster.start(cluster.nodes[1])  # The snapshot has the lease of its earlier process.
    bound = declare_after(cluster, on)
    before = {key: group.epoch for key, group in groups(cluster).items()}

    snapshot.restore(bump=True)

    assert_all_is_kept(cluster, on, bound)
    assert all(group.epoch > before[key] for key, group in groups(cluster).items())
    assert code_of(lambda: on(cluster.nodes[1]).queue_delete("new quorum")) is None


def test_stopped_nodes_keep_all_that_came_after_the_snapshot(cluster, on):
    declare_before(cluster, on)
    snapshot = Snapshot(cluster)
    bound = declare_after(cluster, on)
    kill(*cluster.nodes)

    snapshot.restore(bump=False)
    start(cluster, cluster.nodes, is_declared=True)

    assert_all_is_kept(cluster, on, bound)


@pytest.mark.parametrize("bump", [True, False])
def test_a_former_leader_that_starts_first_overwrites_no_newer_replica(cluster, on, bump):
    old, *others = cluster.nodes
    channel = on(old)
    channel.queue_declare("mirrored", durable=True, arguments=MIRRORED)
    publish(channel, "mirrored", *numbered(10), delivery_mode=2)
    snapshot = Snapshot(cluster)
    old.kill()
    channel = on(others[0])
    publish(channel, "mirrored", *numbered(110)[10:], delivery_mode=2)
    for name in ("unheard of", "declared twice"):
        channel.queue_declare(name, durable=True, arguments=MIRRORED if bump else {})
        publish(channel, name, b"earlier", delivery_mode=2)
    kill(*others)

    snapshot.restore(bump)
    start(cluster, [old], is_declared=not bump)
    wait_until(lambda: cluster.live() == [old.name])
    channel = on(old)
    channel.queue_declare("declared twice", durable=True)
    publish(channel, "declared twice", b"later", delivery_mode=2)
    assert cluster.groups()["mirrored"].leader == ""
    finding = api_of(old).get("queues/%2F/mirrored")["diagnosis"][0]
    assert (finding["code"], finding["parameters"]) == ("etcd_restored", {"nodes": "n2, n3"})
    assert "mirrored" in queues_of(expect(old, "etcd_restored"))
    start(cluster, others, is_declared=not bump)

    channel = on.when_reached(old, "unheard of")
    assert drain(channel, "mirrored") == numbered(110)
    assert drain(channel, "unheard of") == [b"earlier"]
    assert drain(channel, "declared twice") == [b"later"]
    (renamed,) = wait_until(lambda: [n for n in api_of(old).names("queues") if ".recovered-" in n])
    assert renamed.startswith("declared twice.")
    wait_until(lambda: renamed in queues_of(conditions(old, "").get("queues_recovered")))
    assert drain(channel, renamed) == [b"earlier"]


def test_nodes_that_joined_since_stay_and_a_withdrawn_order_is_not_obeyed(tmp_path, on):
    with Cluster(tmp_path, size=2, lease=3) as cluster:
        first, forgotten = cluster.nodes
        channel = on(forgotten)
        channel.queue_declare("returned", durable=True)
        publish(channel, "returned", b"kept", delivery_mode=2)
        forgotten.stop()
        wait_until(lambda: api_of(first).status("DELETE", "nodes/n2") == 204)
        snapshot = Snapshot(cluster)
        orders = PREFIX + b"drop/n2/"
        cluster.etcd.ask("kv/deleterange", key=orders, range_end=orders + b"\xff")
        cluster.start(forgotten, cluster.add())

        snapshot.restore(bump=True)

        wait_until(lambda: cluster.live() == ["n1", "n2", "n3"])
        on.when_reached(forgotten, "returned").queue_declare("after it has reloaded", durable=True)
        assert drain(on.when_reached(first, "returned"), "returned") == [b"kept"]


def test_keys_that_vanish_or_go_back_delete_no_message(cluster, on):
    etcd, api = cluster.etcd, api_of(cluster.nodes[0])
    channel = on(cluster.nodes[1])
    channel.exchange_declare("shop", "fanout", durable=True)
    channel.exchange_declare("later", durable=True, **DELAYED)
    for kind, arguments in KINDS.items():
        channel.queue_declare(kind, durable=True, arguments=arguments)
        channel.queue_bind(kind, "shop")
    publish(channel, "", b"0", exchange="shop", delivery_mode=2)
    publish(channel, "", b"waits", exchange="later", headers={"x-delay": HOUR_MS})
    kinds = [PREFIX + kind for kind in (b"vhost/", b"perm/", b"q/", b"ex/", b"bind/", b"state/")]
    ranges = [{"key": kind, "range_end": kind + b"\xff"} for kind in kinds]

    etcd.ask("kv/txn", success=[{"request_delete_range": keys} for keys in ranges])

    wait_until(lambda: len(groups(cluster)) == len(etcd.values("/leveret/default/bind/")) == 3)
    wait_until_in_sync(cluster)
    states = etcd.values("/leveret/default/state/")
    cluster.nodes[1].stop()
    cluster.start(cluster.nodes[1])
    channel = on.when_reached(cluster.nodes[0], "classic")
    publish(channel, "", b"1", exchange="shop", delivery_mode=2)
    latest = groups(cluster)
    for key, value in states.items():
        etcd.ask("kv/put", key=PREFIX + b"state/" + key.encode(), value=value)

    wait_until(
        lambda: all(group.epoch >= latest[key].epoch for key, group in groups(cluster).items())
    )
    wait_until_in_sync(cluster)
    assert [depth(channel, kind) for kind in KINDS] == [2, 2, 2]
    assert api.get("exchanges/%2F/later")["messages_delayed"] == 1

    later = decode_record(etcd.values()["ex/%2F/later"])
    etcd.ask("kv/put", key=PREFIX + b"ex/%2F/later", value=encode_record(replace(later, id=1)))
    renamed = f"later.recovered-{later.id:x}"
    wait_until(lambda: f"ex/%2F/{renamed}" in etcd.values())
    wait_until(lambda: api.get(f"exchanges/%2F/{renamed}").get("messages_delayed") == 1)


def test_a_drop_order_written_by_release_0_1_deletes_a_queue(cluster, on):
    channel = on(cluster.nodes[0])
    for kind, arguments in KINDS.items():
        channel.queue_declare(kind, durable=True, arguments=arguments)
        publish(channel, kind, b"0", delivery_mode=2)
    queues = [decode_record(value) for value in cluster.etcd.values("/leveret/default/q/").values()]
    deletions = [{"key": PREFIX + b"q/%%2F/%s" % queue.name.encode()} for queue in queues]
    deletions += [{"key": PREFIX + b"state/%%2F/%x" % queue.id} for queue in queues]
    orders = [
        {"key": PREFIX + f"drop/{node.name}/{queue.id:x}".encode()}
        for queue in queues
        for node in cluster.nodes
    ]
    cluster.nodes[2].kill()

    cluster.etcd.ask(
        "kv/txn",
        success=[{"request_delete_range": key} for key in deletions]
        + [{"request_put": key} for key in orders],
    )

    cluster.start(cluster.nodes[2])
    wait_until(lambda: not cluster.etcd.values("/leveret/default/drop/"))
    assert [api_of(node).names("queues") for node in cluster.nodes] == [[], [], []]


def test_a_plain_copy_of_a_data_directory_is_known_as_a_backup(tmp_path, on):
    with Cluster(tmp_path, size=2, lease=3) as cluster:
        copied, other = cluster.nodes
        on(copied).queue_declare("mirrored", durable=True, arguments=MIRRORED)
        copied.stop()
        shutil.copytree(copied.data_dir, tmp_path / "copy")
        copied.start()
        wait_until_in_sync(cluster, 2)
        publish(on(other), "mirrored", b"confirmed", delivery_mode=2)
        kill(copied, other)
        shutil.rmtree(copied.data_dir)
        (tmp_path / "copy").rename(copied.data_dir)

        copied.start()
        wait_until(lambda: cluster.live() == [copied.name])
        on(copied).queue_declare("after it might have claimed", durable=True)
        other.start()

        assert drain(on(other), "mirrored") == [b"confirmed"]


def test_other_programs_writes_and_a_compaction_are_not_taken_for_a_restore(cluster, on):
    channel = on(cluster.nodes[0])
    channel.queue_declare("quorum", durable=True, arguments=QUORUM)
    for _ in range(100):
        cluster.etcd.ask("kv/put", key=b"another program's")
    cluster.etcd.compact()

    cluster.etcd.stop()
    cluster.etcd.start()

    channel.queue_declare("after all have read the keys again", durable=True)
    assert "gap" not in cluster.etcd.values()
