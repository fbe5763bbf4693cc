"""Shovels with an AMQP 1.0 end, and 1.0 messages in any shovel."""

from random import Random

import pytest

from leveret.message.amqp10 import codes
from leveret.message.amqp10.types import Described, Symbol
from leveret.message.amqp10.values import encode
from tests.plugins.shovel.sides import FROM_1_0, TO_1_0
from tests.support.bare_messages import DURABLE, LARGE, SMALL, bare_of, receive, receive_bare, send
from tests.support.messaging import numbered
from tests.support.waiting import wait_until


@pytest.mark.parametrize(
    ("pulls", "keys"), [(True, FROM_1_0 | TO_1_0), (True, FROM_1_0), (False, TO_1_0)]
)
def test_the_bare_message_passes_byte_for_byte(near, far, pulls, keys):
    source, destination = (far, near) if pulls else (near, far)
    sent = [*SMALL, LARGE, *SMALL]
    send(source.uri, "q", sent)
    near.define(*((far.uri, near.inside) if pulls else (near.inside, far.uri)), **keys)
    assert receive_bare(destination.uri, "q", len(sent)) == sent
    source.wait_for_counts(0)
    assert near.status()["forwarded"] == len(sent)


def test_a_0_9_1_shovel_within_the_broker_keeps_it_too(near):
    near.fill([b"first"])
    send(near.uri, "q", [LARGE, *SMALL])
    near.define(near.inside, near.inside, dest_queue="to", dest_add_timestamp_header=True)
    near.wait_until_running()
    first, *others = receive(near.uri, "to", 2 + len(SMALL))
    assert (first.body, [bare_of(each.payload) for each in others]) == (b"first", [LARGE, *SMALL])
    assert "x-shovelled-timestamp" in others[-1].annotations

    overwritten = {"correlation_id": "new"}
    near.define(near.inside, near.inside, dest_queue="to", dest_publish_properties=overwritten)
    send(near.uri, "q", SMALL[:1])
    assert receive(near.uri, "to", 1)[0].section(codes.PROPERTIES)[5] == "new"


@pytest.mark.parametrize("mode", ["on-confirm", "no-ack"])
def test_messages_arrive_once_and_in_order(near, far, mode):
    bodies = [b"", *numbered(400), Random(1).randbytes(2 << 20), b"last"]
    near.fill(bodies, correlation_id="c", headers={"n": 1, "CC": ["other"]})
    far.channel.queue_declare("other")
    keys = FROM_1_0 | TO_1_0 | {"ack_mode": mode, "src_prefetch_count": 7}
    near.define(near.inside, far.uri, src_delete_after="queue-length", **keys)
    near.wait_until_deleted()
    far.wait_for_counts(len(bodies))
    arrived = far.take(len(bodies))
    assert [message.body for message in arrived] == bodies
    assert arrived[0].properties.correlation_id == "c"
    assert arrived[0].properties.headers == {"n": 1, "x-shovelled-cc": ["other"]}
    assert (near.counts(), far.counts("other")) == ((0, 0), (0, 0))


def test_properties_and_annotations_are_added(near, far):
    own = encode(Described(codes.MESSAGE_ANNOTATIONS, {Symbol("x-own"): 1, Symbol("x-set"): 1}))
    send(near.uri, "q", SMALL[:1], DURABLE + own)
    near.define(
        near.inside,
        f"{far.broker.url}?hostname=vhost:{far.vhost}&sasl=plain",
        **TO_1_0 | {"dest_address": "/queues/a%20b"},
        dest_properties={"subject": "new", "group_id": "g"},
        dest_application_properties={"s": "new", "more": 5},
        dest_message_annotations={"x-set": "new"},
        dest_add_forward_headers=True,
        dest_add_timestamp_header=True,
    )
    near.wait_until_running()
    (got,) = receive(far.uri, "a b", 1)
    assert got.section(codes.PROPERTIES) == [7, None, "to", "new", *[None] * 6, "g"]
    assert got.section(codes.APPLICATION_PROPERTIES) == {"n": 1, "s": "new", "more": 5}
    expected = {"x-own": 1, "x-set": "new", "x-opt-shovel-name": "s"}
    assert {name: got.annotations[name] for name in expected} == expected
    assert got.annotations["x-opt-shovelled-timestamp"] > 10**12
    status = near.status()
    assert (status["dest_protocol"], status["dest_address"]) == ("amqp10", "/queues/a%20b")
    assert status["declared"] == ["a b"]


def test_a_refused_message_is_sent_again_until_it_is_accepted(near, far):
    arguments = {"x-max-length": 1, "x-overflow": "reject-publish"}
    far.channel.queue_declare("short", arguments=arguments)
    send(near.uri, "q", [SMALL[0], LARGE])
    near.define(near.inside, far.uri, **FROM_1_0 | TO_1_0 | {"dest_address": "/queues/short"})
    near.wait_for_reason("amqp:resource-limit-exceeded")
    near.wait_for_counts(0, 1)
    assert [receive_bare(far.uri, "short", 1) for _ in range(2)] == [[SMALL[0]], [LARGE]]
    near.wait_for_counts(0)


def test_nothing_is_lost_with_the_connection(near, far, relay):
    near.define(near.inside, relay.uri, **FROM_1_0 | TO_1_0)
    near.wait_until_running()
    near.fill([b"before"])
    wait_until(lambda: near.status()["forwarded"] == 1)
    relay.passes_answers = False
    near.fill(numbered(20))
    far.wait_for_counts(21)
    assert near.counts() == (0, 20)
    relay.cut()
    relay.passes_answers = relay.is_up = True
    near.wait_for_counts(0)
    assert far.take_bodies(41) == [b"before", *numbered(20), *numbered(20)]


def test_the_status_says_what_the_broker_has_refused(near, far):
    near.define(
        far.uri, near.inside, **FROM_1_0 | {"src_address": "/queues/no"}, src_predeclared=True
    )
    near.wait_for_reason("amqp:not-found")
    near.define(far.uri.replace(":guest@", ":wrong@"), near.inside, **FROM_1_0)
    near.wait_for_reason("the login was refused")
    near.define(far.uri + "?sasl=none", near.inside, **FROM_1_0)
    near.wait_for_reason("needs SASL")
