"""The buffer queue of a shovel whose source is an exchange."""

import re

import pytest

from tests.plugins.shovel.sides import value
from tests.support.messaging import is_routed, numbered, publish
from tests.support.waiting import wait_until

FULL = {"max-length": 0, "overflow": "reject-publish"}
TAP = {"src_exchange": "amq.direct", "src_exchange_key": "a"}


def own_queues(side):
    queues = side.api.get(f"queues/{side.vhost}")
    return {queue["name"]: queue["durable"] for queue in queues if queue["name"] != "q"}


def test_messages_wait_while_the_source_is_out_of_reach(near, far, relay):
    near.define(relay.uri, near.inside, src_exchange="amq.fanout")
    near.wait_until_running()
    relay.cut()
    near.wait_for_reason("the connection was lost")
    publish(far.channel, "", *numbered(10), exchange="amq.fanout")
    near.define(far.uri, near.inside, src_exchange="amq.fanout", src_prefetch_count=3)
    assert near.take_bodies(10) == numbered(10)


def test_each_broker_has_its_own_queue_and_finds_it_after_a_crash(far, new_side):
    sides = [new_side("first"), new_side("second")]
    for side in sides:
        side.define(far.uri, side.inside, src_exchange="amq.fanout")
        side.wait_until_running()
    sides[0].broker.kill()
    publish(far.channel, "", *numbered(10), exchange="amq.fanout")
    sides[0].start_again()
    assert [side.take_bodies(10) for side in sides] == [numbered(10)] * 2


def test_the_queue_is_deleted_with_its_shovel_or_its_binding(near, far):
    seen = []
    for key in ("a", "b"):
        near.define(far.uri, near.inside, src_exchange="amq.direct", src_exchange_key=key)
        near.wait_until_running()
        seen += wait_until(lambda: len(names := own_queues(far)) == 1 and names)
    assert len(set(seen)) == len(seen) == 2
    near.api.delete(f"parameters/shovel/{near.vhost}/s")
    wait_until(lambda: not own_queues(far))


def test_without_confirms_the_queue_is_temporary(near, far):
    near.define(far.uri, near.inside, src_exchange="amq.fanout", ack_mode="no-ack")
    near.wait_until_running()
    assert list(own_queues(far).values()) == [False]


def test_a_user_who_may_not_declare_the_queue_is_told_why(near, far):
    user, names = far.vhost, r"^amq\."
    far.api.put(f"users/{user}", password="secret", tags="")
    far.api.put(f"permissions/{far.vhost}/{user}", configure=names, write=names, read=names)
    uri = far.uri.replace("guest:guest", f"{user}:secret")
    near.define(uri, near.inside, src_exchange="amq.fanout")
    status = near.wait_for_reason("needs configure, write and read on '^shovel-'")
    assert "access to queue 'shovel-s-" in status["reason"]
    assert (status["state"], own_queues(far)) == ("starting", {})
    names += "|^shovel-"
    far.api.put(f"permissions/{far.vhost}/{user}", configure=names, write=names, read=names)
    near.wait_until_running()


def test_a_policymaker_who_may_not_declare_the_queue_is_refused_at_once(near):
    user = near.vhost
    near.api.put(f"users/{user}", password="secret", tags="policymaker")
    near.api.put(f"permissions/{near.vhost}/{user}", configure="^amq", write=".*", read=".*")
    shovel = {"value": value(near.inside, near.inside, src_exchange="amq.fanout")}
    answer = near.api.as_user(user).send("PUT", f"parameters/shovel/{near.vhost}/s", shovel)
    assert answer.status == 400
    assert "access to queue 'shovel-s-" in answer.json["reason"]


def test_the_queue_never_expires(near, far):
    near.define(far.uri, near.inside, src_exchange="amq.fanout")
    near.wait_until_running()
    [name] = own_queues(far)
    assert "x-expires" not in far.api.get(f"queues/{far.vhost}/{name}")["arguments"]


def back_up(near, source, uri, **keys):
    """Define a shovel whose destination refuses everything. Return its queue, with 10 messages."""
    near.api.put(f"policies/{near.vhost}/full", pattern="^q$", definition=FULL)
    near.define(uri, near.inside, **TAP, **keys)
    near.wait_until_running()
    publish(source.channel, "a", *numbered(10), exchange="amq.direct", delivery_mode=2)
    near.wait_for_reason("the destination refuses")
    [name] = own_queues(source)
    return name


def make_room(near):
    near.api.delete(f"policies/{near.vhost}/full")


def delete(near):
    near.api.delete(f"parameters/shovel/{near.vhost}/s")


def wait_until_kept(near, source, name):
    wait_until(lambda: f"The queue '{name}'" in near.broker.log())
    assert not is_routed(source.channel, "a", "amq.direct")
    source.wait_for_counts(10, queue=name)


@pytest.mark.parametrize("where", ["far", "near"])
def test_a_deleted_shovels_messages_are_kept_until_it_is_defined_again(near, far, where):
    source, uri = (far, far.uri) if where == "far" else (near, near.inside)
    name = back_up(near, source, uri)
    delete(near)
    wait_until_kept(near, source, name)
    make_room(near)
    near.define(uri, near.inside, **TAP)
    assert near.take_bodies(10) == numbered(10)


@pytest.mark.parametrize(
    "change",
    [{"src_exchange_key": "b"}, {"src_exchange": "amq.topic"}],
    ids=str,
)
def test_buffered_messages_move_when_the_binding_changes(near, far, change):
    name = back_up(near, far, far.uri)
    near.define(far.uri, near.inside, **TAP | change)
    make_room(near)
    assert sorted(near.take_bodies(10)) == numbered(10)
    wait_until(lambda: name not in own_queues(far))


def test_buffered_messages_are_kept_when_the_destination_changes_too(near, far):
    name = back_up(near, far, far.uri)
    near.define(far.uri, near.inside, src_exchange="amq.topic", dest_queue="other")
    wait_until_kept(near, far, name)


def test_another_user_does_not_get_the_buffered_messages(near, far):
    name, user = back_up(near, far, far.uri), near.vhost
    near.api.put(f"users/{user}", password="secret", tags="policymaker")
    near.api.put(f"permissions/{near.vhost}/{user}", configure=".*", write=".*", read=".*")
    shovel = value(near.inside, near.inside, src_exchange="amq.topic")
    near.api.as_user(user).put(f"parameters/shovel/{near.vhost}/s", value=shovel)
    wait_until_kept(near, far, name)


def test_buffered_messages_move_when_a_former_source_returns(near, far, relay):
    back_up(near, far, relay.uri)
    relay.cut()
    near.define(near.inside, near.inside, **TAP)
    make_room(near)
    near.wait_until_running()
    publish(near.channel, "a", b"new", exchange="amq.direct")
    assert near.take_bodies(1) == [b"new"]
    relay.is_up = True
    assert near.take_bodies(10) == numbered(10)
    wait_until(lambda: not own_queues(far))


@pytest.mark.parametrize("change", ["address", "key"])
def test_another_spelling_of_the_source_leaves_the_queue_bound(near, far, relay, change):
    near.define(relay.uri, near.inside, src_exchange="amq.fanout")
    near.wait_until_running()
    before = len(relay.requests)
    if change == "key":
        near.define(relay.uri, near.inside, src_exchange="amq.fanout", src_exchange_key="")
    else:
        near.define(far.uri, near.inside, src_exchange="amq.fanout")
        wait_until(lambda: re.search(rb"shovel-s-\w{24}-", relay.requests[before:]))
    near.wait_until_running()
    wait_until(lambda: len(far.api.get(f"vhosts/{far.vhost}/connections")) == 2)
    publish(far.channel, "", b"moved", exchange="amq.fanout")
    assert near.take_bodies(1) == [b"moved"]


def test_a_deletion_during_an_outage_is_finished_even_after_a_crash(new_side, far, relay):
    near = new_side("near")
    name = back_up(near, far, relay.uri)
    relay.cut()
    delete(near)
    near.broker.kill()
    near.start_again()
    relay.is_up = True
    wait_until_kept(near, far, name)


def test_the_queue_is_cleaned_up_when_its_exchange_is_gone(near, far):
    far.channel.exchange_declare("gone")
    near.define(far.uri, near.inside, src_exchange="gone")
    near.wait_until_running()
    far.channel.exchange_delete("gone")
    delete(near)
    wait_until(lambda: not own_queues(far))


def test_a_delayed_message_is_not_deleted_with_the_queue(near, far):
    near.api.put(f"policies/{near.vhost}/full", pattern="^q$", definition=FULL)
    near.define(far.uri, near.inside, **TAP)
    near.wait_until_running()
    [name] = own_queues(far)
    publish(far.channel, "a", b"late", exchange="amq.direct", headers={"x-deliver-after": 700})
    delete(near)
    assert far.take_bodies(1, name) == [b"late"]
