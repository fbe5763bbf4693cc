"""When a node serves its clients and when it pauses, with real processes."""

import subprocess
import time
from contextlib import closing

import pytest
from pika import spec
from pika.exceptions import AMQPError

from tests.cluster.harness import Cluster
from tests.support.messaging import drain, get, publish, wait_on
from tests.support.running import LEVERET
from tests.support.waiting import DEADLINE_S, wait_until
from tests.support.wire import Wire

pytestmark = pytest.mark.leveret_only

LEASE = 3


def confirming(connection):
    channel = connection.channel()
    channel.confirm_delivery()
    return channel


def is_confirmed(node, queue, body):
    try:
        with node.connect() as connection:
            publish(confirming(connection), queue, body, mandatory=True)
    except AMQPError:
        return False
    return True


def test_messages_flow_without_etcd_and_a_node_that_died_just_before(tmp_path):
    with Cluster(tmp_path, lease=LEASE) as cluster:
        n1, n2, n3 = cluster.nodes
        with n1.connect() as at_owner, n2.connect() as elsewhere:
            consumer, publisher = at_owner.channel(), confirming(elsewhere)
            consumer.queue_declare("q", durable=True)
            cluster.etcd.stop()
            n3.kill()
            # A supervisor starts it again, and it waits for etcd.
            with subprocess.Popen(
                [*LEVERET, "serve"], env=n3._environment(), stderr=subprocess.PIPE, text=True
            ) as waiting:
                try:
                    assert any("Waiting up to 60 s for etcd" in line for line in waiting.stderr)
                    ends_at = time.monotonic() + 1.2 * LEASE
                    while time.monotonic() < ends_at:
                        publish(publisher, "q", b"flows", delivery_mode=2)
                        assert get(consumer, "q", auto_ack=True).body == b"flows"
                        time.sleep(0.05)
                finally:
                    waiting.terminate()
                assert waiting.wait(DEADLINE_S) == 0

            cluster.etcd.start()
            publisher.queue_declare("later", durable=True)
            assert drain(consumer, "later") == []
        wait_until(lambda: cluster.live() == ["n1", "n2"])


def test_a_node_that_thaws_confirms_nothing_by_its_old_bindings(tmp_path):
    with Cluster(tmp_path, size=2, lease=LEASE, proxied=True) as cluster:
        n1, n2 = cluster.nodes
        with n1.connect() as connection, closing(Wire(n2.url)) as stale:
            stale.handshake().open_channel().call(1, spec.Confirm.Select())
            n2.freeze()
            cluster.isolate(n2)
            channel = connection.channel()
            channel.queue_declare("q", durable=True)
            channel.queue_bind("q", "amq.direct", "q")
            stale.publish("q", exchange="amq.direct")
            n2.thaw()

            close = stale.read_method()
            assert (type(close), close.reply_code) == (spec.Connection.Close, 320)
            assert "node 'n2' is paused" in close.reply_text
            with pytest.raises(AMQPError, match="is paused"):
                n2.connect()

            cluster.heal()
            wait_until(lambda: is_confirmed(n2, "q", b"resumed"))
            assert get(channel, "q").body == b"resumed"
        assert "node_paused" not in n1.log()


def test_an_alarm_blocks_publishers_everywhere_and_ends_with_its_node(tmp_path):
    with Cluster(tmp_path, size=1, lease=3600) as cluster, cluster.nodes[0].connect() as connection:
        alarms, channel = [], connection.channel()
        connection.add_on_connection_blocked_callback(lambda _, f: alarms.append(f.method.reason))
        connection.add_on_connection_unblocked_callback(lambda *_: alarms.append(None))
        channel.queue_declare("q", durable=True)
        short = cluster.add(memory_alarm_bytes=1).start()
        wait_on(channel, lambda: alarms or publish(channel, "q", b""))
        short.kill()
        wait_on(channel, lambda: len(alarms) == 2)
        assert alarms == ["low on memory on node 'n2'", None]
        wait_until(lambda: cluster.live() == ["n1"])  # Long before its lease would have ended.
