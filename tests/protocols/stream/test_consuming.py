"""Subscriptions: where they start, credit, filters, stored offsets and single active consumers."""

from struct import pack

import pytest

from tests.protocols.stream.client import (
    FIRST,
    ID_IN_USE,
    LAST,
    NEXT,
    NO_OFFSET,
    NO_STREAM,
    NO_SUBSCRIPTION,
    OK,
    PRECONDITION,
    RESPONSE,
    Key,
    at_offset,
    at_time,
    entry,
    frame,
    listed,
    publish_frame,
    text,
)
from tests.support.waiting import wait_until

pytestmark = pytest.mark.leveret_only

GROUP = {"single-active-consumer": "true", "name": "group"}


@pytest.mark.parametrize(
    ("start", "offset"),
    [
        (FIRST, 0),
        (LAST, 2),
        (NEXT, 4),
        (at_offset(2), 2),
        (at_offset(3), 3),
        (at_offset((1 << 64) - 1), 4),
        (at_time(-1), 0),
        (at_time((1 << 63) - 1), 4),
    ],
)
def test_a_subscription_starts_where_its_offset_resolves_to(client, start, offset):
    client.publish(b"0", b"1")
    client.publish(b"2", b"3")
    assert client.ask(Key.RESOLVE, text("s") + start + listed([])).take("HHQ") == (OK, 4, offset)
    assert client.subscribe("s", start) == OK
    client.publish(b"4")
    assert client.receive(5 - offset) == {at: b"%d" % at for at in range(offset, 5)}


@pytest.mark.parametrize(("start", "offset"), [(LAST, 256), (NEXT, 300), (at_offset(7), 7)])
def test_a_start_counts_the_messages_that_await_their_confirm(client, start, offset):
    resolve = frame(Key.RESOLVE, pack(">I", 0) + text("s") + start + listed([]))
    client.send(publish_frame(0, [entry(b"m")] * 300) + resolve)
    assert client.expect(RESPONSE | Key.RESOLVE).take("IHHQ") == (0, OK, 4, offset)


def test_a_subscription_needs_a_stream_and_an_id_of_its_own(client):
    assert client.subscribe("missing") == NO_STREAM
    assert client.subscribe("s", properties={"name": "x" * 256}) == PRECONDITION
    assert client.subscribe("s", properties={"single-active-consumer": "true"}) == PRECONDITION
    assert [client.subscribe("s") for _ in "12"] == [OK, ID_IN_USE]
    assert [client.call(Key.UNSUBSCRIBE, b"\0") for _ in "12"] == [OK, NO_SUBSCRIPTION]
    client.publish(b"m")
    client.credit(1)
    assert client.expect(RESPONSE | Key.CREDIT).take("HB") == (NO_SUBSCRIPTION, 0)
    assert client.unasked() == []


def test_credit_counts_chunks(client):
    for number in range(4):
        client.publish(b"%d" % number, b"and")
    client.subscribe("s", credit=1)
    assert (client.chunk().offset, client.unasked()) == (0, [])
    client.credit(2)
    assert ([client.chunk().offset for _ in "12"], client.unasked()) == ([2, 4], [])


def test_version_2_of_deliver_is_only_for_a_client_that_lists_it(client):
    client.publish(b"0", b"1")
    client.publish(b"2")
    client.subscribe("s", credit=1)
    assert (client.chunk().offset, client.committed_chunk) == (0, None)
    assert client.call(Key.VERSIONS, listed([pack(">HHH", Key.DELIVER, 1, 2)])) == OK
    client.subscribe("s", credit=1, id=1)
    assert (client.chunk().offset, client.committed_chunk) == (0, 2)


def test_chunks_are_cut_to_the_frame_size_and_each_piece_takes_credit(client, log_in):
    messages = [b"%300d" % number for number in range(10)]
    client.publish(*messages)
    reader, received = log_in(frame_max=1024), []
    reader.subscribe("s", credit=0)
    while len(received) < len(messages):
        reader.credit(1)
        chunk = reader.chunk()
        assert (chunk.offset, reader.unasked()) == (len(received), [])
        assert chunk.size + 9 <= 1024
        received += chunk.messages
    assert received == messages


def test_a_filter_skips_the_chunks_without_its_values(client, log_in):
    for value in ("red", "green", None, "blue"):
        client.publish(str(value).encode(), filter_value=value)
    for unfiltered, expected in (("false", [0, 3]), ("true", [0, 2, 3])):
        reader = log_in()
        wanted = {"filter.0": "red", "filter.1": "blue", "match-unfiltered": unfiltered}
        assert reader.subscribe("s", properties=wanted) == OK
        assert list(reader.receive(len(expected))) == expected


def test_an_offset_is_stored_under_its_name_and_may_go_back(client):
    assert client.query(Key.QUERY_OFFSET, "app", "s") == (NO_OFFSET, 0)
    assert client.query(Key.QUERY_OFFSET, "app", "missing") == (NO_STREAM, 0)
    client.store_offset("x" * 256, "s", 1)
    client.store_offset("app", "missing", 1)
    for offset in (7, (1 << 64) - 1, 0):
        client.store_offset("app", "s", offset)
        wait_until(lambda offset=offset: client.query(Key.QUERY_OFFSET, "app", "s") == (OK, offset))


def test_a_single_active_consumer_starts_where_it_answers_and_is_succeeded(client, log_in):
    client.publish(b"0")
    client.publish(b"1")
    first, second = log_in(), log_in()
    assert first.subscribe("s", NEXT, properties=GROUP) == OK
    correlation_id, is_active = first.consumer_update()
    assert second.subscribe("s", properties=GROUP) == OK
    assert (is_active, first.unasked(), second.unasked()) == (True, [], [])
    first.answer_update(correlation_id, at_offset(1))
    assert first.receive(1) == {1: b"1"}
    first.close()
    second.activate()
    assert second.receive(2) == {0: b"0", 1: b"1"}


def test_a_partition_moves_only_once_its_consumer_has_answered(client, log_in):
    assert client.create_super("orders", ["0", "1"]) == OK
    first, second, group = log_in(), log_in(), GROUP | {"super-stream": "orders"}
    first.subscribe("orders-1", properties=group)
    first.activate()
    second.subscribe("orders-1", properties=group)
    correlation_id, is_active = first.consumer_update()
    assert client.declare("orders-1", publisher=1) == OK
    client.publish(b"m", publisher=1)
    assert (is_active, first.unasked(), second.unasked()) == (False, [], [])
    first.answer_update(correlation_id)
    second.activate()
    assert second.receive(1) == {0: b"m"}


def test_a_purged_message_is_not_sent(client, operator):
    client.publish(b"old")
    operator.delete(f"queues/{operator.vhost}/s/contents")
    client.publish(b"new")
    client.subscribe("s")
    assert client.receive(1) == {1: b"new"}
