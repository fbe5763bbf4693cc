"""The exchange type `x-delayed-message`, and how frameworks use it."""

import struct

import pytest
from pika import spec

from tests.broker.queue.features.helpers import UNIQUE, bodies_of, keyed, now_ms
from tests.support.messaging import (
    HOUR_MS,
    closes_channel,
    depth,
    drain,
    get,
    is_routed,
    publish,
    reject_next,
    take,
    the_exchange,
    try_get,
    wait_for_depth,
)
from tests.support.waiting import wait_until
from tests.support.wire import headers_property, table

pytestmark = pytest.mark.leveret_only

DELAYED = "x-delayed-message"
SOON = {"x-delay": 20}
SEND_BACK = "queues/%2F/leveret.parked/move"


@pytest.mark.parametrize(
    ("kind", "key", "binding"),
    [
        ("direct", "a.b", None),
        ("topic", "a.*", None),
        ("fanout", "", None),
        ("headers", "", {"colour": "red"}),
    ],
)
def test_it_routes_as_its_inner_type(channel, new_exchange, bound_queue, kind, key, binding):
    exchange = new_exchange(DELAYED, {"x-delayed-type": kind})
    queue, began_ms = bound_queue(exchange, key, binding), now_ms()
    publish(channel, "a.b", b"", exchange=exchange, headers={"x-delay": 40, "colour": "red"})
    message = get(channel, queue)
    assert now_ms() >= began_ms + 40
    assert (message.method.exchange, message.method.routing_key) == (exchange, "a.b")
    assert message.headers == {"x-delay": -40, "colour": "red"}


@pytest.mark.parametrize("headers", [None, {"x-delay": 0}, {"x-delay": -5000}])
def test_without_a_positive_delay_it_routes_at_once(
    channel, delayed_exchange, bound_queue, headers
):
    queue = bound_queue(delayed_exchange)
    publish(channel, "", b"", exchange=delayed_exchange, headers=headers)
    assert try_get(channel, queue).properties.headers == headers
    assert not is_routed(channel, "unbound", delayed_exchange, headers=headers)


@pytest.mark.parametrize(
    ("sent", "delivered"),
    [
        (b"I" + struct.pack(">i", 9), b"I" + struct.pack(">i", -9)),  # A Java Integer
        (b"l" + struct.pack(">q", 9), b"l" + struct.pack(">q", -9)),  # A Java or .NET long
        (b"b\x09", b"l" + struct.pack(">q", -9)),
        (b"d" + struct.pack(">d", 9), b"l" + struct.pack(">q", -9)),
        (b"S\0\0\0\x019", b"l" + struct.pack(">q", -9)),
    ],
)
def test_an_int_stays_an_int_and_a_long_a_long(
    channel, wire, delayed_exchange, bound_queue, sent, delivered
):
    queue = bound_queue(delayed_exchange)
    wire.publish("", b"", headers_property(table({b"x-delay": sent})), delayed_exchange)
    wait_for_depth(channel, queue, 1)
    wire.call(1, spec.Basic.Get(queue=queue))
    assert wire.read_content()[0] == headers_property(table({b"x-delay": delivered}))


def test_each_due_message_takes_the_route_of_its_moment(channel, delayed_exchange, bound_queue):
    first = bound_queue(delayed_exchange, "a")
    publish(channel, "a", b"1", exchange=delayed_exchange, headers=SOON)
    assert get(channel, first).body == b"1"
    second, other = bound_queue(delayed_exchange, "a"), bound_queue(delayed_exchange, "b")
    channel.queue_unbind(first, delayed_exchange, "a")
    for key in "ab":
        publish(channel, key, key.encode(), exchange=delayed_exchange, headers=SOON)
    assert [get(channel, queue).body for queue in (second, other)] == [b"a", b"b"]
    assert depth(channel, first) == 0


def test_the_topology_of_masstransit(channel, new_name):
    endpoint, delay = new_name(), new_name()
    channel.exchange_declare(endpoint, "fanout", durable=True)
    channel.queue_declare(endpoint, durable=True)
    channel.queue_bind(endpoint, endpoint, "")
    channel.exchange_declare(delay, DELAYED, durable=True, arguments={"x-delayed-type": "fanout"})
    channel.exchange_bind(endpoint, delay)
    publish(channel, "", b"scheduled", exchange=delay, headers=SOON, mandatory=True)
    message = get(channel, endpoint)
    # A redelivery is a copy with the old headers, and the delay set anew.
    publish(channel, "", b"again", exchange=delay, headers=message.headers | {"x-delay": 30})
    assert get(channel, endpoint).headers == {"x-delay": -30}


def test_an_exchange_and_a_queue_of_one_name_wait_apart(channel, delayed_exchange, api, view):
    name = delayed_exchange
    channel.queue_declare(name, durable=True)
    channel.queue_bind(name, name, "")
    publish(channel, "", b"held", exchange=name, headers={"x-delay": HOUR_MS})
    publish(channel, "", b"due", exchange=name, headers=SOON)
    assert get(channel, name).body == b"due"
    assert view(name)["messages_delayed"] == channel.queue_purge(name).method.message_count == 0
    assert api.get(f"exchanges/%2F/{name}")["messages_delayed"] == 1


def test_behind_another_exchange_it_delays_only_its_own_share(
    channel, new_exchange, delayed_exchange, bound_queue
):
    front, second = new_exchange("fanout"), new_exchange(DELAYED, {"x-delayed-type": "fanout"})
    channel.exchange_bind(delayed_exchange, front)
    channel.exchange_bind(second, delayed_exchange)
    prompt, late = bound_queue(front), bound_queue(second)
    publish(channel, "", b"once", exchange=front, headers=SOON)
    assert try_get(channel, prompt).headers == SOON
    assert get(channel, late).headers == {"x-delay": -20}
    assert depth(channel, prompt) == depth(channel, late) == 0


def test_copies_and_the_alternate_exchange_apply_when_due(channel, new_exchange, bound_queue):
    alternate = new_exchange("fanout")
    exchange = new_exchange(DELAYED, {"x-delayed-type": "direct", "alternate-exchange": alternate})
    hidden, rest = bound_queue(exchange, "hidden"), bound_queue(alternate)
    publish(channel, "x", b"blind", exchange=exchange, headers=SOON | {"BCC": ["hidden"]})
    publish(channel, "x", b"stray", exchange=exchange, headers=SOON)
    assert (get(channel, hidden).body, get(channel, rest).body) == (b"blind", b"stray")


@pytest.mark.parametrize(
    "arguments", [{}, {"x-delayed-type": "nonsense"}, {"x-delayed-type": DELAYED}]
)
def test_it_needs_an_inner_type(channel, name, arguments):
    cause = "it must be an existing exchange type"
    with closes_channel(
        channel, 406, f"invalid arg 'x-delayed-type' for {the_exchange(name)}: {cause}"
    ):
        channel.exchange_declare(name, DELAYED, arguments=arguments)


def test_a_bad_delay_is_refused_only_by_a_delayed_exchange(channel, queue, delayed_exchange):
    publish(channel, queue, b"", headers={"x-delay": "soon"})
    assert depth(channel, queue) == 1
    with closes_channel(
        channel, 406, "invalid header 'x-delay': expected milliseconds, got 'soon'"
    ):
        publish(channel, "", b"", exchange=delayed_exchange, headers={"x-delay": "soon"})


def test_duplicates_are_dropped_when_due(channel, delayed_exchange, new_queue):
    queue = new_queue(UNIQUE)
    channel.queue_bind(queue, delayed_exchange, "")
    publish(channel, "", b"1", b"2", exchange=delayed_exchange, headers=SOON | keyed("k"))
    publish(channel, "", b"end", exchange=delayed_exchange, headers=SOON)
    assert bodies_of(take(channel, queue, 2)) == [b"1", b"end"]


def test_a_message_with_no_route_when_due_is_parked(channel, delayed_exchange, parked):
    publish(channel, "key", b"lost", exchange=delayed_exchange, headers=SOON, mandatory=True)
    assert get(channel, parked, auto_ack=True).headers["x-parked-reason"] == "no_route"


def test_only_the_full_queue_gets_its_parked_copy_back(
    channel, api, delayed_exchange, new_queue, bound_queue, parked
):
    roomy = bound_queue(delayed_exchange)
    full = new_queue({"x-max-length": 1, "x-overflow": "reject-publish"})
    channel.queue_bind(full, delayed_exchange, "")
    publish(channel, full, b"filler")
    publish(channel, "", b"due", exchange=delayed_exchange, headers=SOON)
    wait_for_depth(channel, parked, 1)
    assert api.post(SEND_BACK)["problem"].endswith("is full")
    assert drain(channel, full) == [b"filler"]
    assert api.post(SEND_BACK)["moved"] == 1
    assert drain(channel, full) == drain(channel, roomy) == [b"due"]


def test_a_parked_message_is_sent_back_through_the_exchange_that_held_it(
    channel, api, new_exchange, delayed_exchange, bound_queue, parked
):
    front = new_exchange("fanout")
    channel.exchange_bind(delayed_exchange, front)
    prompt = bound_queue(front)
    publish(channel, "key", b"once", exchange=front, headers=SOON)
    wait_for_depth(channel, parked, 1)
    assert api.post(SEND_BACK) == {"moved": 0, "skipped": 1, "problem": ""}
    queues = [bound_queue(delayed_exchange, "key") for _ in range(2)]
    assert api.post(SEND_BACK, origin="another")["moved"] == 0
    assert api.post(SEND_BACK, origin=delayed_exchange)["moved"] == 1
    assert [try_get(channel, queue).headers for queue in queues] == [{"x-delay": -20}] * 2
    assert (depth(channel, prompt), depth(channel, parked)) == (1, 0)


def test_a_dead_letter_can_be_delayed_and_is_no_duplicate(channel, delayed_exchange, new_queue):
    queue = new_queue(UNIQUE | {"x-cache-ttl": HOUR_MS, "x-dead-letter-exchange": delayed_exchange})
    channel.queue_bind(queue, delayed_exchange, queue)
    publish(channel, queue, b"", headers=SOON | keyed("k"))
    reject_next(channel, queue)
    assert get(channel, queue).headers["x-delay"] == -20


def test_deleting_it_counts_what_it_held(channel, api, delayed_exchange):
    def deleted():
        return api.get("vhosts/%2F")["discards"]["queue_deleted"]

    before = deleted()
    publish(channel, "", b"1", b"2", exchange=delayed_exchange, headers={"x-delay": HOUR_MS})
    channel.exchange_delete(delayed_exchange)
    assert wait_until(lambda: deleted() - before) == 2
