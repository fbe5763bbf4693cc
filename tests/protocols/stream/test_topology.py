"""Creating, describing and deleting streams and super streams, within the user's rights."""

import pytest

from tests.protocols.stream.client import (
    EXISTS,
    FIRST,
    NO_OFFSET,
    NO_PUBLISHER,
    NO_STREAM,
    NOT_AVAILABLE,
    OK,
    PRECONDITION,
    REFUSED,
    Key,
    entry,
    listed,
    publish_frame,
    text,
)

pytestmark = pytest.mark.leveret_only


def test_a_stream_is_created_once_with_its_arguments(log_in, operator):
    client, arguments = log_in(), {"max-age": "1h", "max-length-bytes": 10**9, "unknown": "x"}
    assert [client.create("s", arguments) for _ in "12"] == [OK, EXISTS]
    assert client.create("s") == PRECONDITION
    declared = {"x-queue-type": "stream", "x-max-age": "1h", "x-max-length-bytes": 10**9}
    assert operator.request("GET", f"queues/{operator.vhost}/s")[1]["arguments"] == declared
    assert [client.delete("s") for _ in "12"] == [OK, NO_STREAM]


def test_bad_names_and_arguments_are_refused(log_in):
    client = log_in()
    for name in ("", "amq.s", "x" * 256):
        assert client.create(name) == PRECONDITION
    for name, value in [
        ("max-age", "5d"),
        ("initial-cluster-size", 0),
        ("queue-leader-locator", "nowhere"),
        ("stream-filter-size-bytes", 15),
        ("max-length-bytes", 1 << 63),
        ("max-length-bytes", "many"),
    ]:
        assert client.create("s", {name: value}) == PRECONDITION, name


def test_a_queue_of_another_type_is_no_stream(client, operator):
    operator.channel().queue_declare("queue", durable=True)
    assert (client.create("queue"), client.delete("queue")) == (PRECONDITION, NO_STREAM)
    assert client.metadata("s", "queue", "missing") == {
        "s": (OK, client.advertised, []),
        "queue": (NO_STREAM, None, []),
        "missing": (NO_STREAM, None, []),
    }


def test_statistics_name_the_first_and_the_last_chunk(client):
    names = "first_chunk_id", "last_chunk_id", "committed_chunk_id", "committed_offset"
    assert client.stats("s") == (OK, dict.fromkeys(names, -1))
    client.publish(b"0", b"1")
    client.publish(b"2", b"3")
    assert client.stats("s") == (OK, dict(zip(names, (0, 2, 2, 3), strict=True)))
    assert client.stats("missing") == (NO_STREAM, {})


def test_a_deletion_ends_publishers_and_subscriptions_with_one_update(client, log_in):
    reader, bystander = log_in(), log_in()
    assert reader.subscribe("s") == client.subscribe("s") == OK
    assert (client.delete("s"), client.pending) == (OK, [])
    assert client.metadata_update() == reader.metadata_update() == (NOT_AVAILABLE, "s")
    assert client.unasked() == bystander.unasked() == []
    assert client.create("s") == reader.subscribe("s") == OK
    client.send(publish_frame(0, [entry(b"m")]))
    assert client.errors() == {0: NO_PUBLISHER}


def test_a_super_stream_has_ordered_partitions_and_routes_by_key(client):
    keys = ["z", "a", "m"]
    assert [client.create_super("orders", keys) for _ in "12"] == [OK, EXISTS]
    assert client.create_super("twins", ["a", "a"]) == PRECONDITION
    not_text = text("odd") + listed([text("odd-0")]) + listed([text(b"\xff")])
    assert (client.call(Key.CREATE_SUPER, not_text), client.delete("odd-0")) == (
        PRECONDITION,
        NO_STREAM,
    )
    assert client.names(Key.PARTITIONS, "orders") == (OK, [f"orders-{key}" for key in keys])
    assert client.names(Key.ROUTE, "a", "orders") == (OK, ["orders-a"])
    assert client.names(Key.ROUTE, "b", "orders") == (OK, [])
    assert [client.call(Key.DELETE_SUPER, text("orders")) for _ in "12"] == [OK, NO_STREAM]
    assert client.names(Key.PARTITIONS, "orders") == (NO_STREAM, [])
    assert client.names(Key.ROUTE, "a", "orders") == (NO_STREAM, [])
    assert client.stats("orders-a")[0] == NO_STREAM


def test_each_command_needs_its_right(client, log_in, operator):
    client.create_super("orders", ["0"])

    def codes(**rights):
        other = log_in(operator.add_user(**{"configure": "", "write": "", "read": ""} | rights))
        other.store_offset("app", "s", 1)
        return {
            "declare": other.declare("s"),
            "route": other.names(Key.ROUTE, "0", "orders")[0],
            "metadata": other.metadata("s")["s"][0],
            "partitions": other.names(Key.PARTITIONS, "orders")[0],
            "subscribe": other.subscribe("s"),
            "sequence": other.query(Key.QUERY_SEQUENCE, "app", "s")[0],
            "offset": other.query(Key.QUERY_OFFSET, "other", "s")[0],
            "stats": other.stats("s")[0],
            "resolve": other.call(Key.RESOLVE, text("s") + FIRST),
            "create": other.create("new"),
            "delete": other.delete("new"),
            "create super": other.create_super("more", ["0"]),
            "delete super": other.call(Key.DELETE_SUPER, text("more")),
        }

    def allowed(**rights):
        return {command for command, code in codes(**rights).items() if code != REFUSED}

    assert allowed() == set()
    assert allowed(write=".*") == {"declare", "route", "metadata", "partitions"}
    assert allowed(configure=".*") == {"create", "delete", "delete super"}
    assert client.query(Key.QUERY_OFFSET, "app", "s") == (NO_OFFSET, 0)
    reading = {"metadata", "partitions", "subscribe", "sequence", "offset", "stats", "resolve"}
    assert allowed(read=".*") == reading


def test_a_revoked_right_ends_only_what_needs_it(client, log_in, operator):
    user = operator.add_user()
    other = log_in(user)
    assert other.create("in") == other.create("out") == other.subscribe("s") == OK
    assert other.subscribe("in", id=1) == other.declare("out") == OK
    operator.permit(user, ".*", "^s$", "^s$")
    assert {other.metadata_update()[1] for _ in "12"} == {"in", "out"}
    other.send(publish_frame(0, [entry(b"m")]))
    assert other.errors() == {0: NO_PUBLISHER}
    client.publish(b"m")
    assert other.receive(1) == {0: b"m"}
    operator.delete(f"users/{user}")
    assert other.next_frame() is None
