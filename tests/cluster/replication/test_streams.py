"""Streams on a real cluster, through pika and STOMP: placement, failover, founding and leaving."""

from contextlib import closing

import pika
import pytest

from tests.cluster.clients import api_of, durable
from tests.cluster.harness import Cluster
from tests.cluster.restore.commands import leveret
from tests.protocols.stomp.client import Stomp, port_of
from tests.support.messaging import Inbox, depth, numbered, publish
from tests.support.process import BrokerProcess
from tests.support.waiting import wait_until

pytestmark = pytest.mark.leveret_only

STREAM = {"x-queue-type": "stream"}
GROUP = {"single_active_consumer": True, "stream_consumer_name": "billing"}
LARGE = bytes(range(256)) * 8192  # It is kept in a file.


def reader(channel, stream, **arguments):
    channel.basic_qos(prefetch_count=10_000)
    named = {f"x-{name.replace('_', '-')}": value for name, value in arguments.items()}
    return Inbox(channel, stream, arguments={"x-stream-offset": "first"} | named)


def offsets_and_bodies(inbox, count):
    return [(each.headers["x-stream-offset"], each.body) for each in inbox.wait_for(count)]


def test_a_stream_is_read_on_every_node_through_a_failover(tmp_path, on):
    with Cluster(tmp_path, lease=3, stomp_port=0) as cluster:
        first, *others = cluster.nodes
        everywhere = durable(on(first), STREAM)
        stream = durable(on(first), STREAM | {"x-initial-cluster-size": 2})
        assert len(cluster.groups()[everywhere].in_sync) == 3
        group = cluster.groups()[stream]
        assert (group.leader, len(group.nodes), group.minimum) == (first.name, 2, 2)
        follower, outsider = sorted(others, key=lambda node: node.name not in group.nodes)
        inboxes = [reader(on(node), stream) for node in (follower, outsider)]
        bodies = [*numbered(5), LARGE]
        publish(on(outsider), stream, *bodies)
        for inbox in inboxes:
            assert offsets_and_bodies(inbox, 6) == list(enumerate(bodies))

        with closing(Stomp(port_of(outsider))) as stomp:
            options = {"ack": "client", "prefetch_count": 1, "x_stream_offset": "offset=4"}
            stomp.log_in().subscribe(f"/amq/queue/{stream}", **options)
            assert stomp.message().body == b"4"

        publish(on(outsider), everywhere, b"acked", b"unacked")
        active = reader(on(first), everywhere, **GROUP)
        active.channel.basic_ack(active.wait_for(2)[0].tag)
        standby = reader(on(outsider), everywhere, **GROUP)
        path = f"queues/quorum/%2F/{stream}/replicas/add"
        api_of(follower).post(path, node=outsider.name)
        wait_until(lambda: len(cluster.groups()[stream].in_sync) == 3)
        flood = on.flood(outsider, stream)
        flood.wait_for(flood.confirmed)
        first.kill()
        flood.wait_for(flood.confirmed)
        flood.stop()

        assert offsets_and_bodies(standby, 1) == [(1, b"unacked")]
        count = depth(on(follower), stream)
        first.start()
        inboxes.append(reader(on(first), stream))
        seen, *seen_elsewhere = [offsets_and_bodies(inbox, count) for inbox in inboxes]
        assert seen_elsewhere == [seen, seen]
        assert [offset for offset, _ in seen] == list(range(count))
        assert not flood.nacked
        assert {int(body) for _, body in seen[6:]} == set(flood.confirmed)


def test_a_single_broker_brings_its_streams_into_a_cluster_and_a_node_takes_them_out(tmp_path, on):
    with Cluster(tmp_path, size=0, lease=3) as cluster:
        founder, joiner = cluster.add(), cluster.add()
        etcd = founder.settings.pop("etcd")
        founder.start()
        channel = on(founder)
        stream = durable(channel, STREAM)
        publish(channel, stream, b"gone")
        channel.queue_purge(stream)
        publish(channel, stream, b"alone", LARGE)
        founder.kill()

        founder.settings["etcd"] = etcd
        founder.start()
        joiner.start()
        wait_until(lambda: cluster.groups()[stream].minimum == 2)
        publish(on(joiner), stream, b"together")
        joiner.kill()

        report = leveret(joiner, "leave-cluster", "--yes")
        assert "Its replicas become queues: 1, with 3 messages." in report
        assert "is sound" in leveret(joiner, "check")
        del joiner.settings["etcd"]
        joiner.start()
        publish(on(joiner), stream, b"alone again")
        bodies = [b"alone", LARGE, b"together", b"alone again"]
        assert offsets_and_bodies(reader(on(joiner), stream), 4) == list(enumerate(bodies, 1))


def test_a_shovel_skips_nothing_of_a_remote_stream_as_its_broker_founds_and_leaves(tmp_path, on):
    with (
        Cluster(tmp_path, size=0, lease=3) as cluster,
        BrokerProcess(tmp_path / "remote") as remote,
        pika.BlockingConnection(pika.URLParameters(remote.url)) as connection,
    ):
        node, channel = cluster.add(), connection.channel()
        channel.confirm_delivery()
        source, copy = durable(channel, STREAM), durable(channel, STREAM)
        etcd = node.settings.pop("etcd")
        node.start()
        shovel = {"src-uri": remote.url, "src-queue": source}
        shovel |= {"dest-uri": remote.url, "dest-queue": copy}
        api_of(node).put("parameters/shovel/%2F/copy", value=shovel)
        wait_until(lambda: channel.queue_declare(source, True).method.consumer_count)
        copied = reader(connection.channel(), copy)

        def restart_with(body):
            publish(channel, source, body)
            node.start()
            while copied.wait_for(len(copied.messages) + 1)[-1].body != body:
                pass  # A kill may make it repeat the one before.

        node.kill()
        node.settings["etcd"] = etcd
        restart_with(b"while founding")
        node.kill()
        leveret(node, "leave-cluster", "--yes")
        del node.settings["etcd"]
        restart_with(b"while leaving")
