"""Dead letters with nowhere to go wait in `leveret.parked`, where RabbitMQ would lose them."""

import pytest

from tests.support.messaging import (
    QUORUM,
    drain,
    drain_messages,
    get,
    numbered,
    publish,
    queue_exists,
    reject_next,
    take,
)
from tests.support.process import BrokerProcess
from tests.support.waiting import wait_until

pytestmark = pytest.mark.leveret_only

PARKED = "leveret.parked"
PARKED_BYTES_MAX = 100_000
AT_LEAST_ONCE = {"x-dead-letter-strategy": "at-least-once", "x-overflow": "reject-publish"}


@pytest.fixture
def broker(tmp_path):
    """Start a broker for each test, since they all share the one parking queue."""
    with BrokerProcess(tmp_path / "data", parked_bytes_max=PARKED_BYTES_MAX) as broker:
        yield broker
    assert "Traceback" not in broker.log(), broker.log()


@pytest.fixture
def broker_url(broker):
    return broker.url


@pytest.fixture
def dying_queue(new_queue):
    """Make queues in which every message dies on arrival, with no exchange to go to."""
    return lambda: new_queue({"x-dead-letter-exchange": "absent", "x-max-length": 0})


def next_parked(channel):
    wait_until(lambda: queue_exists(channel.connection, PARKED))
    return get(channel, PARKED)


def why(dead_letter):
    death = dead_letter.headers["x-death"][0]
    return dead_letter.headers["x-parked-reason"], death["queue"], death["reason"]


def test_the_durable_parking_queue_appears_on_first_need(connection, channel, new_queue):
    queue = new_queue({"x-dead-letter-exchange": "absent"})
    publish(channel, queue, b"stranded", message_id="m", headers={"mine": 1})
    assert not queue_exists(connection, PARKED)
    reject_next(channel, queue)
    dead_letter = next_parked(channel)
    assert why(dead_letter) == ("exchange_missing", queue, "rejected")
    assert (dead_letter.body, dead_letter.properties.message_id) == (b"stranded", "m")
    assert dead_letter.headers["mine"] == 1
    assert channel.queue_declare(PARKED, durable=True).method.queue == PARKED


def test_a_dead_letter_with_no_route_is_parked(channel, new_queue, new_exchange):
    queue = new_queue({"x-dead-letter-exchange": new_exchange(), "x-message-ttl": 0})
    publish(channel, queue, b"stranded")
    assert why(next_parked(channel)) == ("no_route", queue, "expired")


def test_a_dead_letter_that_its_target_refuses_is_parked(channel, new_queue):
    full = new_queue({"x-max-length": 0, "x-overflow": "reject-publish"})
    queue = new_queue({"x-dead-letter-exchange": "", "x-dead-letter-routing-key": full})
    publish(channel, queue, b"stranded")
    reject_next(channel, queue)
    assert why(next_parked(channel)) == ("target_full", queue, "rejected")


def test_a_dead_letter_caught_in_a_cycle_is_parked(channel, new_queue):
    queue = new_queue({"x-dead-letter-exchange": "", "x-message-ttl": 1})
    publish(channel, queue, b"stranded")
    assert why(next_parked(channel)) == ("cycle", queue, "expired")
    assert drain(channel, queue) == []


def test_a_message_past_its_delivery_limit_is_parked_if_there_is_no_exchange(channel, new_queue):
    queue = new_queue({"x-delivery-limit": 0})
    publish(channel, queue, b"poison")
    channel.basic_nack(get(channel, queue).tag)
    assert why(next_parked(channel)) == ("delivery_limit", queue, "delivery_limit")


@pytest.mark.parametrize(
    "arguments", [{}, {"x-dead-letter-exchange": "absent", "x-park": False}], ids=str
)
def test_a_queue_with_no_exchange_or_that_opts_out_parks_nothing(
    channel, new_queue, dying_queue, arguments
):
    queue = new_queue(arguments)
    publish(channel, queue, b"expired", expiration="0")
    publish(channel, queue, b"rejected")
    reject_next(channel, queue)
    publish(channel, dying_queue(), b"sentinel")
    assert next_parked(channel).body == b"sentinel"
    assert drain(channel, PARKED) == []


def test_parked_dead_letters_come_out_oldest_first(channel, dying_queue):
    origins = [dying_queue(), dying_queue()]
    for index, body in enumerate(numbered(6)):
        publish(channel, origins[index % 2], body)
    assert [next_parked(channel).body for _ in range(6)] == numbered(6)


def test_the_bound_evicts_from_the_origin_that_holds_most(channel, dying_queue):
    quiet, noisy = dying_queue(), dying_queue()
    publish(channel, quiet, b"precious")
    publish(channel, noisy, *[bytes(10_000)] * 30)
    dead_letters = drain_messages(channel, PARKED)
    assert dead_letters[0].body == b"precious"
    assert (
        PARKED_BYTES_MAX / 2
        < sum(len(dead_letter.body) for dead_letter in dead_letters)
        <= PARKED_BYTES_MAX
    )


def test_a_deleted_parking_queue_comes_back_when_needed(channel, dying_queue):
    origin = dying_queue()
    publish(channel, origin, b"deleted")
    channel.queue_delete(PARKED)
    publish(channel, origin, b"parked")
    assert next_parked(channel).body == b"parked"


def test_parking_is_logged_at_a_limited_rate(broker, wire, channel, dying_queue):
    origin = dying_queue()
    wire.publish_burst(origin, numbered(100))
    next_parked(channel)
    take(channel, PARKED, 99)
    assert wait_until(lambda: broker.log().count(origin)) < 20


@pytest.mark.parametrize("kind", [{}, QUORUM], ids=["classic", "quorum"])
def test_at_least_once_holds_a_dead_letter_until_it_has_somewhere_to_go(
    connection, channel, new_queue, name, kind
):
    route = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": name}
    queue = new_queue(kind | AT_LEAST_ONCE | route, durable=True)
    publish(channel, queue, b"patient")
    reject_next(channel, queue)
    assert drain(channel, queue) == []
    channel.queue_declare(name)
    assert get(channel, name).headers["x-death"][0]["count"] == 1
    assert not queue_exists(connection, PARKED)
