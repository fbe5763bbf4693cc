"""A queue's history keeps the messages that leave it, and a replay brings them back."""

from contextlib import closing

import pytest

from tests.broker.queue.features.helpers import UNIQUE, after, bodies_of, keyed
from tests.cli.commands import LEVERET, output, run
from tests.management.client import Api
from tests.protocols.mqtt import clients as mqtt
from tests.protocols.stomp import client as stomp
from tests.support.messaging import (
    HOUR_MS,
    QUORUM,
    Inbox,
    closes_channel,
    depth,
    drain,
    drain_messages,
    get,
    numbered,
    publish,
    reject_next,
    round_trip,
    take,
    the_queue,
)
from tests.support.operator import PASSWORD, Operator
from tests.support.process import BrokerProcess
from tests.support.waiting import wait_until

pytestmark = pytest.mark.leveret_only

HISTORY = {"x-history": "1h"}
LEFT = "state=acked,rejected,expired,dropped,purged,moved"


def history(api, queue, query=LEFT):
    return api.get(f"find/%2F?queue={queue}&limit=10000&{query}")["matches"]


def outcomes(api, queue):
    return [(match["payload"], match["state"]) for match in history(api, queue)]


def replay(api, queue, **body):
    return api.post(f"queues/%2F/{queue}/replay", **{"where": {}} | body)


def test_every_way_of_leaving_has_its_outcome(api, channel, queue_with, new_queue):
    queue, other = queue_with(HISTORY, {"x-max-length": 1}), new_queue()
    publish(channel, queue, b"acked")
    channel.basic_nack(get(channel, queue).tag)
    channel.basic_ack(get(channel, queue).tag)
    publish(channel, queue, b"rejected")
    reject_next(channel, queue)
    publish(channel, queue, b"expired", expiration="0")
    publish(channel, queue, b"dropped", b"moved")
    api.post(f"queues/%2F/{queue}/move", destination=other)
    publish(channel, queue, b"removed", message_id="it")
    api.post(f"queues/%2F/{queue}/remove", where={"message_id": "it"})
    publish(channel, queue, b"purged")
    channel.queue_purge(queue)
    publish(channel, queue, b"auto")
    consumer = Inbox(channel, queue, auto_ack=True)
    consumer.wait_for(1)

    matches = history(api, queue)
    assert [(each["payload"], each["state"], each["delivery_count"]) for each in matches] == [
        ("acked", "acked", 2),
        ("rejected", "rejected", 1),
        ("expired", "expired", 0),
        ("dropped", "dropped", 0),
        ("moved", "moved", 0),
        ("removed", "purged", 0),
        ("purged", "purged", 0),
        ("auto", "acked", 1),
    ]
    users = [each.get("consumer") and each["consumer"]["user"] for each in matches]
    assert users == ["guest", "guest", None, None, None, None, None, "guest"]
    assert matches[-1]["consumer"]["consumer_tag"] == consumer.tag
    assert all(each["arrived_at"] <= each["left_at"] for each in matches)


def test_a_search_shows_the_whole_way_of_a_message(api, channel, new_queue, name):
    last = new_queue(HISTORY)
    first = new_queue(HISTORY | {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": last})
    publish(channel, first, b"order", message_id=name)
    reject_next(channel, first)
    get(channel, last, auto_ack=True)
    replay(api, first)

    matches = api.get(f"find/%2F?message_id={name}")["matches"]
    way = {(match["queue"], match["state"]) for match in matches}
    assert way == {(first, "rejected"), (last, "acked"), (first, "ready")}


def test_a_replay_has_the_first_order_and_passes_deduplication(api, channel, queue_with):
    queue = queue_with(HISTORY, UNIQUE | {"x-cache-ttl": HOUR_MS})
    for body in numbered(5):
        publish(channel, queue, body, headers=keyed(body.decode()), correlation_id="c")
    channel.basic_nack(get(channel, queue).tag)  # A quorum queue moves it to the back.
    for message in reversed(take(channel, queue, 5)):
        channel.basic_ack(message.tag)
    round_trip(channel)

    assert api.post(f"dry-run/queues/%2F/{queue}/replay", where={})["matched"] == 5
    assert depth(channel, queue) == 0
    assert replay(api, queue, where={"state": "acked", "since": "1h"}) == {"replayed": 5}

    replayed = drain_messages(channel, queue)
    assert bodies_of(replayed) == numbered(5)
    assert {each.headers["x-replayed-from"] for each in replayed} == {queue}
    assert {each.properties.correlation_id for each in replayed} == {"c"}


def test_a_purge_is_undone_with_large_and_delayed_messages(api, channel, new_queue):
    queue, large = new_queue(HISTORY | QUORUM, durable=True), bytes(range(256)) * 5000
    publish(channel, queue, b"later", headers=after(HOUR_MS))
    publish(channel, queue, b"small", large)
    assert channel.queue_purge(queue).method.message_count == 3

    assert replay(api, queue, where={"state": "purged"}) == {"replayed": 3}

    assert drain(channel, queue) == [b"small", large]
    assert [each["payload"] for each in history(api, queue, "state=delayed")] == ["later"]


def test_a_replay_pushes_nothing_out_and_can_go_on(api, channel, new_queue):
    queue, small = new_queue(HISTORY), new_queue({"x-max-length": 3})
    publish(channel, queue, *numbered(4))
    publish(channel, small, b"own")
    channel.queue_purge(queue)

    assert replay(api, queue, destination=small) == {
        "replayed": 2,
        "remaining": 2,
        "problem": f"{the_queue(small)} is full",
    }
    assert drain(channel, small) == [b"own", b"0", b"1"]
    assert replay(api, queue, destination=small, skip=2) == {"replayed": 2}
    assert drain(channel, small) == [b"2", b"3"]


def test_a_handle_replays_one_message(api, channel, new_queue):
    queue = new_queue(HISTORY)
    publish(channel, queue, *numbered(3))
    channel.queue_purge(queue)

    handles = [history(api, queue)[1]["handle"]]
    assert replay(api, queue, where={"handles": handles}) == {"replayed": 1}
    assert drain(channel, queue) == [b"1"]


def test_only_a_committed_ack_is_recorded(api, channel, plain_channel, new_queue):
    queue = new_queue(HISTORY)
    publish(channel, queue, b"a", b"b")
    first, second = take(plain_channel, queue, 2)
    plain_channel.tx_select()
    plain_channel.basic_ack(first.tag)
    plain_channel.tx_rollback()
    plain_channel.basic_ack(second.tag)
    plain_channel.tx_commit()

    assert outcomes(api, queue) == [("b", "acked")]


def test_a_policy_turns_it_on_shortens_it_and_turns_it_off(api, channel, queue, set_policy):
    def pass_through(body):
        publish(channel, queue, body)
        get(channel, queue, auto_ack=True)

    pass_through(b"before")
    set_policy(queue, HISTORY)
    pass_through(b"first")
    assert outcomes(api, queue) == [("first", "acked")]

    set_policy(queue, None)
    set_policy(queue, HISTORY)
    pass_through(b"second")
    assert outcomes(api, queue) == [("second", "acked")]

    set_policy(queue, {"x-history": 50})
    wait_until(lambda: api.get(f"queues/%2F/{queue}/history")["bytes"] == 0)
    assert replay(api, queue) == {"replayed": 0}


def test_the_oldest_go_at_the_limit_of_size(api, channel, new_queue):
    queue = new_queue(HISTORY | {"x-history-bytes": 40_000})
    bodies = [b"%01000d" % number for number in range(100)]
    publish(channel, queue, *bodies)
    channel.queue_purge(queue)

    wait_until(lambda: api.get(f"queues/%2F/{queue}/history")["bytes"] <= 40_000)
    count = replay(api, queue)["replayed"]
    assert count >= 28
    assert drain(channel, queue) == bodies[-count:]


def test_a_bad_duration_is_refused(channel, name):
    problem = "give a number above 0 and one of s, m, h, D, M and Y, such as '1h'"
    with closes_channel(channel, 406, f"invalid arg 'x-history' for {the_queue(name)}: {problem}"):
        channel.queue_declare(name, durable=True, arguments={"x-history": "an hour"})


def test_a_replay_that_cannot_work_says_why(api, queue, new_queue):
    def refusal(name, body):
        return api.send("POST", f"queues/%2F/{name}/replay", body).refusal

    kept = new_queue(HISTORY)
    assert "keeps no history" in refusal(queue, {"where": {}})[1]
    assert refusal(kept, {}) == (400, "a replay needs where; {} is the whole history")
    assert "has left" in refusal(kept, {"where": {"state": "ready"}})[1]
    assert refusal(kept, {"where": {}, "destination": "absent"})[0] == 404


def test_it_outlives_a_kill_and_gives_way_to_the_disk_alarm(tmp_path):
    with BrokerProcess(tmp_path / "data", password_hashing="sha256") as broker:
        api = Api.of(broker)
        for name, durable in (("kept", True), ("gone", False)):
            api.put(f"queues/%2F/{name}", durable=durable, auto_delete=False, arguments=HISTORY)
            api.publish("%2F", name, "x" * 500_000)
            api.take("%2F", name)
        api.publish("%2F", "kept", "last", delivery_mode=2)
        api.delete("queues/%2F/kept/contents")
        broker.kill()
        broker.start()
        api = Api.of(broker)

        assert replay(api, "kept") == {"replayed": 2}
        assert [len(each["payload"]) for each in api.take("%2F", "kept")] == [500_000, 4]

        (node,) = api.get("nodes")
        limit = node["disk_free"] - (64 << 20)  # Within the margin that histories leave.
        api.put(f"nodes/{node['name']}/disk-free-limit", absolute=limit)
        wait_until(lambda: not api.get("queues/%2F/kept/history")["recording"])
        assert outcomes(api, "kept") == []
        wait_until(lambda: "history_shortened" in api.names("health/conditions"))
        wait_until(lambda: not list((tmp_path / "data" / "streams").iterdir()))


def test_what_mqtt_and_stomp_clients_took_is_replayed_from_a_backup(tmp_path):
    ports, copy = {"mqtt_port": 0, "stomp_port": 0}, tmp_path / "copy"
    session, large = "mqtt-subscription-cqos1", bytes(range(256)) * 5000
    with BrokerProcess(tmp_path / "data", **ports) as broker:
        api = Api.of(broker)
        api.put("policies/%2F/keep", pattern="", definition={"history": "1h"})
        with closing(mqtt.Raw(mqtt.dial(broker))) as client:
            client.connect("c", persistent=True, user="guest", password="guest")
            client.subscribe("t")
            client.publish("t", b"by mqtt")
            assert client.payloads(1) == [b"by mqtt"]
            client.ping()
        with closing(stomp.Stomp(stomp.port_of(broker))) as client:
            client.log_in()
            client.subscribe("/queue/q", ack="client", id="s")
            client.send("/queue/q", b"small", large, persistent="true")
            client.cast("ACK", id=client.messages(2)[1]["ack"])
            wait_until(lambda: len(history(api, "q")) == 2)
        assert [each["consumer"]["consumer_tag"] for each in history(api, "q")] == ["T_s"] * 2
        assert outcomes(api, session) == [("by mqtt", "acked")]
        output(run(*LEVERET, "backup", copy, "--data-dir", tmp_path / "data"))

    with BrokerProcess(copy, **ports) as restored:
        api = Api.of(restored)
        assert [replay(api, name)["replayed"] for name in (session, "q")] == [1, 2]
        with closing(mqtt.Raw(mqtt.dial(restored))) as client:
            client.connect("c", persistent=True, user="guest", password="guest")
            assert client.payloads(1) == [b"by mqtt"]
        with closing(stomp.Stomp(stomp.port_of(restored))) as client:
            client.log_in()
            client.subscribe("/queue/q")
            found = [(each.body, each["x-replayed-from"]) for each in client.messages(2)]
            assert found == [(b"small", "q"), (large, "q")]


@pytest.mark.parametrize(("lacks", "visible"), [("read", 0), ("write", 1)])
def test_a_replay_needs_to_read_and_to_write(broker, operator, lacks, visible):
    channel, path = operator.channel(), f"queues/{operator.vhost}/q/replay"
    channel.queue_declare("q", durable=True, arguments=HISTORY)
    publish(channel, "q", b"secret")
    channel.queue_purge("q")
    user = Operator(broker, (operator.add_user(tags="management", **{lacks: ""}), PASSWORD))

    for route in (path, f"dry-run/{path}"):
        status, answer = user.request("POST", route, {"where": {}})
        assert (status in (401, 403), lacks in answer["reason"]) == (True, True)
    assert len(user.request("GET", f"find/{operator.vhost}")[1]["matches"]) == visible
    assert depth(channel, "q") == 0
