"""`leveret leave-cluster` makes a node a single broker, with its messages."""

import pika
import pytest

from tests.cluster.etcd import free_port
from tests.cluster.harness import Cluster
from tests.cluster.restore.commands import leveret, put, send, take_all
from tests.support.operator import Operator
from tests.support.waiting import wait_until

pytestmark = pytest.mark.leveret_only

LARGE = bytes(2 << 20)


def delay(node, body):
    with node.connect() as connection:
        channel = connection.channel()
        arguments = {"x-delayed-type": "fanout"}
        channel.exchange_declare("later", "x-delayed-message", durable=True, arguments=arguments)
        channel.queue_bind("orders", "later")
        channel.confirm_delivery()
        properties = pika.BasicProperties(delivery_mode=2, headers={"x-delay": 3_600_000})
        channel.basic_publish("later", "", body, properties)


def test_a_node_keeps_its_queues_and_replicas_and_can_found_a_new_cluster(tmp_path):
    with Cluster(tmp_path, size=2, lease=3) as cluster:
        staying, leaving = cluster.nodes
        put(staying, "orders", b"1", LARGE)
        put(staying, "theirs", b"not here", arguments={})
        put(leaving, "ours", b"own", arguments={})
        delay(staying, b"delayed")
        assert "locked" in leveret(leaving, "leave-cluster", "--yes", status=1)
        leveret(leaving, "backup", tmp_path / "backup")
        leaving.kill()

        assert "nothing was changed" in leveret(leaving, "leave-cluster", status=1)
        report = leveret(leaving, "leave-cluster", answer="yes\n")
        of_backup = leveret(leaving, "leave-cluster", "--yes", "--data-dir", tmp_path / "backup")

        assert "Its own queues stay: 1, with 1 message." in report
        assert "Its replicas become queues: 2, with 3 messages." in report
        assert "come empty, with their bindings: 1.\n  queue 'theirs' in vhost '/'" in report
        assert "stale" not in report
        assert "queue 'orders' in vhost '/' is stale, since it is from a backup" in of_backup
        assert "is sound" in leveret(leaving, "check")
        assert "only the first node of a cluster may bring data" in leaving.refusal()

        del leaving.settings["etcd"]
        leaving.start()
        send(leaving, "theirs", b"routed")
        send(leaving, "orders", b"2")
        assert take_all(leaving, "theirs") == [b"routed"]
        with leaving.connect() as connection:
            assert connection.channel().basic_get("orders")[0].redelivered
        leaving.kill()

        port = free_port(count=3)
        leaving.settings |= {"cluster_port": port, "cluster_seeds": f"127.0.0.1:{port}"}
        leaving.start()

        assert take_all(leaving, "orders") == [b"1", LARGE, b"2"]
        assert take_all(leaving, "ours") == [b"own"]

        def exchange():
            return Operator(leaving).request("GET", "exchanges/%2F/later")[1]

        wait_until(lambda: exchange().get("messages_delayed") == 1)
        assert take_all(staying, "theirs") == [b"not here"]
