"""A request that has to wait is checked again afterwards, keeps its place, and can be dropped."""

from contextlib import closing

import pytest
from pika import spec

from leveret.broker.limits import BrokerLimits
from leveret.broker.records import PermissionRecord
from tests.broker.queue.model.client import Client, message_frames
from tests.support.manual import ManualNode
from tests.support.wire import method_frame

KINDS = {
    "queues": (spec.Queue.Declare(0, "slow"), spec.Queue.Delete(0, "slow")),
    "exchanges": (spec.Exchange.Declare(0, "slow"), spec.Exchange.Delete(0, "slow")),
}


@pytest.fixture
def node():
    with closing(ManualNode(broker_limits=BrokerLimits(unbindings_per_turn=1))) as started:
        yield started


def begin_slow_removal(node, kind):
    """Start deleting "slow". That takes several turns, and a declare of the name must wait."""
    declare, delete = KINDS[kind]
    remover = Client(node)
    remover.call(1, declare)
    bind = spec.Queue.Bind if kind == "queues" else spec.Exchange.Bind
    for key in "abcde":
        remover.call(1, bind(0, "slow", "amq.direct", key))
    remover.feed(method_frame(1, delete))


def exists(node, kind):
    return "slow" in getattr(node.broker.vhosts["/"], kind)


@pytest.mark.parametrize("kind", KINDS)
def test_a_permission_that_is_withdrawn_during_the_wait_refuses_the_request(node, kind):
    client = Client(node)
    begin_slow_removal(node, kind)
    client.feed(method_frame(1, KINDS[kind][0]))

    node.broker.put_definition(PermissionRecord(0, "guest", "/", "^$", ".*", ".*"))
    node.host.settle()

    (close,) = client.answers()
    assert close.reply_code == 403
    assert not exists(node, kind)


@pytest.mark.parametrize("kind", KINDS)
def test_a_request_is_not_carried_out_once_its_connection_has_closed(node, kind):
    client = Client(node)
    begin_slow_removal(node, kind)
    client.feed(method_frame(1, KINDS[kind][0]))

    client.connection.shut_down("closed by an operator")
    node.host.settle()

    assert [type(answer) for answer in client.answers()] == [spec.Connection.Close]
    assert not exists(node, kind)


def test_later_frames_of_the_channel_wait_and_other_channels_do_not(node):
    client = Client(node, (1, 2))
    begin_slow_removal(node, "queues")

    answers = client.send(
        method_frame(1, spec.Queue.Declare(0, "slow")),
        message_frames(1, "slow", b"once"),
        method_frame(1, spec.Queue.Declare(0, "slow", passive=True)),
        method_frame(2, spec.Queue.Declare(0, "other")),
    )

    counts = [(answer.queue, answer.message_count) for answer in answers]
    assert counts == [("other", 0), ("slow", 0), ("slow", 1)]


def test_a_publish_that_an_alarm_has_held_back_is_made_once(node):
    client = Client(node)
    client.call(1, spec.Queue.Declare(0, "q"))
    node.broker.flow_control.set_low_on_memory(True)
    client.send(message_frames(1, "q", b"first"), message_frames(1, "q", b"second"))

    node.broker.flow_control.set_low_on_memory(False)
    node.host.settle()

    assert [client.get(1, "q").body for _ in range(2)] == [b"first", b"second"]
    assert client.get(1, "q") is None
