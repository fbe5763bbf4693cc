"""New clients make calls to a worker on another node while etcd takes no write."""

import os
import signal
import subprocess
import sys
from contextlib import closing, contextmanager

import pytest

from tests.cluster.clients import fresh, refused
from tests.cluster.harness import Cluster
from tests.protocols.mqtt.clients import Raw, dial
from tests.protocols.stomp.client import Stomp, port_of
from tests.support import celery_app
from tests.support.messaging import Inbox, drain, exchange_exists, publish, queue_exists
from tests.support.waiting import DEADLINE_S, wait_until

pytestmark = pytest.mark.leveret_only

_EXPIRES = {"x-expires": 1_800_000}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster"), size=2, stomp_port=0, mqtt_port=0) as running:
        yield running


@pytest.fixture(scope="module")
def celery_worker(cluster):
    environment = os.environ | {"AMQP_URL": cluster.nodes[0].url, "QUEUE": "tasks"}
    command = [sys.executable, "-P", celery_app.__file__]
    with subprocess.Popen(command, env=environment, process_group=0) as worker:
        try:
            with celery_app.create_app(cluster.nodes[0].url, "tasks") as app:
                assert app.send_task("add", (1, 1)).get(DEADLINE_S) == 2
            yield
        finally:
            os.killpg(worker.pid, signal.SIGKILL)  # The worker and its pool.


@contextmanager
def stopped(etcd):
    etcd.stop()
    try:
        yield
    finally:
        etcd.start()


@contextmanager
def frozen(etcd):
    etcd.freeze()
    try:
        yield
    finally:
        etcd.thaw()


@contextmanager
def full(etcd):
    alarm = {"memberID": etcd.ask("maintenance/status")["header"]["member_id"], "alarm": "NOSPACE"}
    etcd.ask("maintenance/alarm", action="ACTIVATE", **alarm)
    try:
        yield
    finally:
        etcd.ask("maintenance/alarm", action="DEACTIVATE", **alarm)


def call_by_celery(node):
    with celery_app.create_app(node.url, "tasks") as app:
        assert [app.send_task("add", (n, 1)).get(DEADLINE_S) for n in range(2)] == [1, 2]
        pongs = app.control.ping(["tasks@test"], timeout=DEADLINE_S)
        assert pongs == [{"tasks@test": {"ok": "pong"}}]


def reply_as_oslo_does(caller, worker):
    """Its older releases give each caller an exchange. All give each server a fanout queue."""
    name = fresh()
    caller.exchange_declare(name, "direct", auto_delete=True)
    caller.queue_declare(name, arguments=_EXPIRES)
    caller.queue_bind(name, name, name)
    worker.exchange_declare(name, passive=True)
    publish(worker, name, b"reply", exchange=name)
    assert drain(caller, name) == [b"reply"]
    caller.queue_delete(name)
    wait_until(lambda: not exchange_exists(worker.connection, name))


def subscribe_by_mqtt(subscriber_node, publisher_node):
    with closing(Raw(dial(subscriber_node))) as one, closing(Raw(dial(publisher_node))) as other:
        one.connect(fresh())
        other.connect(fresh())
        assert one.subscribe("news") == 1
        other.publish("news", b"read")
        assert one.payloads(1) == [b"read"]


def call_by_stomp(caller_node, worker_node):
    with closing(Stomp(port_of(caller_node))) as caller:
        with closing(Stomp(port_of(worker_node))) as worker:
            caller.log_in()
            worker.log_in().subscribe("/topic/requests", x_queue_name=fresh())
            caller.cast("SEND", destination="/topic/requests", reply_to="/temp-queue/t")
            worker.send(worker.message()["reply-to"], b"reply")
        assert caller.message().body == b"reply"


@pytest.mark.parametrize("outage", [stopped, frozen, full])
@pytest.mark.usefixtures("celery_worker")
def test_new_clients_get_their_replies(cluster, on, outage):
    first, second = cluster.nodes
    worker, caller = on(first), on(second)
    older, replies, locked = fresh(), fresh(), fresh()
    caller.queue_declare(older, durable=True, auto_delete=True)
    consumer = Inbox(caller, older)

    with outage(cluster.etcd):
        caller.queue_declare(replies, durable=True, arguments=_EXPIRES)  # As nameko does.
        caller.queue_bind(replies, "amq.topic", replies)
        publish(worker, replies, b"during", exchange="amq.topic")
        call_by_celery(second)
        reply_as_oslo_does(caller, worker)
        subscribe_by_mqtt(second, first)
        call_by_stomp(second, first)
        caller.queue_declare(locked, exclusive=True)
        with refused(405):
            on(first).queue_declare(locked, durable=True)
        consumer.cancel()
        wait_until(lambda: not queue_exists(worker.connection, older))

    wait_until(lambda: {f"q/%2F/{replies}", f"name/%2F/{locked}"} <= cluster.etcd.values().keys())
    wait_until(lambda: f"q/%2F/{older}" not in cluster.etcd.values())
    publish(worker, replies, b"after", exchange="amq.topic")
    assert drain(worker, replies) == [b"during", b"after"]
