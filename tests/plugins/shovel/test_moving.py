"""A shovel moves each message once, in order and unchanged."""

from random import Random

import pytest

from leveret.broker.named_properties import encode_properties
from tests.support.messaging import numbered, publish
from tests.support.waiting import wait_until


@pytest.mark.parametrize("mode", ["on-confirm", "on-publish", "no-ack"])
@pytest.mark.parametrize("pulls", [True, False])
def test_messages_arrive_once_and_in_order(near, far, pulls, mode):
    source, destination = (far, near) if pulls else (near, far)
    bodies = [b"", *numbered(500), Random(1).randbytes(3 << 20), b"", bytes(1 << 20), b"last"]
    source.fill(bodies)
    uris = (far.uri, near.inside) if pulls else (near.inside, far.uri)
    near.define(*uris, ack_mode=mode, src_prefetch_count=64)
    source.wait_for_counts(0)
    destination.wait_for_counts(len(bodies))
    assert destination.take_bodies(len(bodies)) == bodies
    assert near.status()["forwarded"] == len(bodies)


def test_properties_pass_byte_for_byte(near, far, relay):
    headers = {"z": [1, {"deep": b"\xff"}], "a": None, "big": 1 << 40}
    properties = {"headers": headers, "priority": 3, "message_id": "m", "user_id": "guest"}
    far.fill([b"body"], **properties)
    near.define(far.uri, near.inside)
    near.wait_for_counts(1)
    near.define(near.inside, relay.uri)
    sent = far.take(1)[0].properties
    assert {name: getattr(sent, name) for name in properties} == properties
    assert b"".join(sent.encode()) in relay.requests
    # The shovel's own encoder would have chosen other widths.
    assert encode_properties(properties | {"delivery_mode": 2}) not in relay.requests


def test_queues_are_declared_only_if_absent(near, far):
    near.channel.queue_declare("short", arguments={"x-max-length": 5})
    quorum = {"x-queue-type": "quorum"}
    near.define(near.inside, far.uri, src_queue="short", dest_queue="new", dest_queue_args=quorum)
    near.wait_until_running()
    declared = far.api.get(f"queues/{far.vhost}/new")
    assert (declared["durable"], declared["arguments"]) == (True, quorum)


def test_a_delayed_exchange_takes_each_message_once_and_keeps_its_delay(near, far):
    far.channel.exchange_declare(
        "later", "x-delayed-message", arguments={"x-delayed-type": "fanout"}
    )
    far.channel.queue_bind("q", "later")
    near.fill([b"in an hour"], headers={"x-delay": 3_600_000})
    near.fill([b"soon"], headers={"x-delay": 1})
    near.fill([b"now"])
    near.define(near.inside, far.uri, dest_exchange="later")
    near.wait_for_counts(0)
    far.wait_for_counts(2)
    assert sorted(far.take_bodies(2)) == [b"now", b"soon"]
    assert far.api.get(f"exchanges/{far.vhost}/later")["messages_delayed"] == 1


def test_a_predeclared_queue_is_waited_for(near, far):
    near.fill([b"early"])
    near.define(near.inside, far.uri, dest_queue="later", dest_predeclared=True)
    assert near.wait_for_reason("no queue 'later'")["state"] == "starting"
    assert near.counts() == (1, 0)
    far.channel.queue_declare("later")
    assert far.take_bodies(1, "later") == [b"early"]


@pytest.mark.parametrize(
    ("keys", "address"),
    [
        ({"dest_queue": None}, ("amq.topic", "a.b")),
        ({"dest_exchange": "amq.fanout"}, ("amq.fanout", "a.b")),
        ({"dest_exchange": "amq.fanout", "dest_exchange_key": ""}, ("amq.fanout", "")),
        ({"dest_exchange": "", "dest_exchange_key": "q"}, ("", "q")),
    ],
)
def test_between_exchanges_what_is_not_named_is_kept(near, far, keys, address):
    for exchange in ("amq.topic", "amq.fanout"):
        far.channel.queue_bind("q", exchange, "#")
    near.define(near.inside, far.uri, src_exchange="amq.topic", src_exchange_key="a.*", **keys)
    near.wait_until_running()
    publish(near.channel, "b.b", b"other", exchange="amq.topic")
    publish(near.channel, "a.b", b"wanted", exchange="amq.topic")
    (message,) = far.take(1)
    assert (message.method.exchange, message.method.routing_key) == address
    assert message.body == b"wanted"


@pytest.mark.parametrize("prefix", ["dest_", ""])
def test_headers_and_properties_are_added(near, far, prefix):
    near.fill([b""], headers={"own": 1, "x-shovelled": [{"earlier": 1}]}, app_id="a", type="t")
    keys = {
        "add_forward_headers": True,
        "add_timestamp_header": True,
        "publish_properties": {"app_id": "b", "priority": 0},
    }
    near.define(near.inside, far.uri, **{prefix + key: given for key, given in keys.items()})
    (message,) = far.take(1)
    hop, earlier = message.headers["x-shovelled"]
    assert hop == {
        "shovelled-by": near.api.get("cluster-name")["name"],
        "shovel-type": "dynamic",
        "shovel-name": "s",
        "shovel-vhost": near.vhost,
        "src-uri": near.inside,
        "dest-uri": far.uri.replace("guest:guest@", ""),
        "src-queue": "q",
        "dest-queue": "q",
    }
    assert (earlier, message.headers["own"]) == ({"earlier": 1}, 1)
    assert message.headers["x-shovelled-timestamp"] > 1_700_000_000
    properties = message.properties
    assert (properties.app_id, properties.priority, properties.type) == ("b", 0, "t")


@pytest.mark.parametrize(("after", "count"), [("queue-length", 30), (12, 12), (0, 0)])
def test_a_shovel_deletes_itself_after_its_count(near, far, after, count):
    far.fill(numbered(30))
    near.define(far.uri, near.inside, src_delete_after=after, prefetch_count=5)
    near.wait_until_deleted()
    assert near.api.get(f"shovels/{near.vhost}") == []
    assert (near.counts(), far.counts()) == ((count, 0), (30 - count, 0))
    assert near.take_bodies(count) + far.take_bodies(30 - count) == numbered(30)


def test_a_count_waits_for_its_messages(near, far):
    far.fill([b"one"])
    near.define(far.uri, near.inside, delete_after=2)
    wait_until(lambda: near.status().get("remaining") == 1)
    far.fill([b"two", bytes(2 << 20)])
    near.wait_until_deleted()
    assert (near.take_bodies(2), far.counts()) == ([b"one", b"two"], (1, 0))


def test_restarts_and_changes_in_mid_flow_repeat_nothing(near, far):
    far.fill(numbered(3000))
    for prefetch in range(10, 15):
        near.define(far.uri, near.inside, src_prefetch_count=prefetch)
        near.wait_until_running()
        near.api.delete(f"shovels/vhost/{near.vhost}/s/restart")
    far.wait_for_counts(0)
    assert near.counts() == (3000, 0)
    assert near.take_bodies(3000) == numbered(3000)


@pytest.mark.parametrize("path", ["parameters/shovel/{}/s", "shovels/vhost/{}/s", "vhosts/{}"])
def test_deleting_ends_its_connections(near, far, path):
    near.define(far.uri, near.inside)
    near.wait_until_running()

    def names():
        connections = near.api.get("connections") + far.api.get("connections")
        return [
            connection["client_properties"].get("connection_name") for connection in connections
        ]

    wait_until(lambda: names().count("Shovel s") == 2)
    near.api.delete(path.format(near.vhost))
    wait_until(lambda: "Shovel s" not in names())
    assert near.api.status("GET", f"shovels/vhost/{near.vhost}/s") == 404


def test_a_queue_may_be_its_own_destination_for_one_round(near):
    near.fill(numbered(5))
    keys = {"delete_after": "queue-length", "publish_properties": {"app_id": "amended"}}
    near.define(near.inside, near.inside, **keys)
    near.wait_until_deleted()
    taken = [(message.body, message.properties.app_id) for message in near.take(5)]
    assert taken == [(body, "amended") for body in numbered(5)]


def test_an_exchange_may_be_its_own_destination_with_another_key(near):
    near.channel.queue_bind("q", "amq.direct", "new")
    ends = {"src_exchange": "amq.direct", "dest_exchange": "amq.direct"}
    near.define(near.inside, near.inside, **ends, src_exchange_key="old", dest_exchange_key="new")
    near.wait_until_running()
    publish(near.channel, "old", b"renamed", exchange="amq.direct")
    assert near.take_bodies(1) == [b"renamed"]


def test_only_the_destination_queue_gets_a_message_with_a_cc_header(near, far):
    near.fill([b"once"], headers={"CC": ["other"]})
    far.channel.queue_declare("other")
    near.define(near.inside, far.uri)
    assert far.take(1)[0].headers == {"x-shovelled-cc": ["other"]}
    assert far.counts("other") == (0, 0)


def test_a_shovel_with_a_duration_deletes_itself(near, far):
    near.fill([b"1", b"2"])
    near.define(near.inside, far.uri, src_delete_after_duration=1)
    near.wait_until_deleted()
    assert near.counts()[0] + far.counts()[0] == 2


def test_a_uri_without_a_host_ignores_certificates(near, far):
    near.fill([b"1"])
    near.define(f"{near.inside}?verify=verify_peer&cacertfile=absent", far.uri)
    assert far.take_bodies(1) == [b"1"]
