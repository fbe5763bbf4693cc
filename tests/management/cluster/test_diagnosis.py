"""The diagnosis names a hung consumer, whatever its node, and leveretctl waits for replicas."""

from contextlib import ExitStack, closing
from datetime import UTC, datetime, timedelta

import pika
import pytest

from tests.cli.commands import LEVERETCTL, Ctl, running
from tests.cluster.harness import Cluster, closing_quietly
from tests.management.client import Api
from tests.protocols.mqtt.clients import Raw, dial
from tests.protocols.stomp.client import Stomp, port_of
from tests.support.waiting import DEADLINE_S, wait_until

pytestmark = pytest.mark.leveret_only


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    settings = {"password_hashing": "sha256", "mqtt_port": 0, "stomp_port": 0}
    with Cluster(tmp_path_factory.mktemp("diagnosis"), **settings) as cluster:
        yield cluster


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


class Worker:
    """An AMQP consumer with a prefetch of 1, which acknowledges only when told to."""

    def __init__(self, stack, node, queue, name):
        parameters = pika.URLParameters(node.url)
        parameters.client_properties = {"connection_name": name}
        connection = stack.enter_context(closing_quietly(pika.BlockingConnection(parameters)))
        self.channel, self._tags = connection.channel(), []
        self.channel.basic_qos(prefetch_count=1)
        self.channel.basic_consume(queue, self._on_message, consumer_tag=f"{name}-tag")

    def _on_message(self, _channel, delivery, *_):
        self._tags.append(delivery.delivery_tag)

    def finish_one(self):
        wait_until(lambda: self._tags, self.channel.connection.process_data_events)
        self.channel.basic_ack(self._tags.pop())


def test_a_hung_consumer_is_named_and_slow_ones_are_not(cluster, stack):
    """All cases share one wait, since a consumer counts as hung only after ten seconds."""
    owner, other, third = cluster.nodes
    api = Api.of(third)

    def declare(queue, **arguments):
        api.put(f"queues/%2F/{queue}", durable=True, node=owner.name, arguments=arguments)

    def beside_a_healthy_worker(queue, **properties):
        api.publish("%2F", queue, **properties)
        healthy = Worker(stack, owner, queue, "healthy")
        api.publish("%2F", queue)
        healthy.finish_one()

    def findings(queue):
        found = api.get(f"queues/%2F/{queue}")["diagnosis"]
        return {finding["code"]: finding["parameters"] for finding in found}

    for queue in ("slow", "scheduled", "local", "stomp"):
        declare(queue)
    declare("remote", **{"x-queue-type": "quorum"})
    for _ in range(2):
        Worker(stack, owner, "slow", "slow")
        api.publish("%2F", "slow")
    Worker(stack, other, "scheduled", "celery")
    tomorrow = datetime.now(UTC) + timedelta(days=1)
    beside_a_healthy_worker("scheduled", headers={"eta": tomorrow.isoformat()})

    local = Worker(stack, owner, "local", "billing-1")
    api.publish("%2F", "local")
    local.finish_one()
    beside_a_healthy_worker("local", headers={"eta": None})
    Worker(stack, other, "remote", "billing-2")
    beside_a_healthy_worker("remote")
    stomp = stack.enter_context(closing(Stomp(port_of(other)))).log_in()
    stomp.subscribe("/amq/queue/stomp", ack="client", prefetch_count=1)
    beside_a_healthy_worker("stomp")
    sensors = [stack.enter_context(closing(Raw(dial(node)))) for node in (owner, other)]
    for sensor, name in zip(sensors, ("awake", "asleep"), strict=True):
        sensor.connect(name, user="guest", password="guest").subscribe("$share/g/t")
    for _ in range(2):
        sensors[0].publish("t")
    sensors[0].receive()

    for queue, client, node in [
        ("local", "billing-1", owner),
        ("remote", "billing-2", other),
        ("stomp", "guest", other),
        ("mqtt-shared-g%2Ft", "asleep", None),  # An MQTT session may be served by any node.
    ]:
        wait_until(lambda queue=queue: list(findings(queue)) == ["consumer_hung"])
        hung = findings(queue)["consumer_hung"]
        (consumer,) = [
            consumer
            for consumer in api.get(f"queues/%2F/{queue}")["consumer_details"]
            if consumer["messages_unacknowledged"]
        ]
        channel = consumer["channel_details"]
        assert hung.pop("seconds") >= 10
        assert hung == {
            "consumer_tag": consumer["consumer_tag"],
            "client": client,
            "host": "127.0.0.1",
            "connection": channel["connection_name"],
            "node": node.name if node else channel["node"],
            "messages": 1,
        }
    assert "consumer_hung" not in findings("slow")
    assert list(findings("scheduled")) == ["not_acknowledging"]
    local.finish_one()
    assert wait_until(lambda: "consumer_hung" not in findings("local"))


def test_leveretctl_waits_until_a_node_can_be_spared(cluster):
    first, _, last = cluster.nodes
    ctl, api = Ctl("--data-dir", first.data_dir), Api.of(first)
    api.put("queues/%2F/jobs", durable=True, node=first.name, arguments={"x-queue-type": "quorum"})
    wait_until(lambda: len(api.get("queues/%2F/jobs")["in_sync"]) == 3)
    last.stop()
    wait_until(lambda: api.status("GET", "health/checks/node-is-quorum-critical") == 503)
    assert "would stop with this node" in ctl.failure(69, "await_online_quorum_plus_one", "-t", 1)
    assert "only 2 of 3" in ctl.failure(70, "await_online_nodes", 3, "-t", 1)
    assert "2 of 3" in ctl.failure(69, "has_reached_target_cluster_size")
    words = "await_online_quorum_plus_one", "--data-dir", first.data_dir
    with running(*LEVERETCTL, *words) as waiting:
        last.start()
        assert waiting.wait(DEADLINE_S) == 0
    ctl("await_online_nodes", 3)
    synced = "check_if_new_quorum_queue_replicas_have_finished_initial_sync"
    assert "reported no queues" in ctl(synced)
