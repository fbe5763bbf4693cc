"""A shovel loses no message when a broker or the network fails, or a message is refused."""

import psutil
import pytest

from tests.management.health.outputs import expect, expect_end
from tests.plugins.shovel.sides import FROM_1_0, TO_1_0
from tests.support.messaging import get, numbered, publish
from tests.support.waiting import wait_until

FULL_AT_5 = {"x-max-length": 5, "x-overflow": "reject-publish"}


def test_nothing_is_acknowledged_before_its_confirm(near, far, relay):
    near.define(near.inside, relay.uri, src_prefetch_count=10)
    near.wait_until_running()
    relay.passes_answers = False
    near.fill(numbered(25))
    far.wait_for_counts(10)
    assert near.counts() == (15, 10)
    relay.cut()
    near.wait_for_counts(25)
    relay.is_up = relay.passes_answers = True
    near.wait_for_counts(0)
    assert far.take_bodies(35) == numbered(10) + numbered(25)


def test_missing_heartbeats_are_noticed(near, far, relay):
    near.define(f"{relay.uri}?heartbeat=1", near.inside, reconnect_delay=0)
    near.wait_until_running()
    relay.passes_answers = False
    assert near.wait_for_reason("its heartbeats have stopped")["state"] == "terminated"
    assert b"\x08\0\0\0\0\0\0\xce" in relay.requests
    relay.passes_answers = True
    near.api.delete(f"shovels/vhost/{near.vhost}/s/restart")
    near.wait_until_running()


def test_a_server_that_never_answers_gives_way_to_the_next_uri(near, far, relay):
    relay.passes_answers = False
    near.define([f"{relay.uri}?connection_timeout=50", far.uri], near.inside)
    near.wait_until_running()
    assert near.status()["src_uri"] == far.uri.replace("guest:guest@", "")


def test_a_full_queue_loses_nothing_keeps_order_and_spends_no_delivery(near, far):
    far.channel.queue_declare("small", arguments=FULL_AT_5)
    near.channel.queue_declare("once", arguments={"x-delivery-limit": 0})
    near.fill(numbered(30), "once")
    near.define(near.inside, far.uri, src_queue="once", dest_queue="small")
    near.wait_for_reason("refuses a message to exchange '' with key 'small'")
    near.wait_for_counts(0, 25, "once")
    assert f"shovel 's' in vhost '{near.vhost}'" in expect(near.broker, "shovels_held_up")["detail"]
    assert [get(far.channel, "small", auto_ack=True).body for _ in range(30)] == numbered(30)
    near.wait_for_counts(0, 0, "once")
    assert (far.counts("small"), "reason" in near.status()) == ((0, 0), False)
    expect_end(near.broker, "shovels_held_up")


def test_a_large_message_that_is_refused_is_fetched_again(near, far):
    far.channel.queue_declare("small", arguments=FULL_AT_5)
    bodies = [*numbered(5), bytes(2 << 20), b"last"]
    near.fill(bodies)
    near.define(near.inside, far.uri, dest_queue="small")
    near.wait_for_reason("refused a message of over 1 MiB")
    assert [get(far.channel, "small", auto_ack=True).body for _ in bodies] == bodies
    near.wait_for_counts(0)


def test_an_unroutable_message_waits_for_a_binding(near, far):
    far.channel.queue_bind("q", "amq.direct", "known")
    for key in ("known", "unknown"):
        near.channel.queue_bind("q", "amq.direct", key)
    for number, key in enumerate(["known", "unknown", "known"]):
        publish(near.channel, key, b"%d" % number, exchange="amq.direct")
    near.define(near.inside, far.uri, dest_queue=None)
    near.wait_for_reason("has no queue for a message to exchange 'amq.direct' with key 'unknown'")
    assert sum(near.counts()) >= 1
    far.channel.queue_bind("q", "amq.direct", "unknown")
    near.wait_for_counts(0)
    assert sorted(far.take_bodies(3)) == numbered(3)


def test_deleted_queues_are_declared_again(near, far):
    near.define(near.inside, far.uri)
    near.wait_until_running()
    for side in (near, far):
        side.channel.queue_delete("q")
        wait_until(lambda: "q" in near.api.names(f"queues/{near.vhost}"))
        near.fill([b"again"])
        near.wait_for_counts(0)
        assert far.take_bodies(1) == [b"again"]


def test_a_message_that_closes_the_channel_holds_up_the_rest_until_it_is_let_in(near, far):
    user = far.vhost
    far.api.put(f"users/{user}", password="secret", tags="")
    far.api.put(f"permissions/{far.vhost}/{user}", configure=".*", write=".*", read=".*")
    near.fill([b"before"])
    near.fill([b"signed"], user_id="guest")
    near.fill([b"after"])
    near.define(near.inside, far.uri.replace("guest:guest", f"{user}:secret"))
    near.wait_for_reason("user_id property set to 'guest'")
    wait_until(lambda: sum(near.counts()) == 2)
    far.api.put(f"users/{user}", password="secret", tags="impersonator")
    near.wait_for_counts(0)
    bodies = far.take_bodies(far.counts()[0])
    assert bodies in ([b"before"] * copies + [b"signed", b"after"] for copies in (1, 2))


def test_a_message_with_no_room_for_added_headers_stays_and_repeats_no_other(near, far):
    near.fill([b"before"])
    near.fill([b"large"], headers={"h": "x" * 100_000})
    near.fill([b"after"])
    near.define(near.inside, far.uri, add_timestamp_header=True, reconnect_delay=0)
    near.wait_for_reason("cannot change a message")
    assert (near.counts(), far.counts()) == ((2, 0), (1, 0))


def test_an_exchanges_messages_outlast_an_outage_of_the_destination(near, far, relay):
    near.define(near.inside, relay.uri, src_exchange="amq.fanout", src_prefetch_count=3)
    near.wait_until_running()
    relay.cut()
    near.wait_for_reason("the connection was lost")
    publish(near.channel, "", *numbered(10), exchange="amq.fanout")
    relay.is_up = True
    assert far.take_bodies(10) == numbered(10)


@pytest.mark.parametrize("keys", [{}, FROM_1_0 | TO_1_0], ids=["0-9-1", "1.0"])
def test_a_blocked_destination_is_shown_and_little_is_held(far, new_side, keys):
    own = new_side("own", disk_free_bytes_min=1 << 60)
    publish(far.channel, "q", *[bytes(512 << 10)] * 200)
    memory = psutil.Process(own.broker.pid).memory_info
    before = memory().rss
    own.define(far.uri, own.inside, **keys)
    assert own.wait_for_reason("blocks publishers")["blocked_status"] == "blocked"
    wait_until(lambda: far.counts()[1] >= 16)
    assert far.counts()[0] > 100
    assert memory().rss - before < 50 << 20
    own.api.delete(f"parameters/shovel/{own.vhost}/s")
    far.wait_for_counts(200)


@pytest.mark.parametrize("pulls", [True, False])
def test_none_is_lost_and_order_holds_when_either_side_is_killed(new_side, pulls):
    near, far = new_side("near"), new_side("far")
    source, destination = (far, near) if pulls else (near, far)
    bodies = numbered(2000)
    source.fill(bodies)
    uris = (far.uri, near.inside) if pulls else (near.inside, far.uri)
    near.define(*uris, src_prefetch_count=4)
    for side in (far, near):
        reached = destination.counts()[0]
        wait_until(
            lambda reached=reached: destination.counts()[0] > reached or not any(source.counts())
        )
        side.broker.kill()
        side.start_again()
    source.wait_for_counts(0)
    assert list(dict.fromkeys(destination.take_bodies(destination.counts()[0]))) == bodies


def test_a_clean_stop_repeats_nothing(far, new_side):
    own = new_side("own")
    far.fill(numbered(2000))
    own.define(far.uri, own.inside, src_prefetch_count=4)
    wait_until(lambda: own.counts()[0])
    own.close()
    own.broker.stop()
    own.start_again()
    far.wait_for_counts(0)
    assert own.counts() == (2000, 0)
