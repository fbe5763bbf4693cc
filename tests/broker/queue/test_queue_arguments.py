"""Which queue arguments a declare accepts, and how a redeclare compares them."""

import struct

import pytest
from pika import spec

from tests.support.messaging import HOUR_MS, QUORUM, closes_channel, drain, publish, the_queue
from tests.support.wire import method_frame_with_table, table

TTL_MS_MAX = 315_360_000_000
TUNING = [
    {"x-queue-mode": "lazy"},
    {"x-queue-version": 2},
    {"x-queue-master-locator": "client-local"},
]


def assert_works(channel, queue):
    publish(channel, queue, b"hello")
    assert drain(channel, queue) == [b"hello"]


def inequivalent(argument, queue, difference):
    return f"inequivalent arg '{argument}' for {the_queue(queue)}: received {difference}"


@pytest.mark.parametrize(
    ("argument", "value", "reason"),
    [
        ("x-expires", 0, "{value_zero,0}"),
        ("x-expires", -1, "{value_negative,-1}"),
        ("x-expires", TTL_MS_MAX + 1, "{value_too_large,315360000001}"),
        ("x-message-ttl", -1, "{value_negative,-1}"),
        ("x-message-ttl", TTL_MS_MAX + 1, "{value_too_large,315360000001}"),
        ("x-message-ttl", "1", '"expected integer, got longstr"'),
        ("x-message-ttl", 1.5, '"expected integer, got double"'),
        ("x-message-ttl", True, '"expected integer, got bool"'),
        ("x-max-length", -1, "{value_negative,-1}"),
        ("x-max-length", "1", '"expected integer, got longstr"'),
        ("x-max-length-bytes", -1, "{value_negative,-1}"),
        ("x-max-priority", -1, "{value_negative,-1}"),
        ("x-max-priority", 256, "{max_value_exceeded,256}"),
        ("x-overflow", "bogus", "invalid_overflow"),
        ("x-overflow", 1, "{unacceptable_type,signedint}"),
        ("x-queue-type", "bogus", "\"unsupported queue type 'bogus'\""),
        ("x-dead-letter-routing-key", "k", "routing_key_but_no_dlx_defined"),
        ("x-single-active-consumer", "yes", "{unacceptable_type,longstr}"),
    ],
)
def test_an_invalid_argument_is_refused(channel, name, argument, value, reason):
    with closes_channel(channel, 406, f"invalid arg '{argument}' for {the_queue(name)}: {reason}"):
        channel.queue_declare(name, arguments={argument: value})


def test_a_dead_letter_exchange_must_be_a_name(channel, name):
    detail = f"invalid type 'signedint' for arg 'x-dead-letter-exchange' in {the_queue(name)}"
    with closes_channel(channel, 406, detail):
        channel.queue_declare(name, arguments={"x-dead-letter-exchange": 1})


def test_the_largest_values_are_accepted(channel, new_queue):
    largest = {"x-message-ttl": TTL_MS_MAX, "x-expires": TTL_MS_MAX, "x-max-priority": 255}
    assert_works(channel, new_queue(largest))


@pytest.mark.parametrize(
    ("argument", "current", "received"),
    [
        ("x-message-ttl", 1000, 2000),
        ("x-expires", HOUR_MS, 2 * HOUR_MS),
        ("x-max-length", 1, 2),
        ("x-max-length-bytes", 1, 2),
        ("x-max-priority", 1, 2),
        ("x-overflow", "drop-head", "reject-publish"),
        ("x-dead-letter-exchange", "one", "two"),
        ("x-single-active-consumer", True, False),
        ("x-queue-type", "quorum", "classic"),
    ],
)
def test_a_redeclare_with_another_value_is_refused(channel, new_queue, argument, current, received):
    queue = new_queue({argument: current}, durable=True)
    difference = f"'{received}' but current is '{current}'".lower()
    with closes_channel(channel, 406, inequivalent(argument, queue, difference)):
        channel.queue_declare(queue, durable=True, arguments={argument: received})


def test_a_redeclare_that_omits_an_argument_is_refused(channel, new_queue):
    queue = new_queue({"x-overflow": "drop-head"})
    difference = "none but current is the value 'drop-head' of type 'longstr'"
    with closes_channel(channel, 406, inequivalent("x-overflow", queue, difference)):
        channel.queue_declare(queue)


def test_a_redeclare_that_adds_an_argument_is_refused(channel, queue):
    difference = "the value '1000' of type 'signedint' but current is none"
    with closes_channel(channel, 406, inequivalent("x-message-ttl", queue, difference)):
        channel.queue_declare(queue, arguments={"x-message-ttl": 1000})


@pytest.mark.parametrize("value", [b"b\x07", b"u\x00\x07", b"l" + struct.pack(">q", 7)], ids=repr)
def test_a_redeclare_may_use_another_integer_width(wire, new_queue, value):
    declare = spec.Queue.Declare(queue=new_queue({"x-max-length": 7}))
    wire.send(method_frame_with_table(1, declare, table({b"x-max-length": value})))
    assert isinstance(wire.read_method(), spec.Queue.DeclareOk)


@pytest.mark.parametrize("arguments", [{"x-ha-policy": "all"}, {"x-message-tll": 0}, {"mine": [1]}])
def test_an_unknown_argument_does_nothing_and_is_not_compared(channel, new_queue, arguments):
    queue = new_queue(arguments)
    channel.queue_declare(queue)
    assert_works(channel, queue)


@pytest.mark.parametrize("kind", ["", "undefined"])
def test_an_empty_queue_type_means_the_default(channel, new_queue, kind):
    queue = new_queue({"x-queue-type": kind}, durable=True)
    channel.queue_declare(queue, durable=True, arguments={"x-queue-type": kind})
    assert_works(channel, queue)


def test_an_absent_queue_type_is_equivalent_to_classic(channel, new_queue):
    classic = {"x-queue-type": "classic"}
    typed, untyped = new_queue(classic), new_queue()
    assert channel.queue_declare(typed).method.queue == typed
    assert channel.queue_declare(untyped, arguments=classic).method.queue == untyped


@pytest.mark.parametrize("tuning", TUNING[:2], ids=str)
def test_a_classic_queue_accepts_the_arguments_that_tune_rabbitmq(channel, new_queue, tuning):
    assert_works(channel, new_queue(tuning, durable=True))


@pytest.mark.leveret_only
@pytest.mark.parametrize("kind", ["classic", "quorum"])
@pytest.mark.parametrize("tuning", [*TUNING, {"x-queue-leader-locator": "balanced"}], ids=str)
def test_every_queue_type_accepts_every_tuning_argument(channel, new_queue, kind, tuning):
    assert_works(channel, new_queue({"x-queue-type": kind, **tuning}, durable=True))


def test_a_quorum_queue_accepts_its_own_tuning_arguments(channel, new_queue):
    tuning = {"x-quorum-initial-group-size": 3, "x-max-in-memory-length": 10}
    assert_works(channel, new_queue(QUORUM | tuning, durable=True))
