"""STOMP clients of one node, with queues on another."""

from contextlib import ExitStack, closing

import pytest

from tests.cluster.harness import Cluster
from tests.management.client import Api
from tests.protocols.stomp.client import Stomp, frame, port_of
from tests.support.messaging import drain, numbered, queue_exists
from tests.support.waiting import wait_until

pytestmark = pytest.mark.leveret_only

DURABLE = {"durable": "true", "auto_delete": "false"}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster"), size=2, stomp_port=0) as running:
        yield running


@pytest.fixture
def at(cluster):
    """Provide a function that logs in to a node by index. That node owns the queues it creates."""
    with ExitStack() as stack:
        yield lambda index: stack.enter_context(
            closing(Stomp(port_of(cluster.nodes[index])))
        ).log_in()


def left_in(node, *queues):
    with node.connect() as connection:
        return [drain(connection.channel(), queue) for queue in queues]


def test_a_queue_is_shared_with_prefetch_and_acks(cluster, at):
    owner, other = at(0), at(1)
    owner.send("/queue/shared", b"0")
    other.send("/queue/shared", b"1", b"2", b"3", persistent="true")
    other.subscribe("/queue/shared", ack="client", prefetch_count=2)
    second = other.messages(2)[1]
    assert left_in(cluster.nodes[0], "shared") == [[b"2", b"3"]]
    other.call("NACK", id=second["ack"])
    other.call("ACK", id=other.messages(2)[0]["ack"])
    other.call("UNSUBSCRIBE", id="s")
    other.call("DISCONNECT")
    assert left_in(cluster.nodes[0], "shared") == [[b"1"]]


def test_a_subscription_holds_for_the_next_frame_and_on_every_node(cluster, at):
    subscriber, publisher = at(0), at(1)
    for number, headers in enumerate([{}, {"x_queue_name": "named"}, {"durable": "true"}]):
        topic = {"destination": f"/topic/t{number}"}
        subscriber.write(
            frame("SUBSCRIBE", id=number, **topic, **headers) + frame("SEND", b"own", **topic)
        )
        assert subscriber.message().body == b"own"
        publisher.send(topic["destination"], b"other's")
        assert subscriber.message().body == b"other's"
    api = Api(cluster.nodes[0].http_url)
    assert sum(name.startswith("stomp-") for name in api.names("queues")) == 2
    subscriber.call("DISCONNECT")
    assert not any(name.startswith(("stomp-", "named")) for name in api.names("queues"))


def test_a_durable_subscription_is_resumed_and_removed_through_another_node(cluster, at):
    first, second = at(0), at(1)
    first.subscribe("/topic/d", x_queue_name="lasting", **DURABLE)
    first.call("DISCONNECT")
    second.send("/topic/d", b"while away")
    second.subscribe("/topic/d", x_queue_name="lasting", **DURABLE)
    assert second.message().body == b"while away"
    second.call("UNSUBSCRIBE", id="s", **DURABLE)
    with cluster.nodes[0].connect() as connection:
        assert not queue_exists(connection, "lasting")


def test_a_subscription_that_fails_leaves_no_queue(cluster, at):
    client = at(0)
    client.cast("SUBSCRIBE", destination="/exchange/absent", id="s", x_queue_name="x", **DURABLE)
    assert client.last_error()[0] == "not_found"
    with cluster.nodes[1].connect() as connection:
        wait_until(lambda: not queue_exists(connection, "x"))


def test_a_reply_finds_a_temporary_queue_on_another_node(at):
    caller, responder = at(0), at(1)
    responder.subscribe("/queue/requests")
    caller.cast("SEND", destination="/queue/requests", reply_to="/temp-queue/t")
    responder.cast("SEND", b"reply", destination=responder.message()["reply-to"])
    assert caller.message().body == b"reply"


def test_a_transaction_commits_on_the_owner_node_or_not_at_all(cluster, at):
    owner, other = at(0), at(1)
    owner.send("/queue/in", *numbered(2))
    owner.send("/queue/out", b"first", x_max_length=2, x_overflow="reject-publish")
    other.subscribe("/queue/in", ack="client-individual")
    for message in other.messages(2):
        other.cast("BEGIN", transaction="t")
        other.cast("ACK", id=message["ack"], transaction="t")
        other.cast("SEND", message.body, destination="/queue/out", transaction="t")
        other.cast("COMMIT", transaction="t", receipt=message.body.decode())
    assert other.expect("RECEIPT")["receipt-id"] == "0"
    assert (other.last_error()[0], other.error["receipt-id"]) == ("precondition_failed", "1")
    assert left_in(cluster.nodes[0], "in", "out") == [[b"1"], [b"first", b"0"]]


def test_a_receipt_covers_the_acks_from_before_a_queue_was_moved(cluster, at):
    api, old = Api(cluster.nodes[1].http_url), cluster.nodes[0]
    at(0).send("/queue/moved", b"before")
    client = at(1)
    client.subscribe("/queue/moved", ack="client-individual")
    client.cast("ACK", id=client.message()["ack"])

    api.post("queues/%2F/moved/relocate", node="n2")
    wait_until(lambda: api.get("queues/%2F/moved")["members"] == ["n2"])
    old.stop()

    try:
        client.send("/queue/moved", b"after")
        assert client.message().body == b"after"
    finally:
        old.start()


def test_no_receipt_confirms_what_a_lost_node_has_not_stored(cluster, at):
    owner = cluster.nodes[0]
    at(0).send("/queue/q", b"acked", b"unacked", persistent="true")
    direct, later, leaving, acking, committing, bystander = clients = [at(1) for _ in range(6)]
    acking.subscribe("/queue/q", ack="client-individual", prefetch_count=2)
    acked, unacked = acking.messages(2)
    stored = {"destination": "/amq/queue/q", "persistent": "true"}
    later.cast("SEND", b"covered", **stored)
    later.send("/topic/nobody", b"")
    acking.call("ACK", id=acked["ack"])
    assert acking.message().body == b"covered"

    owner.freeze()
    direct.cast("SEND", receipt="false", **stored)
    later.write(frame("SEND", **stored) + frame("BEGIN", transaction="t", receipt="false"))
    leaving.write(frame("SEND", **stored) + frame("DISCONNECT", receipt="false"))
    acking.cast("ACK", id=unacked["ack"], receipt="false")
    committing.cast("BEGIN", transaction="t")
    committing.cast("SEND", transaction="t", receipt="false", **stored)
    committing.cast("COMMIT", transaction="t")
    bystander.send("/topic/nobody", b"")
    owner.kill()
    for client in clients[:-1]:
        assert {answer.command for answer in iter(client.read, None)} == {"ERROR"}

    bystander.cast("SEND", **stored)
    bystander.cast("DISCONNECT", receipt="false")
    assert "node is down" in bystander.last_error()[1]
    owner.start()
    assert left_in(owner, "q") == [[b"unacked", b"covered"]]


def test_a_single_active_subscriber_is_followed_in_order(at):
    standby, active = at(0), at(1)
    single = {"x_single_active_consumer": "true"}
    standby.send("/queue/single", *numbered(4), **single)
    active.subscribe("/queue/single", ack="client-individual", prefetch_count=2, **single)
    active.messages(2)
    standby.subscribe("/queue/single", **single)
    active.call("UNSUBSCRIBE", id="s")
    active.call("DISCONNECT")
    assert [message.body for message in standby.messages(4)] == numbered(4)
