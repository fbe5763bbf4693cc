"""Dead-lettering, and the `x-death` history that it writes."""

from datetime import UTC, datetime, timedelta

import pytest
from pika import spec

from tests.support.messaging import (
    HOUR_MS,
    drain,
    get,
    numbered,
    publish,
    reject_next,
    take,
    wait_for_depth,
)


def leading_to(queue):
    return {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": queue}


def history(message):
    return [(d["queue"], d["reason"], d["count"]) for d in message.headers["x-death"]]


def summary(message, which):
    return [message.headers[f"x-{which}-death-{key}"] for key in ("queue", "reason", "exchange")]


@pytest.fixture
def mortal(new_queue, to_graveyard):
    return new_queue(to_graveyard)


@pytest.fixture
def retry_loop(channel, new_queue, name):
    """Declare a work queue whose rejects wait in a second queue and then come back."""
    retry_queue = new_queue(leading_to(name) | {"x-message-ttl": 1})
    channel.queue_declare(name, arguments=leading_to(retry_queue))
    return name, retry_queue


def test_a_rejected_message_tells_how_it_died(channel, new_exchange, mortal, graveyard):
    exchange = new_exchange()
    channel.queue_bind(mortal, exchange, "k")
    publish(channel, "k", b"dead", exchange=exchange, headers={"mine": 1}, message_id="m")
    reject_next(channel, mortal)

    dead_letter = get(channel, graveyard)
    assert (dead_letter.body, dead_letter.properties.message_id, dead_letter.headers["mine"]) == (
        b"dead",
        "m",
        1,
    )
    assert (dead_letter.method.exchange, dead_letter.method.routing_key) == ("", graveyard)
    assert summary(dead_letter, "first") == [mortal, "rejected", exchange]
    [death] = dead_letter.headers["x-death"]
    assert abs(death.pop("time") - datetime.now(UTC)) < timedelta(hours=1)
    assert death == {
        "count": 1,
        "reason": "rejected",
        "queue": mortal,
        "exchange": exchange,
        "routing-keys": ["k"],
    }


def test_the_death_record_uses_the_field_types_of_rabbitmq(wire, channel, mortal, graveyard):
    publish(channel, mortal, b"dead")
    reject_next(channel, mortal)
    wait_for_depth(channel, graveyard, 1)
    wire.call(1, spec.Basic.Get(queue=graveyard))
    properties, _chunks = wire.read_content()
    for field in [b"x-deathA", b"countl", b"reasonS", b"queueS", b"timeT", b"routing-keysA"]:
        assert bytes([len(field) - 1]) + field in properties


def test_a_multiple_nack_dead_letters_in_order(channel, mortal, graveyard):
    publish(channel, mortal, *numbered(5))
    channel.basic_nack(take(channel, mortal, 5)[-1].tag, multiple=True, requeue=False)
    assert [dead_letter.body for dead_letter in take(channel, graveyard, 5)] == numbered(5)


@pytest.mark.parametrize(
    ("arguments", "reason"), [({"x-message-ttl": 0}, "expired"), ({"x-max-length": 0}, "maxlen")]
)
def test_the_broker_gives_its_reason(
    channel, new_queue, graveyard, to_graveyard, arguments, reason
):
    queue = new_queue(to_graveyard | arguments)
    publish(channel, queue, b"dead")
    assert history(get(channel, graveyard)) == [(queue, reason, 1)]


def test_ack_purge_and_deletion_make_no_dead_letters(channel, mortal, graveyard):
    publish(channel, mortal, b"acked", b"purged")
    channel.basic_ack(get(channel, mortal).tag)
    channel.queue_purge(mortal)
    publish(channel, mortal, b"deleted")
    channel.queue_delete(mortal)
    assert drain(channel, graveyard) == []


def test_expiration_moves_into_the_death_record(channel, mortal, graveyard):
    publish(channel, mortal, b"dead", expiration=str(HOUR_MS))
    reject_next(channel, mortal)
    dead_letter = get(channel, graveyard)
    assert dead_letter.properties.expiration is None
    assert dead_letter.headers["x-death"][0]["original-expiration"] == str(HOUR_MS)


@pytest.mark.parametrize("size", [4, 2_000_000])
def test_a_persistent_message_stays_whole_and_persistent(channel, new_queue, size):
    graveyard = new_queue(durable=True)
    queue = new_queue(leading_to(graveyard), durable=True)
    publish(channel, queue, b"x" * size, delivery_mode=2)
    reject_next(channel, queue)
    dead_letter = get(channel, graveyard)
    assert (dead_letter.body.count(b"x"), dead_letter.properties.delivery_mode) == (size, 2)


def test_the_original_keys_route_a_dead_letter(channel, new_exchange, new_queue, bound_queue):
    exchange = new_exchange()
    queue = new_queue({"x-dead-letter-exchange": exchange})
    targets = [bound_queue(exchange, key) for key in (queue, "cc", "bcc")]
    publish(channel, queue, b"dead", headers={"CC": ["cc"], "BCC": ["bcc"]})
    reject_next(channel, queue)
    for target in targets:
        dead_letter = get(channel, target)
        assert (dead_letter.method.exchange, dead_letter.method.routing_key) == (exchange, queue)
        assert (dead_letter.headers["CC"], dead_letter.headers.get("BCC")) == (["cc"], None)
        assert dead_letter.headers["x-death"][0]["routing-keys"] == [queue, "cc"]


def test_a_dead_letter_key_replaces_all_the_keys(channel, mortal, graveyard, queue):
    publish(channel, mortal, b"dead", headers={"CC": [queue]})
    reject_next(channel, mortal)
    dead_letter = get(channel, graveyard)
    assert dead_letter.headers["x-death"][0]["routing-keys"] == [mortal, queue]
    assert drain(channel, queue) == [b"dead"]  # Only the original copy.


@pytest.mark.leveret_only
def test_a_dead_letter_is_not_redelivered_and_drops_the_replaced_cc(channel, mortal, graveyard):
    publish(channel, mortal, b"dead", headers={"CC": ["other"]})
    reject_next(channel, mortal)
    dead_letter = get(channel, graveyard)
    assert not dead_letter.redelivered
    assert "CC" not in dead_letter.headers


def test_the_copy_in_another_queue_is_untouched(channel, mortal, graveyard, queue):
    publish(channel, mortal, b"shared", headers={"CC": [queue]})
    reject_next(channel, mortal)
    get(channel, graveyard)
    assert get(channel, queue).headers == {"CC": [queue]}


def test_the_exchange_is_looked_up_at_the_time_of_death(channel, new_queue, bound_queue, name):
    queue = new_queue({"x-dead-letter-exchange": name})
    publish(channel, queue, b"dead")
    channel.exchange_declare(name, "fanout", internal=True)
    target = bound_queue(name)
    reject_next(channel, queue)
    assert get(channel, target).body == b"dead"


def test_a_dead_letter_follows_an_alternate_exchange(channel, new_exchange, new_queue, bound_queue):
    spare = new_exchange("fanout")
    target = bound_queue(spare)
    exchange = new_exchange("direct", {"alternate-exchange": spare})
    publish(channel, new_queue({"x-dead-letter-exchange": exchange, "x-max-length": 0}), b"dead")
    assert get(channel, target).body == b"dead"


def test_a_headers_exchange_can_route_by_the_reason(channel, new_exchange, new_queue, bound_queue):
    exchange = new_exchange("headers")
    target = bound_queue(exchange, "", {"x-match": "all-with-x", "x-first-death-reason": "maxlen"})
    publish(channel, new_queue({"x-dead-letter-exchange": exchange, "x-max-length": 0}), b"dead")
    assert get(channel, target).body == b"dead"


def test_deaths_are_listed_newest_first_and_the_first_is_remembered(
    channel, new_queue, mortal, graveyard
):
    origin = new_queue(leading_to(mortal) | {"x-message-ttl": 0})
    publish(channel, origin, b"twice")
    reject_next(channel, mortal)
    dead_letter = get(channel, graveyard)
    assert history(dead_letter) == [(mortal, "rejected", 1), (origin, "expired", 1)]
    assert summary(dead_letter, "first") == [origin, "expired", ""]


def test_a_retry_loop_with_a_rejection_goes_round_and_counts(channel, retry_loop):
    work, retry_queue = retry_loop
    publish(channel, work, b"stubborn")
    for _ in range(3):
        reject_next(channel, work)
    assert history(get(channel, work)) == [(retry_queue, "expired", 3), (work, "rejected", 3)]


def test_a_repeated_death_moves_to_the_front(channel, new_exchange, new_queue, queue):
    exchange = new_exchange("fanout")
    first, second = (new_queue({"x-dead-letter-exchange": exchange}) for _ in range(2))
    publish(channel, first, b"wanderer")
    for source, target in [(first, second), (second, first), (first, queue)]:
        channel.queue_bind(target, exchange)
        reject_next(channel, source)
        wait_for_depth(channel, target, 1)
        channel.queue_unbind(target, exchange, "")
    assert history(get(channel, queue)) == [(first, "rejected", 2), (second, "rejected", 1)]


@pytest.mark.leveret_only
def test_a_republished_message_continues_its_count(channel, mortal, graveyard):
    headers = None
    for _ in range(3):
        publish(channel, mortal, b"again", headers=headers)
        reject_next(channel, mortal)
        dead_letter = get(channel, graveyard)
        headers = dead_letter.headers
    assert history(dead_letter) == [(mortal, "rejected", 3)]


def test_a_cycle_without_a_rejection_is_cut_but_other_queues_get_the_dead_letter(
    channel, new_exchange, new_queue, bound_queue
):
    exchange = new_exchange("fanout")
    looping = new_queue({"x-dead-letter-exchange": exchange, "x-max-length": 1})
    channel.queue_bind(looping, exchange)
    witness = bound_queue(exchange)
    publish(channel, looping, b"old", b"new")
    assert history(get(channel, witness)) == [(looping, "maxlen", 1)]
    assert drain(channel, looping) == [b"new"]
    assert drain(channel, witness) == []


@pytest.mark.leveret_only
@pytest.mark.parametrize("junk", ["text", [1, "two"], [{"count": "many"}]], ids=str)
def test_a_malformed_x_death_does_not_stop_dead_lettering(channel, mortal, graveyard, junk):
    publish(channel, mortal, b"dead", headers={"x-death": junk})
    reject_next(channel, mortal)
    newest = get(channel, graveyard).headers["x-death"][0]
    assert (newest["queue"], newest["count"]) == (mortal, 1)


@pytest.mark.leveret_only
def test_the_last_death_has_headers_of_its_own(channel, new_queue, mortal, graveyard):
    origin = new_queue(leading_to(mortal) | {"x-message-ttl": 0})
    publish(channel, origin, b"twice")
    reject_next(channel, mortal)
    assert summary(get(channel, graveyard), "last") == [mortal, "rejected", ""]
