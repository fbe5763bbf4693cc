"""Link credit, drain and the outcomes that a consumer gives."""

import time
from urllib.parse import quote

import pytest

from leveret.message.amqp10 import codes, values
from leveret.message.amqp10.types import Described, Symbol, Timestamp, UByte, UInt
from leveret.protocols.amqp10 import errors
from leveret.protocols.amqp10 import performatives as p
from leveret.protocols.amqp10.frames import UINT_MAX
from tests.protocols.amqp10.raw import message, queue_address
from tests.support.messaging import queue_exists
from tests.support.waiting import wait_until

QUORUM = {"x-queue-type": "quorum"}
NOTE = {Symbol("x-opt-note"): "tried"}


@pytest.fixture
def filled(raw, new_queue):
    """Makes a durable queue whose messages are numbered from 0, and returns its address."""

    def fill(count, arguments=None, **properties):
        address = queue_address(new_queue(arguments, durable=True))
        sender = raw.sender(address)
        for number in range(count):
            raw.publish(sender, message(b"%d" % number, **properties))
        return address

    return fill


def numbers(deliveries):
    return [int(each.body) for each in deliveries]


def activity(raw):
    """Return the next news of whether a consumer is the active one."""
    while not (flow := raw.skipped.popleft() if raw.skipped else raw.expect(p.Flow)).properties:
        pass
    return flow.properties["rabbitmq:active"]


def test_credit_is_absolute_and_settling_grants_none(raw, filled):
    receiver = raw.receiver(filled(9), credit=2)
    assert numbers([raw.receive(), raw.receive()]) == [0, 1]
    raw.settle(0, last=1)
    flow = raw.echo(receiver)
    assert (flow.delivery_count, flow.link_credit, flow.available) == (2, 0, 7)

    raw.flow(receiver, 0, 3)  # As if those two were still on their way.
    assert numbers([raw.receive()]) == [2]
    assert raw.echo(receiver).link_credit == 0


def test_credit_that_is_taken_back_leaves_the_messages_to_others(raw, dial, filled):
    address = filled(0)
    receiver = raw.receiver(address, credit=UINT_MAX)
    raw.flow(receiver, 0, 0)
    raw.echo(receiver)
    raw.publish(raw.sender(address), message(b"0"))

    other = dial().open().begin()
    other.receiver(address, credit=1)
    assert other.receive().history == (True, 0)
    assert raw.echo(receiver).delivery_count == 0


@pytest.mark.parametrize("arguments", [None, QUORUM])
def test_a_drain_sends_what_there_is_and_uses_up_the_credit(raw, filled, arguments):
    receiver = raw.receiver(filled(5, arguments))
    steps = [(0, 2, [0, 1], 3), (2, 10, [2, 3, 4], 0), (12, 1, [], 0), (13, 0, [], 0)]
    for count, credit, expected, available in steps:
        deliveries, flow = raw.drain(receiver, count, credit)
        assert numbers(deliveries) == expected
        assert (flow.delivery_count, flow.link_credit) == (count + credit, 0)
        assert flow.available == available


@pytest.mark.leveret_only
def test_a_drain_does_not_wait_for_a_busy_group(raw, filled):
    receiver = raw.receiver(filled(3, {"x-message-groups": True}, **{"x-group-id": "g"}))
    deliveries, _ = raw.drain(receiver, 0, 9)
    assert numbers(deliveries) == [0]
    raw.settle(0, p.Modified(message_annotations=NOTE))
    assert numbers(raw.drain(receiver, 9, 9)[0]) == [0]
    raw.settle(1)
    assert numbers(raw.drain(receiver, 18, 9)[0]) == [1]


def test_a_drain_waits_for_the_session_window(dial, filled):
    address, raw = filled(3), dial().open().begin(incoming_window=1)
    receiver = raw.receiver(address)
    raw.flow(receiver, 0, 9, drain=True)
    for number in range(3):
        assert numbers([raw.receive()]) == [number]
        raw.flow()
    assert raw.expect_flow(receiver).delivery_count == 9


@pytest.mark.parametrize("arguments", [QUORUM, pytest.param(None, marks=pytest.mark.leveret_only)])
def test_only_a_failed_delivery_is_counted_and_annotations_are_kept(raw, filled, arguments):
    raw.receiver(filled(1, arguments), credit=9)
    steps = [
        (p.Released(), 0, None),
        (p.Modified(delivery_failed=True), 1, None),
        (p.Modified(message_annotations=NOTE), 1, "tried"),
        (p.Modified(True, False, {Symbol("x-opt-note"): "again"}), 2, "again"),
        (p.Released(), 2, "again"),
    ]
    delivery = raw.receive()
    for state, count, note in steps:
        raw.settle(delivery.id, state)
        delivery = raw.receive()
        assert delivery.history == (False, count)
        assert delivery.annotations.get("x-opt-note") == note
        assert delivery.payload.endswith(message(b"0"))


@pytest.mark.leveret_only
def test_a_modified_message_goes_first_unless_it_names_a_time(raw, filled):
    receiver = raw.receiver(filled(3), credit=2)
    later = {Symbol("x-opt-delivery-time"): Timestamp(time.time() * 1000 + 3_600_000)}
    raw.settle(raw.receive().id, p.Modified(message_annotations=later))
    raw.settle(raw.receive().id, p.Modified(message_annotations=NOTE))
    assert numbers(raw.drain(receiver, 2, 9)[0]) == [1, 2]


def test_rejected_and_undeliverable_messages_are_dead_lettered(
    raw, filled, graveyard, to_graveyard
):
    raw.receiver(filled(2, QUORUM | to_graveyard), credit=2)
    first, second = raw.receive(), raw.receive()
    raw.settle(first.id, p.Rejected())
    raw.settle(second.id, p.Modified(False, True, NOTE))

    raw.receiver(queue_address(graveyard), credit=2)
    letters = [raw.receive(), raw.receive()]
    assert numbers(letters) == [0, 1]
    assert [each.annotations.get("x-opt-note") for each in letters] == [None, "tried"]


@pytest.mark.leveret_only
def test_a_range_may_wrap_and_span_links_and_a_detach_requeues_the_rest(raw, filled):
    addresses = filled(2), filled(2)
    handles = []
    for address in addresses:
        handles.append(raw.receiver(address, credit=2))
        assert numbers([raw.receive(), raw.receive()]) == [0, 1]
    raw.settle(UINT_MAX - 1_000_000_000, last=2)
    for handle in handles:
        raw.detach(handle)

    left = [numbers(raw.drain(raw.receiver(address), 0, 9)[0]) for address in addresses]
    assert left == [[], [1]]


def test_a_consumer_of_higher_priority_is_served_while_it_has_credit(raw, filled):
    address = filled(0)
    low = raw.receiver(address, credit=9)
    high = raw.receiver(address, credit=2, properties={"rabbitmq:priority": 5})
    raw.echo(high)
    sender = raw.sender(address, snd_settle_mode=p.SETTLED)
    for _ in range(3):
        raw.transfer(sender, message(b"0"), settled=True)
    assert [raw.receive().transfer.handle for _ in range(3)] == [high, high, low]


def test_a_single_active_consumer_is_told_and_a_standby_drains_nothing(raw, dial, filled):
    address = filled(2, QUORUM | {"x-single-active-consumer": True})
    active = raw.receiver(address, credit=1)
    assert numbers([raw.receive()]) == [0]
    assert activity(raw) is True
    standby = dial().open().begin()
    handle = standby.receiver(address)
    assert standby.drain(handle, 0, 5)[0] == []
    standby.flow(handle, 5, 2)
    assert activity(standby) is False

    raw.detach(active)
    assert sorted(numbers([standby.receive(), standby.receive()])) == [0, 1]
    assert activity(standby) is True


def test_a_quorum_queue_releases_overdue_deliveries_until_the_consumer_answers(raw, filled):
    properties = {"rabbitmq:consumer-timeout": UInt(50)}
    receiver = raw.receiver(filled(1, QUORUM), credit=2, properties=properties)
    overdue = raw.receive()
    assert raw.expect(p.Disposition) == p.Disposition(p.SENDER, 0, 0, False, p.Released())
    assert raw.echo(receiver).link_credit == 1

    raw.settle(overdue.id)
    assert numbers([raw.receive()]) == [0]


@pytest.mark.leveret_only
def test_a_timeout_on_a_classic_queue_ends_only_that_link(raw, filled):
    address = filled(1)
    raw.receiver(address, credit=1, properties={"rabbitmq:consumer-timeout": UInt(50)})
    raw.receive()
    assert raw.expect_error(p.Detach) == errors.PRECONDITION_FAILED

    raw.receiver(address, credit=1)
    assert raw.receive().history == (False, 0)


@pytest.mark.leveret_only
def test_a_message_without_a_priority_has_the_specifications_four(raw, new_queue):
    address = queue_address(new_queue({"x-max-priority": 9}))
    sender = raw.sender(address)
    raw.publish(sender, message(b"4"))
    for priority in (3, 5):
        header = values.encode(values.composite(codes.HEADER, False, UByte(priority)))
        raw.publish(sender, header + message(b"%d" % priority))
    deliveries, _ = raw.drain(raw.receiver(address), 0, 3)
    assert [each.body for each in deliveries] == [b"5", b"4", b"3"]


@pytest.mark.leveret_only
def test_a_shared_subscription_whose_first_link_is_refused_leaves_no_queue(raw, connection, name):
    source = p.Source(f"/topics/{name}", capabilities=("shared", "global"))
    raw.attach(p.RECEIVER, source, name=name, properties={"rabbitmq:priority": "high"})
    assert raw.expect_error(p.Detach) == errors.INVALID_FIELD
    wait_until(lambda: not queue_exists(connection, f"amqp-subscription-{quote(name, safe='')}+"))


@pytest.mark.leveret_only
def test_a_filter_on_the_management_node_is_refused(raw):
    selector = Described("amqp:sql-filter", "a = 1")
    raw.attach(p.RECEIVER, p.Source("/management", filter={"sql-filter": selector}))
    assert raw.expect_error(p.Detach) == errors.NOT_IMPLEMENTED


def test_a_failure_counts_for_a_message_that_was_republished_with_a_count(raw, filled):
    raw.receiver(filled(1, QUORUM, **{"x-delivery-count": 1}), credit=2)
    raw.settle(raw.receive().id, p.Modified(delivery_failed=True))
    assert raw.receive().history == (False, 1)


@pytest.mark.leveret_only
@pytest.mark.parametrize("loss", ["link", "connection", "outcome"])
@pytest.mark.parametrize(
    ("default", "in_force", "count"),
    [
        (p.Modified(True), p.Modified(True), 1),
        (p.Modified(True, undeliverable_here=True), p.Modified(True), 1),
        (p.Accepted(), p.Released(), 0),
        (p.Rejected(), p.Released(), 0),
    ],
)
def test_a_default_outcome_counts_a_failure_and_drops_nothing(
    raw, dial, filled, loss, default, in_force, count
):
    address, lost = filled(1), dial().open().begin()
    handle = lost.attach(p.RECEIVER, p.Source(address, default_outcome=default))
    assert lost.attached.source.default_outcome == in_force
    lost.flow(handle, 0, 1)
    delivery = lost.receive()

    if loss == "link":
        lost.detach(handle)
    elif loss == "connection":
        lost.close()
    else:
        lost.settle(delivery.id, None)

    raw.receiver(address, credit=1)
    assert raw.receive().history == (False, count)
