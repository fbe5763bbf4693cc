"""The findings that the API reports for a queue in trouble."""

import pytest

from tests.management.client import Api
from tests.support.files import flip
from tests.support.process import BrokerProcess
from tests.support.waiting import wait_until

HOUR_MS = 3_600_000
NEVER_ACKING = {"consumer_not_acknowledging": {"messages": 5, "consumers": 1}}
TO_NOWHERE = {"x-dead-letter-exchange": "amq.direct"}
UNBOUND = {"dead_letter_exchange_unbound": {"exchange": "amq.direct"}}


def fill(api, vhost, count, arguments, headers=None):
    api.put(f"queues/{vhost}/q", arguments=arguments)
    for _ in range(count):
        api.publish(vhost, "q", "body", headers=headers)


@pytest.mark.parametrize(
    ("arguments", "count", "expected"),
    [
        ({}, 0, {}),
        ({"x-queue-mode": "lazy", "owner": "billing"}, 0, {}),
        ({}, 2, {"no_consumer": {"messages": 2}}),
        (
            {"x-message-group": True},
            0,
            {"misspelt_argument": {"argument": "x-message-group", "likely": "x-message-groups"}},
        ),
        ({"x-dead-letter-exchange": "x"}, 0, {"dead_letter_exchange_missing": {"exchange": "x"}}),
        ({"x-max-length": 1}, 2, {"full_dropping": {}, "no_consumer": {"messages": 1}}),
        (
            {"x-max-length-bytes": 10, "x-overflow": "reject-publish"},
            2,
            {"full_refusing": {}, "no_consumer": {"messages": 2}},
        ),
        (TO_NOWHERE | {"x-message-ttl": HOUR_MS}, 1, {"waiting_to_expire": {}} | UNBOUND),
    ],
)
def test_a_queue_without_consumers(api, vhost, findings, arguments, count, expected):
    fill(api, vhost, count, arguments)
    assert findings() == expected


def test_a_finding_has_a_sentence_and_only_a_warning_needs_attention(api, vhost):
    fill(api, vhost, 1, {}, {"x-deliver-after": HOUR_MS})
    assert api.get(f"queues/{vhost}")[0]["diagnosis"] == [
        {
            "code": "only_delayed",
            "severity": "info",
            "parameters": {"messages": 1},
            "sentence": "Nothing is due yet: 1 message waiting for a delay or retry.",
        }
    ]
    assert api.names(f"queues/{vhost}?needs_attention=true") == []
    api.publish(vhost, "q")
    assert api.names(f"queues/{vhost}?needs_attention=true") == ["q"]


def test_a_queue_that_is_polled_does_not_lack_a_consumer(api, vhost, findings):
    fill(api, vhost, 2, {})
    api.take(vhost, "q", 1)
    assert findings() == {}


@pytest.mark.parametrize(
    ("arguments", "prefetch", "stuck", "moving"),
    [
        ({}, 2, {"prefetch_full": {"messages": 2}}, {"consumers_busy": {}}),
        ({}, 0, NEVER_ACKING, {}),
        ({}, 9, NEVER_ACKING, {}),
        ({"x-message-groups": True}, 0, {"groups_blocked": {"messages": 4}}, {"groups_busy": {}}),
    ],
)
def test_a_consumer_is_stuck_until_it_acknowledges(
    api, vhost, findings, open_channel, arguments, prefetch, stuck, moving
):
    fill(api, vhost, 5, arguments, {"x-group-id": "one"})
    channel = open_channel()
    channel.basic_qos(prefetch_count=prefetch)
    delivery, _, _ = next(channel.consume("q"))
    assert findings() == stuck
    channel.basic_ack(delivery.delivery_tag)
    channel.queue_declare("q", passive=True)
    assert findings() == moving


def test_a_consumer_that_never_acknowledges_is_found_among_others(
    api, vhost, findings, open_channel
):
    fill(api, vhost, 0, {})
    open_channel().basic_consume("q", print)
    open_channel().basic_consume("q", print, auto_ack=True)
    fill(api, vhost, 10, {})
    assert findings() == NEVER_ACKING
    assert api.names(f"queues/{vhost}?needs_attention=true") == ["q"]


def test_messages_that_no_filter_matches(api, vhost, findings, open_channel):
    fill(api, vhost, 2, {}, {"colour": "red"})
    open_channel().basic_consume("q", print, arguments={"x-sql-filter": "colour = 'blue'"})
    assert findings() == {"unmatched": {"messages": 2}}


def test_messages_that_a_get_holds_need_attention(api, vhost, findings, open_channel):
    fill(api, vhost, 1, {})
    open_channel().basic_get("q")
    assert findings() == {"held_without_consumer": {"messages": 1}}


def test_a_consumer_that_does_not_read(api, vhost, findings, open_channel):
    fill(api, vhost, 0, {})
    open_channel().basic_consume("q", print)
    publisher = open_channel()

    def is_reported():
        publisher.basic_publish("", "q", bytes(512 << 10))
        return "consumer_not_reading" in findings()

    assert wait_until(is_reported)


@pytest.mark.parametrize(
    ("strategy", "queue", "code"),
    [("at-most-once", "leveret.parked", "parked"), ("at-least-once", "q", "dead_letters_held")],
)
def test_dead_letters_with_nowhere_to_go(api, vhost, findings, strategy, queue, code):
    fill(api, vhost, 2, TO_NOWHERE | {"x-dead-letter-strategy": strategy})
    api.take(vhost, "q", ackmode="reject_requeue_false")
    cause = UNBOUND if queue == "q" else {}
    assert wait_until(lambda: findings(queue) == {code: {"messages": 2}} | cause)


def test_a_damaged_queue_says_how_to_repair_it(tmp_path):
    with BrokerProcess(tmp_path / "data") as broker:
        api = Api(broker.http_url)
        api.put("queues/%2F/q", durable=True)
        api.publish("%2F", "q", "precious", delivery_mode=2)
        broker.stop()
        flip(broker.data_dir / "segments", b"precious")
        api = Api(broker.start().http_url)
        assert api.status("GET", "queues/%2F/q/messages") >= 400
        (finding,) = api.get("queues/%2F/q")["diagnosis"]
    assert (finding["code"], finding["severity"]) == ("stopped", "error")
    assert "is damaged" in finding["parameters"]["reason"]
    assert "leveret check --repair" in finding["sentence"]
