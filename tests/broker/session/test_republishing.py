"""A publish starts cycle detection anew, whatever `x-death` the message carries."""

import pytest

from tests.management.client import Api
from tests.support.messaging import drain, get, numbered, publish
from tests.support.running import Broker


def leading_to(queue, ttl_ms=1):
    expiring = {} if ttl_ms is None else {"x-message-ttl": ttl_ms}
    return {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": queue} | expiring


def died_in(*queues):
    return {"x-death": [{"queue": name, "reason": "expired", "count": 1} for name in queues]}


def history(message):
    return [(death["queue"], death["count"]) for death in message.headers["x-death"]]


@pytest.fixture(scope="module")
def own_broker(tmp_path_factory):
    with Broker(tmp_path_factory.mktemp("republishing") / "data") as running:
        yield running


@pytest.fixture
def broker(own_broker):
    """A broker of its own, with no queues."""
    api = Api.of(own_broker)
    for name in api.names("queues"):
        api.delete(f"queues/%2F/{name}")
    return own_broker


@pytest.fixture
def chain(new_queue, queue):
    """Three queues with a TTL, as in Celery's native delays. The last leads to `queue`."""
    third = new_queue(leading_to(queue))
    second = new_queue(leading_to(third))
    return new_queue(leading_to(second)), second, third


@pytest.mark.leveret_only
@pytest.mark.parametrize("way", ["plain", "transaction", "delayed", "with BCC"])
def test_a_retry_passes_the_same_delay_queues_again(plain_channel, queue, chain, way):
    channel, headers = plain_channel, {}
    extra = {"delayed": {"x-deliver-after": 1}, "with BCC": {"BCC": ["nowhere", 7]}}.get(way, {})
    if way == "transaction":
        channel.tx_select()
    for attempt in (1, 2, 3):
        publish(channel, chain[0], b"task", headers=headers | extra)
        if way == "transaction":
            channel.tx_commit()
        task = get(channel, queue, auto_ack=True)
        assert history(task) == [(name, attempt) for name in reversed(chain)]
        headers = task.headers


def test_a_consumer_sees_the_header_as_it_was_published(channel, queue):
    publish(channel, queue, b"task", headers=died_in("a", queue))
    assert get(channel, queue).headers == died_in("a", queue)


def test_bcc_still_routes_a_republished_dead_letter(channel, new_exchange, new_queue, queue):
    exchange = new_exchange("direct")
    channel.queue_bind(queue, exchange, "hidden")
    mortal = new_queue({"x-dead-letter-exchange": exchange, "x-message-ttl": 1})
    publish(channel, mortal, b"task", headers=died_in(queue) | {"BCC": ["hidden"]})
    assert "BCC" not in get(channel, queue).headers


@pytest.mark.leveret_only
@pytest.mark.parametrize("earlier", ["", "a", "b", "ab", "ba", "abab", "xbya"])
def test_a_real_cycle_is_cut_after_one_round(broker, earlier):
    channel = broker.channel()
    for name, following in ("ab", "ba"):
        channel.queue_declare(name, arguments=leading_to(following))
    channel.queue_declare("leveret.parked", durable=True)
    publish(channel, "a", b"task", headers=died_in(*earlier) | {"BCC": [1000]})
    parked = get(channel, "leveret.parked")
    assert parked.headers["x-parked-reason"] == "cycle"
    assert history(parked)[:2] == [(name, 1 + (name in earlier)) for name in "ba"]


@pytest.mark.leveret_only
@pytest.mark.parametrize("ending", ["kill", "stop"])
def test_it_holds_across_a_restart_between_two_delay_queues(broker, ending):
    channel, bodies = broker.channel(), numbered(3)
    channel.queue_declare("work", durable=True)
    full = {"x-max-length": len(bodies)}
    for name, following in (("a", "b"), ("b", "c")):
        channel.queue_declare(name, durable=True, arguments=leading_to(following, None) | full)
    channel.queue_declare("c", durable=True, arguments=leading_to("work"))
    publish(channel, "a", *bodies * 2, headers=died_in("c", "b", "a"), delivery_mode=2)
    channel = broker.restart(ending).channel()
    publish(channel, "a", *[b"filler"] * 2 * len(bodies))
    assert [get(channel, "work").body for _ in bodies * 2] == bodies * 2


@pytest.mark.leveret_only
def test_a_move_by_an_operator_counts_as_a_publish(broker):
    channel = broker.channel()
    for name in ("failed", "leveret.parked"):
        channel.queue_declare(name, durable=True)
    for name, following in (("a", "b"), ("b", "failed")):
        channel.queue_declare(name, arguments=leading_to(following))
    publish(channel, "a", b"task")
    channel.basic_reject(get(channel, "failed").tag)
    Api.of(broker).send("POST", "queues/%2F/failed/move", {"destination": "a"})
    assert history(get(channel, "failed")) == [("b", 2), ("a", 2)]
    assert drain(channel, "leveret.parked") == []
