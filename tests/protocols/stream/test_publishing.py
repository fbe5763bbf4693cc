"""Publishers, their confirms and errors, sub-entries and de-duplication."""

from contextlib import closing
from struct import pack

import pytest

from leveret.protocols.amqp10.performatives import Accepted
from tests.broker.stream.reading import Reader
from tests.protocols.amqp10.raw import RawClient, queue_address
from tests.protocols.stream.client import (
    NO_PUBLISHER,
    NO_STREAM,
    OK,
    PRECONDITION,
    Key,
    at_offset,
    entry,
    publish_frame,
    sub_entry,
    text,
)
from tests.support.messaging import publish

pytestmark = pytest.mark.leveret_only


def test_a_publisher_needs_a_stream_and_an_id_and_name_of_its_own(client, operator):
    operator.channel().queue_declare("queue", durable=True)
    assert client.declare("missing", publisher=1) == NO_STREAM
    assert client.declare("queue", publisher=1) == NO_STREAM
    assert client.declare("s") == client.declare("s", "x" * 256, 1) == PRECONDITION
    assert client.declare("s", "x" * 255, 1) == OK
    assert client.declare("s", "x" * 255, 2) == PRECONDITION
    assert [client.call(Key.DELETE_PUBLISHER, b"\1") for _ in "12"] == [OK, NO_PUBLISHER]
    client.send(publish_frame(1, [entry(b"a"), sub_entry([b"b"])], first_id=5))
    assert client.errors() == {5: NO_PUBLISHER, 6: NO_PUBLISHER}


def test_a_named_publisher_is_confirmed_but_stores_each_id_once(client, log_in):
    assert client.declare("s", "orders", 1) == OK
    assert client.query(Key.QUERY_SEQUENCE, "orders", "s") == (OK, 0)
    assert client.publish(b"0", b"1", publisher=1) == [0, 1]
    again, highest = log_in(), (1 << 64) - 1
    assert again.declare("s", "orders") == OK
    assert again.publish(b"0", b"1", b"2") == [0, 1, 2]
    assert again.publish(b"last", first_id=highest) == [highest]
    assert again.publish(b"late", first_id=9) == [9]
    assert again.query(Key.QUERY_SEQUENCE, "orders", "s") == (OK, highest)
    assert again.query(Key.QUERY_SEQUENCE, "orders", "missing") == (NO_STREAM, 0)
    client.publish(b"end")
    client.subscribe("s")
    assert list(client.receive(5).values()) == [b"0", b"1", b"2", b"last", b"end"]


def test_a_sub_entry_has_one_confirm_and_an_offset_for_each_message(client):
    entries = [sub_entry([b"a", b"b"]), entry(b""), sub_entry([b"c", b"d", b"e"], codec=1)]
    client.send(publish_frame(0, entries))
    assert client.confirms(3) == [0, 1, 2]
    client.subscribe("s")
    assert client.receive(6) == dict(enumerate([b"a", b"b", b"", b"c", b"d", b"e"]))


@pytest.mark.parametrize(
    "bad",
    [
        sub_entry([b"a"], codec=5),
        sub_entry([b"a"], count=0),
        sub_entry([b"a"], codec=1, unpacked_bytes=(64 << 20) + 1),
        sub_entry([b"a"], codec=1, count=2),
        sub_entry([b"long enough"], count=2),
    ],
    ids=["codec", "empty", "unpacked", "too many", "miscounted"],
)
def test_a_bad_sub_entry_is_refused_with_the_rest_of_its_frame(client, bad):
    client.send(publish_frame(0, [entry(b"before"), bad, entry(b"after")]))
    assert (client.confirms(1), client.errors()) == ([0], {1: PRECONDITION, 2: PRECONDITION})
    client.publish(b"next", first_id=3)
    client.subscribe("s")
    assert client.receive(2) == {0: b"before", 1: b"next"}


def test_a_frame_may_have_more_entries_than_a_chunk(client):
    count = 66_000
    assert client.publish(*[b""] * count) == list(range(count))
    assert client.stats("s")[1]["committed_offset"] == count - 1


def test_the_last_chunk_of_a_new_stream_is_not_all_of_it(client):
    client.publish(*[b"m"] * 1000)
    assert 0 < client.stats("s")[1]["last_chunk_id"] < 1000


def test_confirms_precede_the_end_of_their_publisher_or_connection(client):
    assert client.declare("s", publisher=1) == OK
    for publisher, key, content in ((0, Key.DELETE_PUBLISHER, b"\0"), (1, Key.CLOSE, b"\0\1\0\0")):
        client.send(publish_frame(publisher, [entry(b"m")]))
        assert client.call(key, content) == OK
        assert client.pending.pop()[0] == Key.CONFIRM


def test_a_message_reaches_amqp_and_one_from_there_is_delivered(client, operator):
    client.publish(b"\0\x53\x75\xa0\x02hi")
    channel, large = operator.channel(), bytes(range(256)) * 8192
    channel.basic_publish("", "s", large)
    channel.basic_qos(prefetch_count=1)
    assert next(channel.consume("s", arguments={"x-stream-offset": "first"}))[2] == b"hi"
    client.publish(b"after")
    client.subscribe("s")
    messages = client.receive(3)
    assert messages[1].endswith(b"\0\x53\x75\xb0" + pack(">I", len(large)) + large)
    assert messages[2] == b"after"


def test_a_large_body_of_several_data_sections_is_delivered_as_it_was_published(
    client, broker, operator
):
    parts = [bytes([size % 256]) * size for size in (700_001, 0, 900_002, 3, 0)]
    bare = b"".join(b"\0\x53\x75\xb0" + entry(part) for part in parts)
    with closing(RawClient(broker.url)) as raw:
        raw.open(hostname=f"vhost:{operator.vhost}").begin()
        assert raw.publish(raw.sender(queue_address("s")), bare) == Accepted()
    client.subscribe("s")
    assert client.receive(1)[0].endswith(bare)


def test_a_long_filter_value_is_matched_exactly_and_leaves_its_message_whole(client, operator):
    wanted = "v" * 300
    publish(operator.channel(), "s", b"0", headers={"x-stream-filter-value": "v" * 70_000})
    for number, value in enumerate(["v" * 40_000, wanted + "w", wanted], 1):
        client.publish(b"%d" % number, filter_value=value)
    reader = Reader(operator.connect().channel(), "s", "first", {"x-stream-filter": wanted})
    assert reader.offsets(1) == [3]
    client.subscribe("s", properties={"filter.0": wanted})
    assert client.receive(1) == {3: b"3"}
    client.subscribe("s", at_offset(1), id=1)
    assert client.receive(3) == {1: b"1", 2: b"2", 3: b"3"}


def test_a_name_that_is_not_text_is_refused(client):
    assert client.call(Key.DECLARE_PUBLISHER, b"\1" + text(b"\xff") + text("s")) == PRECONDITION
