"""The queue in which an exchange's messages wait for a shovel."""

from tests.support.messaging import numbered, publish
from tests.support.waiting import wait_until


def own_queues(side):
    queues = side.api.get(f"queues/{side.vhost}")
    return {each["name"]: each["durable"] for each in queues if each["name"] != "q"}


def test_messages_wait_while_the_source_is_out_of_reach(near, far, relay):
    near.define(relay.uri, near.inside, src_exchange="amq.fanout")
    near.wait_until_running()
    relay.cut()
    near.wait_for_reason("the connection was lost")
    publish(far.channel, "", *numbered(10), exchange="amq.fanout")
    near.define(far.uri, near.inside, src_exchange="amq.fanout", src_prefetch_count=3)
    assert near.take_bodies(10) == numbered(10)


def test_each_broker_has_its_own_and_finds_it_after_a_crash(far, new_side):
    sides = [new_side("first"), new_side("second")]
    for side in sides:
        side.define(far.uri, side.inside, src_exchange="amq.fanout")
        side.wait_until_running()
    sides[0].broker.kill()
    publish(far.channel, "", *numbered(10), exchange="amq.fanout")
    sides[0].start_again()
    assert [side.take_bodies(10) for side in sides] == [numbered(10)] * 2


def test_it_goes_with_its_shovel_or_its_binding(near, far):
    seen = []
    for key in ("a", "b"):
        near.define(far.uri, near.inside, src_exchange="amq.direct", src_exchange_key=key)
        near.wait_until_running()
        seen += own_queues(far)
    assert len(set(seen)) == len(seen) == 2
    near.api.delete(f"parameters/shovel/{near.vhost}/s")
    wait_until(lambda: not own_queues(far))


def test_without_confirms_it_is_temporary(near, far):
    near.define(far.uri, near.inside, src_exchange="amq.fanout", ack_mode="no-ack")
    near.wait_until_running()
    assert list(own_queues(far).values()) == [False]


def test_a_user_who_may_have_only_temporary_queues_is_warned(new_side, far):
    near = new_side("near")  # Other tests may have used up the rate of the shared log.
    user, names = far.vhost, r"^amq\."
    far.api.put(f"users/{user}", password="secret", tags="")
    far.api.put(f"permissions/{far.vhost}/{user}", configure=names, write=names, read=names)
    uri = far.uri.replace("guest:guest", f"{user}:secret")
    near.define(uri, near.inside, src_exchange="amq.fanout")
    near.wait_until_running()
    publish(far.channel, "", b"moved", exchange="amq.fanout")
    assert near.take_bodies(1) == [b"moved"]
    assert "may not declare the queue 'shovel-s-" in near.broker.log()
