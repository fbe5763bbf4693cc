"""Publishing, routing, moving and holding: the API says what really happens."""

import time
from datetime import UTC, datetime
from decimal import Decimal

import pika
import pytest

from tests.management.impact.dry_runs import DELAYING, HOUR_MS, dry_run, fill, length, notes

TO_DEAD = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}


def report(api, vhost, exchange, **headers):
    body = {"routing_key": "", "payload": "", "properties": {"headers": headers}}
    answer = api.post(f"exchanges/{vhost}/{exchange}/publish?report=true", **body)
    return {queue["name"]: queue["outcome"] for queue in answer["queues"]} or answer["held"]


def test_a_publish_says_what_became_of_it_in_each_queue(api, vhost):
    kinds = {"plain": {}, "once": {"x-message-deduplication": True}, "none": {"x-message-ttl": 0}}
    for name, arguments in kinds.items():
        fill(api, vhost, name, 0, arguments=arguments)
        api.post(f"bindings/{vhost}/e/amq.fanout/q/{name}")
    key = {"x-deduplication-header": "k"}
    first = {"plain": "queued", "once": "queued", "none": "dropped"}
    assert report(api, vhost, "amq.fanout", **key) == first
    assert report(api, vhost, "amq.fanout", **key) == first | {"once": "duplicate"}
    assert report(api, vhost, "amq.fanout", **{"x-delay": HOUR_MS}) == first
    later = report(api, vhost, "amq.fanout", **{"x-deliver-after": HOUR_MS})
    assert later == dict.fromkeys(kinds, "delayed")
    in_an_hour_ms = int(time.time() * 1000) + HOUR_MS
    assert report(api, vhost, "amq.fanout", **{"x-deliver-at": in_an_hour_ms}) == later
    api.put(f"exchanges/{vhost}/later", **DELAYING)
    assert report(api, vhost, "later", **{"x-delay": HOUR_MS}) is True


@pytest.mark.parametrize(
    ("limit", "payload", "outcome", "left"),
    [
        ({"x-max-length": 4}, "", ("queued", 0), 4),
        ({"x-max-length": 3}, "", ("queued", 1), 3),
        ({"x-max-length-bytes": 30}, "x" * 20, ("queued", 2), 2),
        ({"x-max-length-bytes": 30}, "x" * 31, ("dropped", 3), 0),
    ],
)
def test_a_publish_says_what_a_limit_dropped_for_it(api, vhost, limit, payload, outcome, left):
    fill(api, vhost, "q", 3, arguments=limit)
    body = {"routing_key": "q", "payload": payload, "properties": {}}
    (queue,) = api.post(f"exchanges/{vhost}/amq.default/publish?report=true", **body)["queues"]
    assert ((queue["outcome"], queue["pushed_out"]), length(api, vhost, "q")) == (outcome, left)


@pytest.mark.parametrize(
    ("exchange", "headers", "code"),
    [
        ("inner", {}, "internal_exchange"),
        ("amq.fanout", {"CC": "q"}, "wrong_type"),
        ("amq.fanout", {"BCC": 5}, "wrong_type"),
        ("amq.fanout", {"x-deliver-after": "soon"}, "invalid_duration"),
        ("amq.fanout", {"x-group-id": [1]}, "wrong_type"),
        ("later", {"x-delay": "soon"}, "invalid_duration"),
    ],
)
def test_a_route_is_not_shown_for_a_publish_that_is_refused(api, vhost, exchange, headers, code):
    fill(api, vhost, "q", 0, arguments={"x-message-groups": True})
    api.put(f"exchanges/{vhost}/inner", internal=True)
    api.put(f"exchanges/{vhost}/later", **DELAYING)
    api.post(f"bindings/{vhost}/e/{exchange}/q/q")
    path = f"exchanges/{vhost}/{exchange}"
    verdict = api.post(f"{path}/explain", headers=headers)
    body = {"routing_key": "", "payload": "", "properties": {"headers": headers}}
    assert (verdict["routed"], verdict["hops"], verdict["refusal"]["code"]) == (False, [], code)
    assert verdict["refusal"] == api.send("POST", f"{path}/publish", body).json


def test_a_route_names_full_queues_and_missing_rights(api, vhost, new_user):
    fill(api, vhost, "q", 1, arguments={"x-max-length": 1, "x-overflow": "reject-publish"})
    api.post(f"bindings/{vhost}/e/amq.fanout/q/q")
    for client, may in [(api, True), (new_user("management", vhost, write=""), False)]:
        verdict = client.post(f"exchanges/{vhost}/amq.fanout/explain")
        assert verdict["obstacles"] == [{"queue": "q", "code": "full"}]
        (binding,) = client.get(f"bindings/{vhost}?explicit=true&rights=true")
        assert (verdict["may_publish"], binding["may_unbind"]) == (may, may)


def test_a_move_with_an_id_is_made_once(api, vhost):
    fill(api, vhost, "q", 5)
    fill(api, vhost, "to", 0)
    assert api.status("GET", f"queues/{vhost}/q/moves/m1") == 404
    first, again = (
        api.post(f"queues/{vhost}/q/move", destination="to", count=2, id="m1") for _ in range(2)
    )
    assert first == again == api.get(f"queues/{vhost}/q/moves/m1")
    assert (first["moved"], first["done"], length(api, vhost, "to")) == (2, True, 2)


@pytest.mark.parametrize(
    ("destination", "delivery_mode", "expected"),
    [
        ({"durable": True}, 2, []),
        ({"durable": True}, 1, [("transient_messages",)]),
        ({"durable": False}, 2, [("destination_not_durable", "to")]),
        ({"arguments": {"x-message-ttl": HOUR_MS}}, 2, [("destination_expires", "to")]),
    ],
)
def test_a_dry_run_of_a_move_names_its_risks(api, vhost, destination, delivery_mode, expected):
    fill(api, vhost, "q", 0)
    api.publish(vhost, "q", delivery_mode=delivery_mode)
    fill(api, vhost, "to", 0, **destination)
    shown = dry_run(api, "POST", f"queues/{vhost}/q/move", {"destination": "to"})
    assert (notes(shown["notes"]), length(api, vhost, "q")) == (expected, 1)


def test_send_back_goes_past_a_full_target(api, vhost):
    fill(api, vhost, "dead", 21)
    limited = {"full": {"x-max-length": 2}, "open": {}, "gone": {}}
    for name, arguments in limited.items():
        fill(api, vhost, name, 2, arguments=TO_DEAD | arguments)
        api.take(vhost, name, ackmode="reject_requeue_false")
    fill(api, vhost, "brief", 1, arguments=TO_DEAD | {"x-message-ttl": 0})
    fill(api, vhost, "full", 2)
    api.delete(f"queues/{vhost}/gone")
    dead_letters = api.get(f"queues/{vhost}/dead/dead-letters")
    assert (dead_letters["examined"], dead_letters["complete"]) == (28, True)
    origins = {
        origin["name"]: (origin["messages"], origin["state"]) for origin in dead_letters["origins"]
    }
    assert origins == {
        "full": (2, "ok"),
        "open": (2, "ok"),
        "gone": (2, "missing"),
        "brief": (1, "cycles"),
    }
    api.delete(f"queues/{vhost}/brief")
    moved = api.post(f"queues/{vhost}/dead/move", id="back")
    assert (moved["moved"], moved["problem_code"], moved["blocked"]) == (2, "queue_full", ["full"])
    assert [length(api, vhost, name) for name in ("dead", "full", "open")] == [26, 2, 2]


def test_every_unacknowledged_message_has_a_holder(api, vhost, open_channel):
    fill(api, vhost, "q", 6)
    fill(api, vhost, "other", 1)
    channel = open_channel()
    for name in ("q", "other", "q"):
        channel.basic_get(name)
    channel.basic_qos(prefetch_count=2)
    for tag in ("left", "stays"):
        channel.basic_consume("q", print, consumer_tag=tag)
        channel.queue_declare("q", passive=True)
        channel.connection.process_data_events()  # Or cancelling would reject what it has.
    channel.basic_cancel("left")
    holders = api.get(f"queues/{vhost}/q/holders")
    assert [
        (consumer["via"], consumer["consumer_tag"], consumer["messages"]) for consumer in holders
    ] == [
        ("get", "", 2),
        ("cancelled", "left", 2),
        ("consumer", "stays", 2),
    ]
    assert {holder["channel_details"]["name"] for holder in holders} == set(
        api.names(f"vhosts/{vhost}/channels")
    )


def test_headers_keep_their_types(api, vhost, open_channel):
    fill(api, vhost, "q", 0)
    then = datetime.fromtimestamp(60, UTC)
    headers = {
        "a": "5",
        "b": 5,
        "c": b"\xff\x00",
        "d": then,
        "e": Decimal("1.5"),
        "f": [None, True],
    }
    properties = pika.BasicProperties(headers=headers, timestamp=60, correlation_id=b"\xfe")
    open_channel().basic_publish("", "q", b"", properties)
    (seen,) = api.get(f"queues/{vhost}/q/messages?typed=true")
    typed = seen["typed_headers"] | seen["typed_properties"]
    assert {name: tuple(value.values()) for name, value in typed.items()} == {
        "a": ("string", "5"),
        "b": ("integer", 5),
        "c": ("binary", "/wA="),
        "d": ("timestamp", 60),
        "e": ("decimal", "1.5"),
        "f": ("array", [{"type": "void", "value": None}, {"type": "boolean", "value": True}]),
        "correlation_id": ("binary", "/g=="),
        "timestamp": ("timestamp", 60),
    }
