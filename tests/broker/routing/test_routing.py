"""Routing by each built-in exchange type, and by CC and BCC."""

import struct

import pytest
from pika import spec

from tests.support.messaging import closes_channel, drain, get, is_routed, publish
from tests.support.wire import headers_property, method_frame_with_table, table


def test_the_default_exchange_routes_by_queue_name(channel, name):
    assert not is_routed(channel, name)
    channel.queue_declare(name)
    publish(channel, name, b"hello")
    message = get(channel, name)
    assert (message.method.exchange, message.method.routing_key) == ("", name)
    channel.queue_delete(name)
    assert not is_routed(channel, name)


def test_a_direct_exchange_routes_to_every_queue_with_that_key(channel, new_exchange, bound_queue):
    exchange = new_exchange("direct")
    queues = [bound_queue(exchange, key) for key in ["red", "red", "Red", "#", ""]]
    publish(channel, "red", b"red", exchange=exchange)
    publish(channel, "", b"blank", exchange=exchange)
    assert [drain(channel, queue) for queue in queues] == [[b"red"], [b"red"], [], [], [b"blank"]]


def test_a_fanout_exchange_ignores_keys(channel, new_exchange, bound_queue):
    exchange = new_exchange("fanout")
    queues = [bound_queue(exchange, key) for key in ["a", "b", ""]]
    publish(channel, "c", b"all", exchange=exchange)
    assert [drain(channel, queue) for queue in queues] == [[b"all"]] * 3


def test_a_routing_key_need_not_be_utf8(channel, new_exchange, bound_queue):
    exchange = new_exchange("topic")
    queue = bound_queue(exchange, "#")
    publish(channel, b"a.\xff", b"odd", exchange=exchange)
    assert get(channel, queue).method.routing_key == b"a.\xff"


TOPIC_KEYS = ["", "a", "b", "a*", "ab", "a.b", "a.", ".", "a..b", "a.b.c", "a.x.y.b"]


@pytest.mark.parametrize(
    ("pattern", "matched"),
    [
        ("", [""]),
        ("a.b", ["a.b"]),
        ("a*", ["a*"]),
        ("#", TOPIC_KEYS),
        ("#.#", TOPIC_KEYS),
        ("*", ["a", "b", "a*", "ab"]),
        ("*.*", ["a.b", "a.", "."]),
        ("*.#", TOPIC_KEYS[1:]),
        ("a.*", ["a.b", "a."]),
        ("a.#", ["a", "a.b", "a.", "a..b", "a.b.c", "a.x.y.b"]),
        ("#.b", ["b", "a.b", "a..b", "a.x.y.b"]),
        ("a.*.b", ["a..b"]),
        ("a..b", ["a..b"]),
        ("a.#.b", ["a.b", "a..b", "a.x.y.b"]),
        ("#.b.#", ["b", "a.b", "a..b", "a.b.c", "a.x.y.b"]),
        pytest.param("#.a.#.*.#.b.#", ["a..b", "a.x.y.b"], marks=pytest.mark.leveret_only),
    ],
)
def test_a_topic_pattern_matches_by_words(channel, new_exchange, bound_queue, pattern, matched):
    exchange = new_exchange("topic")
    bound_queue(exchange, pattern)
    assert [key for key in TOPIC_KEYS if is_routed(channel, key, exchange)] == matched


def test_unbinding_a_topic_pattern_spares_those_that_overlap_it(channel, new_exchange, bound_queue):
    exchange = new_exchange("topic")
    short, long = bound_queue(exchange, "a.#"), bound_queue(exchange, "a.#.c")
    channel.queue_unbind(short, exchange, "a.#")
    publish(channel, "a.b.c", b"long", exchange=exchange)
    assert (drain(channel, short), drain(channel, long)) == ([], [b"long"])


@pytest.mark.leveret_only
def test_many_hashes_in_a_pattern_do_not_make_matching_explode(channel, new_exchange, bound_queue):
    exchange = new_exchange("topic")
    bound_queue(exchange, "#.a." * 30 + "z")
    assert not is_routed(channel, "a." * 100 + "y", exchange)
    assert is_routed(channel, "a." * 100 + "z", exchange)


@pytest.mark.parametrize(
    ("binding", "headers", "matches"),
    [
        ({"a": 1, "b": 2}, {"a": 1, "b": 2, "c": 3}, True),
        ({"a": 1, "b": 2}, {"a": 1}, False),
        ({"x-match": "all", "a": 1, "b": 2}, {"a": 1, "b": 3}, False),
        ({"x-match": "any", "a": 1, "b": 2}, {"a": 0, "b": 2}, True),
        ({"x-match": "any", "a": 1, "b": 2}, {"a": 2, "b": 1}, False),
        ({"x-match": "all", "x-a": 1}, {"x-a": 2}, True),
        ({"x-match": "any", "x-a": 1}, {"x-a": 1}, False),
        ({"x-match": "all-with-x", "x-a": 1, "b": 2}, {"x-a": 1, "b": 2}, True),
        ({"x-match": "all-with-x", "x-a": 1, "b": 2}, {"b": 2}, False),
        ({"x-match": "any-with-x", "x-a": 1, "b": 2}, {"x-a": 1}, True),
        ({}, None, True),
        ({"x-match": "all"}, {"a": 1}, True),
        ({"x-match": "any"}, {"a": 1}, False),
        ({"a": 1}, None, False),
        ({"a": None}, {"a": "anything"}, True),
        ({"a": None}, {"b": "anything"}, False),
        ({"a": 1}, {"a": "1"}, False),
        ({"a": 1}, {"a": True}, False),
        ({"a": True}, {"a": True}, True),
        ({"a": [1, "b"]}, {"a": [1, "b"]}, True),
    ],
    ids=str,
)
def test_a_headers_exchange_compares_headers(
    channel, new_exchange, bound_queue, binding, headers, matches
):
    exchange = new_exchange("headers")
    bound_queue(exchange, "unused", binding)
    assert is_routed(channel, "", exchange, headers=headers) == matches


def test_each_publish_is_routed_by_its_own_headers(channel, new_exchange, bound_queue):
    exchange = new_exchange("headers")
    queues = [bound_queue(exchange, "", {"n": number}) for number in (1, 2)]
    for number in (1, 2, 1):
        publish(channel, "same", b"%d" % number, exchange=exchange, headers={"n": number})
    assert [drain(channel, queue) for queue in queues] == [[b"1", b"1"], [b"2"]]


@pytest.mark.parametrize(
    ("letter", "layout"),
    [("b", "b"), ("B", "B"), ("s", "h"), ("u", "H"), ("I", "i"), ("i", "I"), ("l", "q")],
)
def test_header_matching_ignores_integer_width(wire, new_exchange, letter, layout):
    exchange, queue = new_exchange("headers"), wire.declare_queue()
    bind = spec.Queue.Bind(queue=queue, exchange=exchange)
    wire.send(method_frame_with_table(1, bind, table({b"n": b"s" + struct.pack(">h", 7)})))
    wire.expect(spec.Queue.BindOk)
    seven = letter.encode() + struct.pack(f">{layout}", 7)
    wire.publish("", properties=headers_property(table({b"n": seven})), exchange=exchange)
    assert isinstance(wire.call(1, spec.Basic.Get(queue=queue)), spec.Basic.GetOk)


@pytest.mark.parametrize(
    ("value", "complaint"),
    [
        ("most", 'value <<"most">>; expected all, any, all-with-x, or any-with-x'),
        (1, "type signedint (value 1); expected longstr"),
    ],
)
def test_a_bad_x_match_is_refused(channel, queue, value, complaint):
    with closes_channel(channel, 406, f"Invalid x-match field {complaint}"):
        channel.queue_bind(queue, "amq.headers", "", {"x-match": value})


def test_cc_and_bcc_are_more_keys_and_bcc_is_hidden(channel, new_exchange, bound_queue):
    exchange = new_exchange()
    queues = [bound_queue(exchange, key) for key in ["to", "cc", "bcc"]]
    headers = {"CC": ["cc", "unbound"], "BCC": ["bcc"], "other": 1}
    publish(channel, "to", b"memo", exchange=exchange, headers=headers)
    for queue in queues:
        message = get(channel, queue)
        assert message.method.routing_key == "to"
        assert message.headers == {"CC": ["cc", "unbound"], "other": 1}


def test_cc_gives_a_queue_one_copy_and_applies_to_that_message_only(channel, new_queue):
    first, second = new_queue(), new_queue()
    publish(channel, first, b"before")
    publish(channel, first, b"copied", headers={"CC": [first, second], "BCC": [second]})
    publish(channel, first, b"after")
    assert drain(channel, first) == [b"before", b"copied", b"after"]
    assert drain(channel, second) == [b"copied"]


def test_cc_keys_are_matched_against_topics(channel, new_exchange, bound_queue):
    exchange = new_exchange("topic")
    bound_queue(exchange, "audit.#")
    assert is_routed(channel, "orders.new", exchange, headers={"CC": [1, "audit.orders"]})


@pytest.mark.parametrize("header", ["CC", "BCC"])
def test_cc_and_bcc_must_be_arrays(channel, queue, header):
    detail = f'invalid message: {{unacceptable_type_in_header,"{header}",longstr}}'
    with closes_channel(channel, 406, detail):
        publish(channel, queue, b"memo", headers={header: "one key"})
