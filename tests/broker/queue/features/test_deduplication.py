"""Publishes that repeat a key are dropped (`x-message-deduplication`)."""

import pytest
from pika.exceptions import NackError

from tests.broker.queue.features.helpers import UNIQUE, after, keyed, now_ms
from tests.support.messaging import (
    HOUR_MS,
    closes_channel,
    depth,
    drain,
    get,
    publish,
    reject_next,
    wait_for_depth,
)
from tests.support.waiting import wait_until

pytestmark = pytest.mark.leveret_only

REMEMBERING = UNIQUE | {"x-cache-ttl": HOUR_MS}
K = keyed("k")


def test_a_duplicate_is_confirmed_dropped_and_counted(channel, queue_with, view):
    queue = queue_with(UNIQUE)
    publish(channel, queue, b"first", b"second", headers=K, mandatory=True)
    publish(channel, queue, b"other", headers=keyed("K"))
    publish(channel, queue, b"no key", b"no key", message_id="ignored")
    shown = view(queue)
    assert (shown["discards"]["duplicate"], shown["deduplication_keys"]) == (1, 2)
    assert drain(channel, queue) == [b"first", b"other", b"no key", b"no key"]


def test_a_persistent_message_is_not_dropped_for_a_transient_original(channel, new_queue):
    queue = new_queue(UNIQUE, durable=True)
    for body, mode in [(b"transient", 1), (b"persistent", 2), (b"again", 2), (b"again", 1)]:
        publish(channel, queue, body, headers=K, delivery_mode=mode)
    assert drain(channel, queue) == [b"transient", b"persistent"]


def test_the_message_id_can_be_the_key(channel, queue_with):
    queue = queue_with(UNIQUE | {"x-deduplication-property": "message_id"})
    publish(channel, queue, b"first", b"second", message_id="m", headers={"a": 1}, priority=4)
    publish(channel, queue, b"no id", b"no id", headers=K)
    assert drain(channel, queue) == [b"first", b"no id", b"no id"]


def test_a_key_is_text_or_a_number(channel, new_queue):
    queue = new_queue(UNIQUE)
    for key in (7, "7", b"7", "", "", None, None):
        publish(channel, queue, b"", headers=keyed(key))
    assert depth(channel, queue) == 5
    cause = "expected a string or an integer, got array"
    with closes_channel(channel, 406, f"invalid header 'x-deduplication-header': {cause}"):
        publish(channel, queue, b"", headers=keyed([7]))


def test_without_a_ttl_a_key_lasts_until_its_message_is_settled(channel, queue_with):
    queue = queue_with(UNIQUE)
    publish(channel, queue, b"original", headers=K)
    message = get(channel, queue)
    publish(channel, queue, b"while unacknowledged", headers=K)
    channel.basic_nack(message.tag)
    publish(channel, queue, b"while requeued", headers=K)
    message = get(channel, queue)
    publish(channel, queue, b"while redelivered", headers=K)
    channel.basic_ack(message.tag)
    publish(channel, queue, b"afterwards", headers=K)
    assert drain(channel, queue) == [b"afterwards"]


@pytest.mark.parametrize("ending", ["reject", "purge", "expire", "drop", "cancel"])
@pytest.mark.parametrize(("settings", "passes"), [(UNIQUE, True), (REMEMBERING, False)])
def test_every_ending_settles(channel, api, new_queue, view, ending, settings, passes):
    queue = new_queue(settings | {"x-max-length": 1})
    first = {
        "expire": {"headers": K, "expiration": "1"},
        "cancel": {"headers": K | after(HOUR_MS), "message_id": "m"},
    }
    publish(channel, queue, b"first", **first.get(ending, {"headers": K}))
    {
        "reject": lambda: reject_next(channel, queue),
        "purge": lambda: channel.queue_purge(queue),
        "expire": lambda: wait_for_depth(channel, queue, 0),
        "drop": lambda: publish(channel, queue, b"pushes it out"),
        "cancel": lambda: api.delete(f"queues/%2F/{queue}/delayed/m"),
    }[ending]()
    publish(channel, queue, b"second", headers=K)
    assert (b"second" in drain(channel, queue)) == passes


def test_a_ttl_runs_from_the_first_publish_however_many_follow(channel, queue_with):
    queue, began_ms = queue_with(UNIQUE | {"x-cache-ttl": 100}), now_ms()
    publish(channel, queue, b"first", headers=K)
    assert drain(channel, queue) == [b"first"]
    wait_until(lambda: publish(channel, queue, b"again", headers=K) or depth(channel, queue))
    assert now_ms() >= began_ms + 99


def test_each_queue_has_its_own_keys(channel, new_exchange, new_queue):
    exchange, queues = new_exchange("fanout"), [new_queue(UNIQUE), new_queue(UNIQUE), new_queue()]
    for queue in queues:
        channel.queue_bind(queue, exchange)
    publish(channel, queues[0], b"0", headers=K)
    publish(channel, "", b"1", b"2", exchange=exchange, headers=K)
    assert [drain(channel, queue) for queue in queues] == [[b"0"], [b"1"], [b"1", b"2"]]


def test_a_queue_that_is_declared_anew_has_no_keys(channel, new_queue):
    queue = new_queue(REMEMBERING, durable=True)
    publish(channel, queue, b"old", headers=K, delivery_mode=2)
    channel.queue_delete(queue)
    channel.queue_declare(queue, durable=True, arguments=REMEMBERING)
    publish(channel, queue, b"new", headers=K, delivery_mode=2)
    assert drain(channel, queue) == [b"new"]


def test_the_brokers_own_moves_pass(channel, api, new_queue):
    dead = new_queue(REMEMBERING)
    queue = new_queue(
        REMEMBERING | {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": dead}
    )
    publish(channel, dead, b"known", headers=K)
    publish(channel, queue, b"letter", headers=K)
    reject_next(channel, queue)
    wait_for_depth(channel, dead, 2)
    assert api.post(f"queues/%2F/{dead}/move")["moved"] == 1
    assert drain(channel, queue) == [b"letter"]


@pytest.mark.parametrize("overflow", ["reject-publish", "reject-publish-dlx"])
def test_a_refused_publish_records_no_key(channel, queue_with, to_graveyard, overflow):
    queue = queue_with(REMEMBERING | {"x-max-length": 1, "x-overflow": overflow} | to_graveyard)
    publish(channel, queue, b"filler", b"a duplicate needs no room", headers=keyed("f"))
    with pytest.raises(NackError):
        publish(channel, queue, b"refused", headers=K)
    assert drain(channel, queue) == [b"filler"]
    publish(channel, queue, b"resent", headers=K)
    assert drain(channel, queue) == [b"resent"]


def test_a_transaction_records_its_keys_at_the_commit(plain_channel, queue_with):
    channel = plain_channel
    queue = queue_with(REMEMBERING | {"x-max-length": 1, "x-overflow": "reject-publish"})
    channel.tx_select()
    publish(channel, queue, b"undone", headers=K)
    channel.tx_rollback()
    for _ in range(2):
        publish(channel, queue, b"first", b"second", headers=K)
        channel.tx_commit()
    assert drain(channel, queue) == [b"first"]


def test_a_key_is_held_through_a_delay_and_a_retry(channel, queue_with, view):
    queue = queue_with(UNIQUE | {"x-delayed-retry-min": 20}, {"x-max-priority": 3})
    publish(channel, queue, b"original", headers=K | after(20), priority=2)
    for _ in range(2):
        publish(channel, queue, b"while it waits", headers=K)
        message = get(channel, queue)
        publish(channel, queue, b"while it is out", headers=K)
        channel.basic_nack(message.tag)
    assert get(channel, queue, auto_ack=True).body == b"original"
    publish(channel, queue, b"afterwards", headers=K)
    assert view(queue)["discards"]["duplicate"] == 4


def test_a_policy_knows_only_the_keys_that_came_under_it(channel, queue, set_policy):
    publish(channel, queue, b"before", headers=K)
    set_policy(queue, REMEMBERING)
    publish(channel, queue, b"on", b"dropped", headers=K)
    set_policy(queue, REMEMBERING | {"x-max-length": 100})
    publish(channel, queue, b"dropped", headers=K)
    set_policy(queue, None)
    publish(channel, queue, b"off", headers=K)
    set_policy(queue, UNIQUE)
    publish(channel, queue, b"on again", b"dropped", headers=K)
    assert drain(channel, queue) == [b"before", b"on", b"off", b"on again"]
