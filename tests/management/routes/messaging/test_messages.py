"""Publishing and getting messages over HTTP."""

import base64
import json
import os
import signal
import socket
from contextlib import closing, suppress
from datetime import datetime
from decimal import Decimal

import pika
import pytest

from tests.management.client import basic
from tests.support.messaging import get
from tests.support.waiting import wait_until

PROPERTIES = {
    "content_type": "text/plain", "content_encoding": "utf-8", "headers": {"a": [1, {"b": True}]},
    "delivery_mode": 2, "priority": 3, "correlation_id": "c", "reply_to": "r",
    "expiration": "600000", "message_id": "m", "timestamp": 5, "type": "t", "user_id": "guest",
    "app_id": "a", "cluster_id": "k",
}  # fmt: skip


@pytest.fixture
def queue(api, vhost):
    api.put(f"queues/{vhost}/q", durable=True)
    return f"queues/{vhost}/q"


def payloads(messages):
    return [message["payload"] for message in messages]


def test_every_property_reaches_amqp_and_comes_back(api, vhost, queue, open_channel):
    for _ in range(2):
        assert api.publish(vhost, "q", "héllo", **PROPERTIES)
    assert not api.publish(vhost, "nowhere")
    received = get(open_channel(), "q", auto_ack=True)
    assert (received.body.decode(), vars(received.properties)) == ("héllo", PROPERTIES)
    assert api.take(vhost, "q") == [
        {
            "exchange": "", "routing_key": "q", "properties": PROPERTIES, "payload_bytes": 6,
            "redelivered": False, "message_count": 0, "payload": "héllo",
            "payload_encoding": "string",
        }
    ]  # fmt: skip


def test_what_json_cannot_hold_is_shown_as_near_as_it_can(api, vhost, queue, open_channel):
    headers = {"b": b"\xff!", "d": Decimal("1.5"), "t": datetime(1970, 1, 2)}
    open_channel().basic_publish("", "q", b"\xff\x00", pika.BasicProperties(headers=headers))
    (message,) = api.take(vhost, "q")
    assert message["properties"]["headers"] == {"b": "\ufffd!", "d": 1.5, "t": 86400}
    assert (message["payload"], message["payload_encoding"]) == ("/wA=", "base64")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"routing_key": "k" * 256}, "255 bytes"),
        ({"payload": "!", "payload_encoding": "base64"}, "base 64"),
        ({"properties": {"priority": 256}}, "priority"),
        ({"properties": {"timestamp": 1 << 64}}, "64 bits"),
        ({"properties": {"expiration": "soon"}}, "invalid expiration"),
        ({"properties": {"user_id": "another"}}, "user_id"),
        ({"properties": {"headers": {"a": "x" * 200_000}}}, "bytes"),
    ],
)
def test_a_bad_publish_is_refused(api, vhost, queue, change, cause):
    body = {"routing_key": "q", "payload": ""} | change
    status, reason = api.send("POST", f"exchanges/{vhost}/amq.default/publish", body).refusal
    assert (status, cause in reason, api.get(queue)["messages"]) == (400, True, 0)


def test_a_publish_that_a_full_queue_refuses_is_no_success(api, vhost):
    api.put(f"queues/{vhost}/q", arguments={"x-max-length": 0, "x-overflow": "reject-publish"})
    body = {"routing_key": "q", "payload": ""}
    assert api.status("POST", f"exchanges/{vhost}/amq.default/publish", body) == 400


@pytest.mark.parametrize(
    ("ackmode", "left", "dead"),
    [
        ("ack_requeue_true", "012", ""),
        ("reject_requeue_true", "012", ""),
        ("ack_requeue_false", "2", ""),
        ("reject_requeue_false", "2", "01"),
    ],
)
def test_ackmodes(api, vhost, ackmode, left, dead):
    to_dead = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}
    api.put(f"queues/{vhost}/q", arguments=to_dead)
    api.put(f"queues/{vhost}/dead")
    for payload in "012":
        api.publish(vhost, "q", payload)
    assert payloads(api.take(vhost, "q", "2", ackmode)) == ["0", "1"]
    assert payloads(api.take(vhost, "q")) == list(left)
    assert payloads(api.take(vhost, "dead")) == list(dead)


@pytest.mark.parametrize("body", [os.urandom(3_000_001), "é".encode() * 1_500_000], ids=len)
def test_a_body_that_lives_in_a_file(api, managed, vhost, queue, body):
    encoded = base64.b64encode(body).decode()
    publish = f"exchanges/{vhost}/amq.default/publish"
    api.post(publish, routing_key="q", payload=encoded, payload_encoding="base64")
    assert list((managed.data_dir / "bodies").iterdir())
    (seen,) = api.get(f"{queue}/messages?truncate=3&encoding=base64")
    assert (seen["payload"], seen["payload_bytes"]) == (encoded[:4], len(body))
    (taken,) = api.take(vhost, "q")
    is_text = taken["payload_encoding"] == "string"
    assert is_text == body.startswith("éé".encode() * 9)
    assert taken["payload"] == (body.decode() if is_text else encoded)
    wait_until(lambda: not list((managed.data_dir / "bodies").iterdir()))


def test_truncating_in_mid_character_still_gives_text(api, vhost, queue):
    api.publish(vhost, "q", "éé")
    assert payloads(api.take(vhost, "q", truncate=3)) == ["é"]


def test_a_get_whose_client_leaves_loses_nothing(api, vhost, queue, open_channel):
    open_channel().basic_publish("", "q", bytes(20 << 20))
    with closing(api.connect()) as connection:
        body = json.dumps({"count": 1, "ackmode": "ack_requeue_false"})
        connection.request(
            "POST", f"/api/{queue}/get", body, {"Authorization": basic("guest", "guest")}
        )
        connection.getresponse().close()
    wait_until(lambda: api.get(queue)["messages_ready"] == 1)


@pytest.mark.parametrize("ackmode", ["ack_requeue_false", "reject_requeue_false"])
def test_a_small_get_whose_client_has_left_loses_nothing(api, managed, vhost, queue, ackmode):
    for number in range(20):
        api.publish(vhost, "q", str(number))
    body, login = json.dumps({"count": 99, "ackmode": ackmode}), basic("guest", "guest")
    with closing(api.connect()) as connection:
        os.kill(managed.pid, signal.SIGSTOP)  # So that the close is there with the request.
        try:
            connection.request("POST", f"/api/{queue}/get", body, {"Authorization": login})
            connection.sock.shutdown(socket.SHUT_WR)
        finally:
            os.kill(managed.pid, signal.SIGCONT)
        with suppress(ConnectionError):
            while connection.sock.recv(65536):
                pass
    wait_until(lambda: api.get(queue)["messages_unacknowledged"] == 0)
    assert payloads(api.take(vhost, "q")) == [str(number) for number in range(20)]
