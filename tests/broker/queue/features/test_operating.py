"""Bad settings, the API, metrics and definitions."""

import pytest
from pika.exceptions import ChannelClosedByBroker

from tests.broker.queue.features.helpers import (
    GROUPS,
    UNIQUE,
    after,
    keyed,
    now_ms,
    publish_in_groups,
)
from tests.support.messaging import HOUR_MS, get, publish, try_get

pytestmark = pytest.mark.leveret_only

EVERYTHING = {
    "x-delayed-retry-type": "all",
    "x-delayed-retry-min": HOUR_MS,
    "x-delayed-retry-max": 2 * HOUR_MS,
    "x-delayed-retry-multiplier": 2,
    "x-deduplication-property": "message_id",
    "x-cache-ttl": HOUR_MS,
    **UNIQUE,
    **GROUPS,
}


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("delayed-retry-min", "5", "expected integer"),
        ("delayed-retry-min", -1, "value_negative"),
        ("delayed-retry-max", 1 << 50, "value_too_large"),
        ("delayed-retry-max", 5, "less than the minimum"),
        ("delayed-retry-multiplier", 0, "at least 1"),
        ("delayed-retry-multiplier", "2", "expected number"),
        ("delayed-retry-type", "some", "none of all, failed"),
        ("message-deduplication", "yes", "unacceptable_type"),
        ("deduplication-property", "body", "'body' is not 'message_id'"),
        ("cache-ttl", 0, "value_zero"),
        ("message-groups", 1, "unacceptable_type"),
    ],
)
def test_a_bad_setting_is_refused_with_the_cause(channel, api, name, key, value, cause):
    definition = {"delayed-retry-min": 10, key: value}
    answer = api.send("PUT", f"policies/%2F/{name}", {"pattern": name, "definition": definition})
    assert answer.status == 400
    assert f"'{key}'" in answer.json["reason"]
    assert cause in answer.json["reason"]
    with pytest.raises(ChannelClosedByBroker, match=f"406.*x-{key}") as closed:
        channel.queue_declare(name, arguments={f"x-{k}": v for k, v in definition.items()})
    assert cause in closed.value.reply_text


@pytest.mark.parametrize("argument", EVERYTHING)
def test_a_redeclare_must_agree(channel, new_queue, argument):
    queue = new_queue(EVERYTHING)
    with pytest.raises(ChannelClosedByBroker, match=f"inequivalent arg '{argument}'"):
        channel.queue_declare(
            queue, arguments={k: v for k, v in EVERYTHING.items() if k != argument}
        )


@pytest.fixture(params=["queues", "exchanges"])
def holder(request, channel, queue, delayed_exchange):
    """Return the API path of a queue or exchange that delays c, a, b and a by 3, 1, 2 and 4 h."""
    is_queue = request.param == "queues"
    for hours, name in ((3, "c"), (1, "a/1"), (2, "b"), (4, "a/1")):
        publish(
            channel,
            queue,
            b"%d" % hours,
            exchange="" if is_queue else delayed_exchange,
            headers={"x-deliver-after" if is_queue else "x-delay": hours * HOUR_MS},
            message_id=name,
        )
    return f"{request.param}/%2F/{queue if is_queue else delayed_exchange}"


def payloads(api, path):
    return "".join(message["payload"] for message in api.get(path))


def test_delayed_messages_are_listed_in_order_of_due_time(api, holder):
    assert payloads(api, f"{holder}/delayed") == "1234"
    assert payloads(api, f"{holder}/delayed?offset=1&count=2") == "23"
    assert now_ms() < api.get(f"{holder}/delayed")[0]["due_at"] <= now_ms() + HOUR_MS + 1


def test_a_cancel_discards_every_delayed_message_with_the_id(api, holder):
    before = api.get("vhosts/%2F")["discards"]["cancelled"]
    assert [api.status("DELETE", f"{holder}/delayed/a%2F1") for _ in range(2)] == [204, 404]
    assert payloads(api, f"{holder}/delayed") == "23"
    assert api.get(holder)["messages_delayed"] == 2
    assert api.get("vhosts/%2F")["discards"]["cancelled"] == before + 2


def test_listing_and_cancelling_need_the_right_to_read(api, holder, name):
    api.put(f"users/{name}", password="secret", tags="management")
    for read, statuses in (("^$", {401, 403}), (".*", {200, 204})):
        api.put(f"permissions/%2F/{name}", configure="", write="", read=read)
        assert api.as_user(name).status("GET", f"{holder}/delayed") in statuses
        assert api.as_user(name).status("DELETE", f"{holder}/delayed/b") in statuses


def test_only_delayed_messages_can_be_cancelled(channel, api, queue):
    publish(channel, queue, b"ready", message_id="m")
    assert api.get(f"queues/%2F/{queue}/delayed") == []
    assert api.status("DELETE", f"queues/%2F/{queue}/delayed/m") == 404
    assert api.status("GET", "exchanges/%2F/amq.direct/delayed") == 400


def test_delays_and_retries_are_listed_together(channel, api, new_queue):
    queue = new_queue({"x-delayed-retry-min": 2 * HOUR_MS})
    publish(channel, queue, b"2")
    channel.basic_nack(get(channel, queue).tag)
    for hours in (3, 1):
        publish(channel, queue, b"%d" % hours, headers=after(hours * HOUR_MS))
    assert payloads(api, f"queues/%2F/{queue}/delayed") == "123"


def test_the_api_publishes_with_a_delay_and_a_key(api, new_queue, view):
    queue = new_queue(UNIQUE)
    for _ in range(2):
        assert api.publish("%2F", queue, headers=after(HOUR_MS) | keyed("k"))
    assert (view(queue)["messages_delayed"], view(queue)["discards"]["duplicate"]) == (1, 1)


def test_metrics(channel, api, new_queue, delayed_exchange):
    queue = new_queue(EVERYTHING)
    for body in (b"a1", b"a2", b"a3", b"a3"):
        publish_in_groups(channel, queue, body, message_id=body.decode())
    channel.basic_nack(get(channel, queue).tag)
    assert try_get(channel, queue) is None
    publish(channel, "", b"", exchange=delayed_exchange, headers={"x-delay": HOUR_MS})
    lines = api.send("GET", "/metrics/per-object").body.decode().splitlines()
    for name, value in {
        "messages_delayed": 1,
        "groups_held": 1,
        "messages_behind_groups": 2,
        "deduplication_keys": 3,
    }.items():
        assert f'rabbitmq_queue_{name}{{vhost="/",queue="{queue}"}} {value}' in lines
    labels = f'{{vhost="/",exchange="{delayed_exchange}"}}'
    assert f"rabbitmq_exchange_messages_delayed{labels} 1" in lines
    totals = api.send("GET", "/metrics").body.decode()
    assert "\nrabbitmq_exchange_messages_delayed 1\n" in totals
    assert 'leveret_messages_discarded_total{cause="duplicate"}' in totals
    assert 'leveret_messages_discarded_total{cause="duplicate"} 0' not in totals


def test_definitions_round_trip(channel, api, new_queue, delayed_exchange, set_policy, name):
    queue = new_queue(EVERYTHING, durable=True)
    channel.queue_bind(queue, delayed_exchange, "key")
    set_policy(queue, EVERYTHING | {"x-delayed-retry-multiplier": 1.5})
    exported = api.get("definitions/%2F")
    api.put(f"vhosts/{name}")
    api.post(f"definitions/{name}", **exported)
    policies = [policy | {"vhost": name} for policy in exported["policies"]]
    imported = api.get(f"definitions/{name}")
    for section in ("parameters", "policies", "queues", "exchanges", "bindings"):
        assert imported[section] == (exported | {"policies": policies})[section]
    assert api.get(f"queues/{name}/{queue}")["arguments"] == EVERYTHING
    api.publish(name, "key", exchange=delayed_exchange, headers={"x-delay": HOUR_MS})
    assert api.get(f"exchanges/{name}/{delayed_exchange}")["messages_delayed"] == 1
    api.delete(f"vhosts/{name}")
