"""Pauses, delivery rates and the limits of users and virtual hosts, on every protocol."""

import time
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from random import Random
from urllib.request import Request, urlopen

import pytest
from pika.exceptions import NackError
from proton import Delivery, Message

from tests.protocols.mqtt import clients as mqtt
from tests.protocols.mqtt import packets
from tests.protocols.stomp import client as stomp
from tests.protocols.stream import client as stream
from tests.support.messaging import depth, drain, publish, try_get, wait_for_depth
from tests.support.operator import PASSWORD, Operator
from tests.support.process import BrokerProcess
from tests.support.proton_client import Proton
from tests.support.waiting import wait_until

pytestmark = pytest.mark.leveret_only

GUEST = {"Authorization": f"Basic {b64encode(b'guest:guest').decode()}"}
BYTE_RATE = "max-bytes-per-second"
FIRST = bytes(10_000)  # At a byte a second, nothing may follow it within the test.
LATER = [b"1", b"2\0", b"3" * 70_000, b"4"]


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    ports = {"mqtt_port": 0, "stomp_port": 0, "stream_port": 0}
    with BrokerProcess(tmp_path_factory.mktemp("limits") / "data", **ports) as running:
        yield running
    assert "Traceback" not in running.log(), running.log()


@pytest.fixture
def amqp(operator):
    """A channel of a user without limits, with the queues "in" and "out"."""
    channel = operator.channel()
    for name in ("in", "out"):
        channel.queue_declare(name, durable=True)
    channel.queue_bind("out", "amq.topic", "out")
    return channel


@pytest.fixture
def user(operator):
    name = operator.add_user(tags="management")
    operator.put(f"user-limits/{name}/{BYTE_RATE}", {"value": 1})
    return name


def shown(operator, queue):
    return operator.request("GET", f"queues/{operator.vhost}/{queue}")[1]


def lift_and_expect(operator, user, amqp, bodies):
    """Check that only the first message has passed, and that the others then do, in order."""
    publish(amqp, "out", b"of another user")
    assert drain(amqp, "out") == [FIRST, b"of another user"]
    operator.delete(f"user-limits/{user}/{BYTE_RATE}")
    wait_for_depth(amqp, "out", len(bodies))
    assert drain(amqp, "out") == bodies


def log_in_to_streams(broker, operator, *credentials):
    client = stream.StreamClient(stream.port_of(broker))
    client.log_in(*credentials, vhost=operator.vhost)
    return closing(client)


def test_a_throttled_mqtt_client_acks_and_pings(broker, operator, user, amqp):
    with closing(mqtt.Raw(mqtt.dial(broker))) as client:
        client.connect("c", user=f"{operator.vhost}:{user}", password=PASSWORD, ReceiveMaximum=1)
        client.subscribe("in")
        for body in (FIRST, *LATER):
            client.send(packets.publish(client.version, "out", body, 0, 0))
        publish(amqp, "in", b"a", b"b", exchange="amq.topic", delivery_mode=2)
        assert client.payloads(2) == [b"a", b"b"]
        client.ping()
        lift_and_expect(operator, user, amqp, LATER)


def test_a_throttled_stomp_client_acks(broker, operator, user, amqp):
    with closing(stomp.Stomp(stomp.port_of(broker))) as client:
        client.log_in(login=user, passcode=PASSWORD, host=operator.vhost)
        client.subscribe("/amq/queue/in", ack="client", prefetch_count=1)
        for body in (FIRST, *LATER):
            client.write(stomp.frame("SEND", body, destination="/amq/queue/out") + b"\n")
        publish(amqp, "in", b"a", b"b")
        client.cast("ACK", id=client.message()["ack"])
        assert client.message().body == b"b"
        lift_and_expect(operator, user, amqp, LATER)


@pytest.mark.parametrize("protocol", ["mqtt", "stomp"])
def test_throttled_publishes_keep_their_order_however_they_are_split(
    broker, operator, user, amqp, protocol
):
    operator.put(f"user-limits/{user}", {BYTE_RATE: -1, "max-publishes-per-second": 200})
    random = Random(1)
    sizes = [random.choice([0, 3, 40, 2000] * 8 + [70_000, 300_000]) for _ in range(150)]
    bodies = [random.choice([b"x", b"\0"]) * size + b"%d" % at for at, size in enumerate(sizes)]
    if protocol == "mqtt":
        client = mqtt.Raw(mqtt.dial(broker))
        client.connect("c", user=f"{operator.vhost}:{user}", password=PASSWORD)
        send, frames = (
            client.send,
            [packets.publish(client.version, "out", b, 0, 0) for b in bodies],
        )
    else:
        client = stomp.Stomp(stomp.port_of(broker))
        client.log_in(login=user, passcode=PASSWORD, host=operator.vhost)
        frames = [stomp.frame("SEND", b, destination="/amq/queue/out") + b"\n" for b in bodies]
        send = client.write
    with closing(client):
        for frame in frames:
            cut = random.randrange(min(len(frame), 60))
            send(frame[:cut])
            send(frame[cut:])
    wait_for_depth(amqp, "out", len(bodies))
    assert drain(amqp, "out") == bodies


def test_a_throttled_amqp10_client_settles(broker, operator, user, amqp):
    url = f"amqp://{user}:{PASSWORD}@127.0.0.1:{broker.port}"
    with closing(Proton(url, virtual_host=f"vhost:{operator.vhost}")) as client:
        sender, receiver = client.sender("/queues/out"), client.receiver("/queues/in")
        for body in (FIRST, *LATER):
            sender.link.send(Message(body, inferred=True))
        publish(amqp, "in", b"a")
        receiver.receive()
        receiver.accept()
        client.round_trip()
        wait_until(lambda: shown(operator, "in")["messages"] == 0)
        lift_and_expect(operator, user, amqp, LATER)


def test_a_throttled_stream_client_grants_credit(broker, operator, user, amqp):
    with log_in_to_streams(broker, operator, user, PASSWORD) as client:
        client.create("log")
        client.declare("log")
        client.subscribe("log", credit=0)
        client.publish(FIRST)
        client.send(stream.publish_frame(0, [stream.entry(b"later")], 1))
        client.credit(5)
        assert client.chunk().messages == [FIRST]
        assert depth(amqp, "log") == 1
        operator.delete(f"user-limits/{user}/{BYTE_RATE}")
        assert client.chunk().messages == [b"later"]


def test_a_throttled_request_waits_and_shows_in_the_metrics(broker, operator, user, amqp):
    def send(text):
        body = {"routing_key": "out", "payload": text, "payload_encoding": "string"}
        path = f"exchanges/{operator.vhost}/amq.default/publish"
        return Operator(broker, (user, PASSWORD)).request("POST", path, body | {"properties": {}})

    def metrics():
        request = Request(f"{broker.http_url}metrics/per-object", headers=GUEST)
        with urlopen(request) as answer:
            return answer.read().decode()

    send(FIRST.decode())
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(send, "later")
        wait_until(lambda: f'leveret_publish_waits_total{{user="{user}"}} 1' in metrics())
        lift_and_expect(operator, user, amqp, [b"later"])
        assert waiting.result() == (200, {"routed": True})


def test_a_full_virtual_host_refuses_on_each_protocol(broker, operator, amqp):
    with log_in_to_streams(broker, operator) as client:
        client.create("log")
        client.declare("log")
        publish(amqp, "out", bytes(1000))
        operator.put(f"vhost-limits/{operator.vhost}", {"max-stored-bytes": 1000})
        client.send(stream.publish_frame(0, [stream.entry(b"x")]))
        assert client.errors()
    for queue in ("in", "log"):
        with pytest.raises(NackError):
            publish(amqp, queue, b"x")
    with closing(mqtt.Raw(mqtt.dial(broker))) as client:
        client.connect("c", user=f"{operator.vhost}:guest", password="guest")
        assert [client.publish("out", qos=qos) for qos in (1, 2)] == [0x97, 0x97]
    with closing(Proton(broker.url, virtual_host=f"vhost:{operator.vhost}")) as client:
        delivery = client.sender("/queues/in").send(Message(b"x"), error_states=[])
        assert delivery.remote_state == Delivery.REJECTED
        assert "max-stored-bytes" in delivery.remote.condition.description
    assert "vhost_full" in [found["code"] for found in shown(operator, "out")["diagnosis"]]


def test_a_pause_is_diagnosed_and_ends_a_drain(broker, operator, amqp):
    path = f"queues/{operator.vhost}/in"
    reader = Operator(broker, (operator.add_user(configure="", tags="management"), PASSWORD))
    assert reader.request("PUT", f"{path}/pause")[0] in (401, 403)
    operator.put(f"{path}/pause")
    publish(amqp, "in", b"a")
    assert try_get(amqp, "in") is None
    queue = shown(operator, "in")
    assert (queue["paused"], [found["code"] for found in queue["diagnosis"]]) == (True, ["paused"])
    assert operator.request("GET", f"parameters/paused-queue/{operator.vhost}")[1] == []
    with closing(Proton(broker.url, virtual_host=f"vhost:{operator.vhost}")) as client:
        receiver = client.receiver("/queues/in", credit=0)
        receiver.link.drain(5)
        client.wait(lambda: not receiver.link.draining())
        assert depth(amqp, "in") == 1
        operator.put(f"{path}/resume")
        assert bytes(receiver.receive().body) == b"a"


def test_the_stream_protocol_keeps_to_a_pause_and_cuts_chunks_to_a_rate(broker, operator):
    messages = [b"%d" % number for number in range(40)]
    with log_in_to_streams(broker, operator) as client:
        client.create("log")
        client.declare("log")
        client.publish(*messages)
        operator.set_policy({"delivery-rate": 100})
        operator.put(f"queues/{operator.vhost}/log/pause")
        client.subscribe("log")
        assert not client.unasked()
        resumed_at, received = time.monotonic(), []
        operator.put(f"queues/{operator.vhost}/log/resume")
        while len(received) < len(messages):
            received += client.chunk().messages
            assert len(received) <= 21 + 100 * (time.monotonic() - resumed_at)
        assert received == messages


@pytest.mark.parametrize("value", [0, 1 << 60])
def test_a_rate_out_of_range_is_refused(operator, value):
    path = f"vhost-limits/{operator.vhost}/max-publishes-per-second"
    status, answer = operator.request("PUT", path, {"value": value})
    assert (status, "must be from 1" in answer["reason"]) == (400, True)


def test_a_history_is_not_stored_bytes_but_a_replay_and_a_copy_are(operator, amqp):
    path = f"queues/{operator.vhost}/in"
    operator.set_policy({"history": "1h"})
    operator.put(f"vhost-limits/{operator.vhost}", {"max-stored-bytes": 250})
    for _ in range(3):
        publish(amqp, "in", bytes(100))
        amqp.queue_purge("in")

    answer = operator.request("POST", f"{path}/replay", {"where": {}})[1]
    assert (answer["replayed"], answer["remaining"]) == (2, 1)
    assert "max-stored-bytes" in answer["problem"]
    operator.request("POST", f"{path}/copy", {"destination": "out", "where": {"state": "ready"}})
    assert (depth(amqp, "in"), depth(amqp, "out")) == (2, 0)
    operator.request("POST", f"{path}/move", {"destination": "out"})
    assert (depth(amqp, "in"), depth(amqp, "out")) == (0, 2)
