"""Filling replicas, checking them and repairing them, on real nodes."""

import os
import re
from pathlib import Path

import pytest

from tests.cluster.harness import Cluster
from tests.cluster.replicas import all_running, groups, wait_until_in_sync
from tests.management.client import Api
from tests.storage.repair.steps import check_in_process, repair
from tests.support.files import flip, spoil_row
from tests.support.messaging import QUORUM, drain, publish
from tests.support.running import MIB
from tests.support.waiting import wait_until

pytestmark = pytest.mark.leveret_only


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("storage"), lease=30) as cluster:
        yield cluster


def pair(cluster, queue):
    definition = {"ha-mode": "nodes", "ha-params": ["n1", "n2"]}
    Api(cluster.nodes[2].http_url).put(
        f"policies/%2F/{queue}", pattern=f"^{queue}$", definition=definition
    )


def send(node, queue, *bodies, delivery_mode=2):
    with node.connect() as connection:
        channel = connection.channel()
        channel.queue_declare(queue, durable=True)
        channel.confirm_delivery()
        publish(channel, queue, *bodies, delivery_mode=delivery_mode)


def drain_at_the_follower(cluster, *queues):
    leader, follower, _ = cluster.nodes
    wait_until_in_sync(cluster, 2)
    leader.kill()
    with follower.connect() as connection:
        channel = connection.channel()
        found = [drain(channel, queue) for queue in queues]
        for queue in queues:
            channel.queue_delete(queue)
        return found


def replicas_on(cluster, node):
    in_sync = [replica for group in groups(cluster).values() for replica in group.in_sync.items()]
    return {replica_id for replica_id, where in in_sync if where == node.name}


def test_large_and_transient_messages_reach_a_new_replica_and_a_returning_one(cluster):
    leader, follower, _ = all_running(cluster)
    bodies = [b"small", *[bytes([number]) * (3 * MIB) for number in range(6)]]
    send(leader, "large", *bodies[:2], delivery_mode=1)
    pair(cluster, "large")
    wait_until_in_sync(cluster, 2)
    send(leader, "large", bodies[2])
    replicas = replicas_on(cluster, follower)
    follower.kill()
    send(leader, "large", *bodies[3:])
    follower.start()
    wait_until_in_sync(cluster, 2)
    assert replicas_on(cluster, follower) == replicas
    assert drain_at_the_follower(cluster, "large") == [bodies]
    wait_until(lambda: not any((follower.data_dir / "bodies").iterdir()))


def test_a_repair_retires_the_damaged_replicas_and_their_node_replaces_them(cluster):
    leader, follower, _ = all_running(cluster)
    for queue in ("hurt", "whole"):
        pair(cluster, queue)
        send(leader, queue, f"<{queue}>".encode())
    wait_until_in_sync(cluster, 2)
    before = replicas_on(cluster, follower)
    follower.stop()
    assert check_in_process(follower.data_dir).text.endswith("sound: 2 messages in 2 queues.")

    flip(follower.data_dir / "segments", b"<hurt>")
    output = repair(follower.data_dir)
    assert "replica of queue 'hurt' may be incomplete" in output
    assert "'whole'" not in output
    send(leader, "hurt", b"meanwhile")
    send(leader, "whole", b"meanwhile")
    follower.start()
    wait_until_in_sync(cluster, 2)
    after = replicas_on(cluster, follower)
    assert len(before & after) == 1

    follower.stop()
    (follower.data_dir / "damaged").rename(cluster.folder / "first repair")
    spoil_row(follower.data_dir, "definition/", b"permission")
    assert repair(follower.data_dir).count("it is retired") == 2
    follower.start()
    wait_until(lambda: len(replicas_on(cluster, follower) - after) == 2)
    assert "ANOTHER DATA DIRECTORY" not in follower.log()
    assert drain_at_the_follower(cluster, "hurt", "whole") == [
        [b"<hurt>", b"meanwhile"],
        [b"<whole>", b"meanwhile"],
    ]


def peak_memory(node):
    status = Path(f"/proc/{node.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) << 10


def test_a_message_is_in_memory_once_however_many_queues_take_it(cluster, on):
    leader, follower, _ = nodes = all_running(cluster)
    channel, queues = on(leader), [f"fanned-{number}" for number in range(60)]
    for queue in queues:
        channel.queue_declare(queue, durable=True, arguments=QUORUM)
        channel.queue_bind(queue, "amq.fanout")
    before, peaks = groups(cluster), [peak_memory(node) for node in nodes]
    bodies = [os.urandom(size) for size in (1_000_000, 3 * MIB, 1000)]

    publish(channel, "", *bodies, exchange="amq.fanout")

    growth = [peak_memory(node) - peak for node, peak in zip(nodes, peaks, strict=True)]
    assert max(growth) < 50 * MIB
    assert groups(cluster) == before
    leader.kill()
    channel = on(follower)
    assert [drain(channel, queue) for queue in queues[::20]] == [bodies] * 3
    for queue in queues:
        channel.queue_delete(queue)
