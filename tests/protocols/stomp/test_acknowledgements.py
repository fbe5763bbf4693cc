"""ACK, NACK, prefetch and transactions."""

import pytest

from tests.protocols.stomp.client import frame
from tests.support.messaging import depth, drain, get, numbered

pytestmark = pytest.mark.leveret_only


def left_after(client, channel, *queues):
    client.call("DISCONNECT")
    return [drain(channel, queue) for queue in queues]


@pytest.mark.parametrize("version", ["1.0", "1.1", "1.2"])
@pytest.mark.parametrize(
    ("mode", "left"), [("client", [b"2"]), ("client-individual", [b"0", b"2"])]
)
def test_an_ack_covers_what_its_mode_says(log_in, channel, version, mode, left):
    client = log_in(version)
    client.send("/queue/q", *numbered(3))
    client.subscribe("/queue/q", ack=mode)
    second = client.messages(3)[1]
    if version == "1.2":
        client.cast("ACK", id=second["ack"])
    else:
        assert "ack" not in second.headers
        client.cast("ACK", id="s", message_id=second["message-id"], subscription="s")
    assert left_after(client, channel, "q") == [left]


def test_auto_needs_no_ack(client, channel):
    client.subscribe("/queue/q", prefetch_count=1)
    client.send("/queue/q", *numbered(3))
    assert not any("ack" in message.headers for message in client.messages(3))
    assert left_after(client, channel, "q") == [[]]


@pytest.mark.parametrize("count", [3, 5000])
def test_a_cumulative_ack_leaves_other_subscriptions_alone(client, channel, count):
    for name in "ab":
        client.subscribe(f"/queue/{name}", id=name, ack="client")
    sends = [frame("SEND", b"m", destination=f"/queue/{name}") for name in "ab"]
    client.write(b"".join(sends) * count)
    of_b = [message for message in client.messages(2 * count) if message["subscription"] == "b"]
    client.cast("ACK", id=of_b[0]["ack"])
    client.cast("ACK", id=of_b[-2]["ack"])
    client.call("DISCONNECT")
    assert (depth(channel, "a"), depth(channel, "b")) == (count, 1)


def test_a_nack_requeues_unless_told_not_to(client, channel):
    channel.queue_declare("dead")
    to_dead = {"x_dead_letter_exchange": "", "x_dead_letter_routing_key": "dead"}
    client.subscribe("/queue/q", ack="client", **to_dead)
    client.send("/queue/q", *numbered(2))
    client.cast("NACK", id=client.messages(2)[1]["ack"])
    again = client.messages(2)
    assert [(received.body, received["redelivered"]) for received in again] == [
        (b"0", "true"),
        (b"1", "true"),
    ]
    client.cast("NACK", id=again[0]["ack"], requeue="false")
    assert get(channel, "dead").body == b"0"
    assert left_after(client, channel, "q") == [[b"1"]]


def test_prefetch_is_for_one_subscription(client):
    client.send("/queue/a", b"a1", b"a2")
    client.send("/queue/b", b"b1", b"b2")
    client.subscribe("/queue/a", id="a", ack="client", prefetch_count=1)
    first = client.message()
    client.subscribe("/queue/b", id="b", ack="client")
    assert client.arrived() == [b"b1", b"b2"]
    client.cast("ACK", id=first["ack"])
    assert client.arrived() == [b"a2"]


def test_a_delivery_can_be_acknowledged_after_unsubscribing(client, channel):
    client.send("/queue/q", *numbered(3))
    client.subscribe("/queue/q", ack="client")
    second = client.messages(3)[1]
    client.call("UNSUBSCRIBE", id="s")
    for _ in range(100):
        client.subscribe("/topic/t", ack="client")
        client.cast("UNSUBSCRIBE", id="s")
    client.cast("ACK", id=second["ack"])
    assert left_after(client, channel, "q") == [[b"2"]]


def test_an_id_settles_only_its_own_delivery_and_only_once(log_in, channel):
    first, second = log_in(), log_in()
    ids = []
    for client, name in ((first, "a"), (second, "b")):
        client.send(f"/queue/{name}", b"m")
        client.subscribe(f"/queue/{name}", ack="client")
        ids.append(client.message()["ack"])
    second.cast("ACK", id=ids[0])
    assert "this connection was never sent" in second.last_error()[1]
    first.write(frame("ACK", id=ids[0]) * 2)
    assert "unknown delivery tag" in first.last_error()[1]
    assert (depth(channel, "a"), depth(channel, "b")) == (0, 1)


def test_transactions_are_independent_of_each_other(client, channel):
    client.send("/queue/q", b"outside")
    for name in ("committed", "aborted", "left open"):
        client.call("BEGIN", transaction=name)
        client.cast("SEND", name.encode(), destination="/queue/q", transaction=name)
    client.call("ABORT", transaction="aborted")
    assert drain(channel, "q") == [b"outside"]
    client.call("COMMIT", transaction="committed")
    client.call("BEGIN", transaction="committed")
    assert left_after(client, channel, "q") == [[b"committed"]]


@pytest.mark.parametrize(
    ("ending", "left"),
    [
        ("COMMIT", [[], [b"result"]]),
        ("ABORT", [[b"0", b"1"], []]),
        (None, [[b"0", b"1"], []]),
    ],
)
def test_acks_and_sends_take_effect_together(client, channel, ending, left):
    client.send("/queue/in", *numbered(2))
    client.subscribe("/queue/in", ack="client")
    client.cast("BEGIN", transaction="t")
    client.cast("ACK", id=client.messages(2)[1]["ack"], transaction="t")
    client.cast("SEND", b"result", destination="/queue/out", transaction="t")
    if ending:
        client.call(ending, transaction="t")
    assert left_after(client, channel, "in", "out") == left


def test_an_aborted_ack_can_be_given_again(client, channel):
    for name in "ab":
        client.send(f"/queue/{name}", *numbered(2))
        client.subscribe(f"/queue/{name}", id=name, ack="client")
    last = client.messages(4)[-1]["ack"]
    client.cast("BEGIN", transaction="t")
    client.cast("ACK", id=last, transaction="t")
    client.cast("ABORT", transaction="t")
    client.cast("ACK", id=last)
    assert left_after(client, channel, "a", "b") == [numbered(2), []]


def test_a_send_in_a_transaction_has_its_receipt_at_the_commit(client):
    client.cast("BEGIN", transaction="t")
    client.cast("SEND", destination="/queue/q", transaction="t", receipt="send")
    client.cast("BEGIN", transaction="other", receipt="before")
    client.cast("COMMIT", transaction="t", receipt="commit")
    assert [client.read()["receipt-id"] for _ in range(3)] == ["before", "send", "commit"]


def test_a_commit_that_a_queue_refuses_does_nothing(client, channel):
    client.cast("BEGIN", transaction="t")
    full = {"x_max_length": 0, "x_overflow": "reject-publish"}
    client.cast("SEND", destination="/queue/q", transaction="t", receipt="never")
    client.cast("SEND", destination="/queue/full", transaction="t", **full)
    client.cast("COMMIT", transaction="t")
    assert client.last_error()[0] == "precondition_failed"
    assert depth(channel, "q") == 0


def test_a_large_commit_is_whole_though_its_client_has_gone(client, channel):
    client.send("/queue/q", b"first")
    sends = frame("SEND", destination="/queue/q", transaction="t") * 10_000
    client.write(frame("BEGIN", transaction="t") + sends + frame("COMMIT", transaction="t"))
    client.write(b"NONSENSE\n\n\0")
    client.last_error()
    assert depth(channel, "q") == 10_001


@pytest.mark.parametrize(
    ("data", "text"),
    [
        (frame("COMMIT", transaction="t"), "Invalid transaction identifier: 't'"),
        (frame("SEND", destination="/topic/k", transaction="t"), "Invalid transaction"),
        (frame("BEGIN", transaction="t") * 2, "has already begun"),
        (b"".join(frame("BEGIN", transaction=n) for n in range(257)), "256 open transactions"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_transaction_is_refused(client, data, text):
    client.write(data)
    title, actual = client.last_error()
    assert title == "Bad transaction"
    assert text in actual
