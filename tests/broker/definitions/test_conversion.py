"""A single broker turns a classic queue into a quorum queue, in place."""

import json

import pytest
from pika.exceptions import ChannelClosedByBroker

from tests.cli.commands import Ctl
from tests.cluster.harness import NodeProcess
from tests.management.client import Api
from tests.support.messaging import (
    HOUR_MS,
    QUORUM,
    Inbox,
    drain,
    get,
    numbered,
    publish,
    round_trip,
)

pytestmark = pytest.mark.leveret_only

CLASSIC = {"x-queue-type": "classic"}
LIMITED = {"x-max-length": 10_000, "x-max-priority": 3}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with NodeProcess(tmp_path_factory.mktemp("conversion"), "n1", password_hashing="sha256") as it:
        yield it


@pytest.fixture
def api(server):
    return Api.of(server)


@pytest.fixture
def channel(server):
    with server.connect() as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        yield channel


def refusal_of_declare(connection, name, arguments):
    try:
        connection.channel().queue_declare(name, durable=True, arguments=arguments)
    except ChannelClosedByBroker as closed:
        return closed.reply_text.split("'")[1]
    return None


def assert_takes_both_types(connection, name):
    for arguments in (LIMITED, LIMITED | CLASSIC, LIMITED | QUORUM):
        assert refusal_of_declare(connection, name, arguments) is None


def test_messages_consumers_and_declarations_outlive_a_conversion_and_a_crash(tmp_path):
    backlog = [body.ljust(4000) for body in numbered(600)]
    with NodeProcess(tmp_path, "n1", message_memory_bytes=1 << 20) as server:
        with server.connect() as connection:
            channel = connection.channel()
            channel.queue_declare("q", durable=True, arguments=LIMITED)
            channel.queue_bind("q", "amq.direct", "key")
            publish(channel, "q", b"acked", b"held", *backlog)
            publish(channel, "q", b"later", headers={"x-deliver-after": HOUR_MS})
            acked, _ = get(channel, "q"), get(channel, "q")
            old_definitions = Api.of(server).get("definitions")

            rows = Ctl("--data-dir", server.data_dir).rows("convert_queue", "q")

            assert [row[:2] for row in rows] == [["q", "quorum"]]
            channel.basic_ack(acked.tag)
            channel.confirm_delivery()
            publish(channel, "key", b"urgent", exchange="amq.direct", priority=3)
            assert_takes_both_types(connection, "q")
            server.kill()
        (tmp_path / "old.json").write_text(json.dumps(old_definitions))
        server.settings["definitions"] = tmp_path / "old.json"
        server.start()

        queue = Api.of(server).get("queues/%2F/q")
        assert (queue["type"], queue["messages_delayed"]) == ("quorum", 1)
        with server.connect() as connection:
            assert_takes_both_types(connection, "q")
            inbox = Inbox(connection.channel(), "q", auto_ack=True)
            assert inbox.wait_for_bodies(602) == [b"urgent", b"held", *backlog]


def test_the_key_of_a_transient_message_outlives_a_crash_afterwards(server, api, channel):
    channel.queue_declare("keyed", durable=True, arguments={"x-message-deduplication": True})
    publish(channel, "keyed", b"original", headers={"x-deduplication-header": "key"})
    api.post("queues/%2F/keyed/convert")
    server.kill()
    server.start()
    with server.connect() as connection:
        channel = connection.channel()
        publish(channel, "keyed", b"repeat", headers={"x-deduplication-header": "key"})
        assert drain(channel, "keyed") == [b"original"]


def test_an_export_keeps_the_old_declarations_working(api, channel):
    channel.queue_declare("exported", durable=True, arguments=LIMITED)
    api.post("queues/%2F/exported/convert")
    exported = api.get("definitions/%2F")
    channel.queue_delete("exported")

    api.post("definitions/%2F", **exported)

    assert api.get("queues/%2F/exported")["type"] == "quorum"
    assert_takes_both_types(channel.connection, "exported")


def test_only_a_converted_queue_takes_either_type_and_only_with_its_arguments(api, channel):
    connection = channel.connection
    channel.queue_declare("was", durable=True, arguments=LIMITED)
    channel.queue_declare("born", durable=True, arguments=QUORUM)
    for name in ("was", "born"):
        api.post(f"queues/%2F/{name}/convert")

    assert refusal_of_declare(connection, "was", QUORUM | {"x-max-length": 10_000}) is None
    assert refusal_of_declare(connection, "was", {"x-max-length": 10_000}) == "x-max-priority"
    assert refusal_of_declare(connection, "was", QUORUM) == "x-max-length"
    assert refusal_of_declare(connection, "was", {"x-queue-type": "stream"}) == "x-queue-type"
    assert refusal_of_declare(connection, "born", {}) == "x-queue-type"


def test_a_queue_without_priorities_keeps_its_order_and_starts_to_count(api, channel):
    channel.queue_declare("plain", durable=True)
    publish(channel, "plain", b"0", priority=9)
    publish(channel, "plain", b"1")
    api.post("queues/%2F/plain/convert")
    publish(channel, "plain", b"2", priority=0)
    publish(channel, "plain", b"3", priority=9)
    assert drain(channel, "plain") == numbered(4)

    publish(channel, "plain", b"again")
    channel.basic_reject(get(channel, "plain").tag)
    assert get(channel, "plain").properties.headers["x-delivery-count"] == 1


def test_a_single_active_consumer_gives_way_to_a_higher_priority_afterwards(api, channel):
    channel.queue_declare("single", durable=True, arguments={"x-single-active-consumer": True})
    Inbox(channel, "single")
    higher = Inbox(channel, "single", arguments={"x-priority": 5})
    api.post("queues/%2F/single/convert")
    publish(channel, "single", b"next")
    assert higher.wait_for_bodies(1) == [b"next"]


@pytest.mark.parametrize(
    ("name", "flags", "cause"),
    [
        ("transient", {}, "it is not durable"),
        ("exclusive", {"durable": True, "exclusive": True}, "it is exclusive"),
        ("passing", {"durable": True, "auto_delete": True}, "cannot be auto-delete"),
        ("mqtt-subscription-cqos1", {"durable": True}, "it belongs to an MQTT session"),
        ("leveret.parked", {"durable": True}, "it is the broker's own"),
    ],
)
def test_a_refusal_names_its_cause(api, channel, name, flags, cause):
    channel.queue_declare(name, **flags)
    status, reason = api.send("POST", f"queues/%2F/{name}/convert", {}).refusal
    assert status == 400
    assert cause in reason
    assert api.get(f"queues/%2F/{name}")["type"] == "classic"


def test_a_change_of_policy_must_be_forced(server, api, channel):
    ctl = Ctl("--data-dir", server.data_dir)
    policy = {"pattern": "^tight", "definition": {"max-length": 1}, "apply-to": "quorum_queues"}
    api.put("policies/%2F/tight", **policy)
    for name in ("tight", "not-tight"):
        channel.queue_declare(name, durable=True)
        publish(channel, name, *numbered(3))
    channel.queue_declare("tight-but-transient")

    result = ctl.attempt("convert_queues", "tight")

    assert "its policies would differ in max-length" in result.stderr
    assert "1 of 2 queues could not be converted" in result.stderr
    assert api.get("queues/%2F/not-tight")["type"] == "quorum"
    assert [row[0] for row in ctl.rows("convert_queues", "tight", "--force")] == ["tight"]
    round_trip(channel)
    assert drain(channel, "tight") == [b"2"]


def test_only_an_administrator_may_convert_or_move(api, channel):
    channel.queue_declare("theirs", durable=True)
    api.put("users/maker", password="secret", tags="policymaker")
    api.put("permissions/%2F/maker", configure=".*", write=".*", read=".*")
    for action, body in [("convert", {}), ("relocate", {"node": "n1"})]:
        assert api.as_user("maker").status("POST", f"queues/%2F/theirs/{action}", body) == 401
    assert api.status("POST", "queues/%2F/theirs/relocate", {"node": "n1"}) == 204
    refusal = api.send("POST", "queues/%2F/theirs/relocate", {"node": "n2"}).refusal
    assert refusal[1].endswith("no node 'n2' in the cluster")


def test_a_delivery_from_before_the_conversion_is_flagged_after_its_requeue(api, channel):
    channel.queue_declare("requeued", durable=True)
    publish(channel, "requeued", b"held")
    held = get(channel, "requeued")
    api.post("queues/%2F/requeued/convert")

    channel.basic_nack(held.tag)

    again = get(channel, "requeued", auto_ack=True)
    assert (again.redelivered, again.properties.headers["x-delivery-count"]) == (True, 1)
    channel.queue_delete("requeued")
