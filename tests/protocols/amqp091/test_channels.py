"""Opening and closing channels, and the order of their methods."""

import pytest
from pika import spec
from pika.exceptions import ChannelClosedByBroker

from tests.support.messaging import closes_channel, drain, get, publish, the_queue
from tests.support.wire import BODY, frame, header_frame, method_frame


def fail_channel(wire):
    wire.cast(1, spec.Tx.Commit())
    return wire.read_close(spec.Channel)


def test_a_connection_carries_many_channels(connection, channel, queue):
    channels = [connection.channel() for _ in range(200)]
    for each in channels:
        publish(each, queue, b"%d" % each.channel_number)
    received = {int(get(channel, queue, auto_ack=True).body) for _ in channels}
    assert received == {each.channel_number for each in channels}


def test_a_channel_error_leaves_the_other_channels_open(channel, plain_channel, queue, name):
    with closes_channel(plain_channel, 404, f"no {the_queue(name)}"):
        plain_channel.queue_purge(name)
    publish(channel, queue, b"still here")
    assert drain(channel, queue) == [b"still here"]


def test_a_close_names_the_offending_method(wire):
    assert fail_channel(wire) == (406, "PRECONDITION_FAILED - channel is not transactional", 90, 20)


def test_a_long_reply_text_is_cut_to_fit(channel):
    with pytest.raises(ChannelClosedByBroker) as closed:
        channel.queue_declare("n" * 255, passive=True)
    assert closed.value.reply_text == f"NOT_FOUND - no queue '{'n' * 255}"[:252] + "..."


def test_a_failed_channel_is_ignored_until_close_ok_and_is_then_free(wire):
    queue = wire.declare_queue()
    fail_channel(wire)
    wire.publish(queue, b"ignored")
    wire.cast(1, spec.Basic.Qos())
    wire.cast(1, spec.Channel.CloseOk())
    wire.open_channel(1)
    assert isinstance(wire.call(1, spec.Basic.Get(queue=queue)), spec.Basic.GetEmpty)


def test_closes_that_cross_are_both_answered(wire):
    fail_channel(wire)
    assert isinstance(wire.call(1, spec.Channel.Close(200, "", 0, 0)), spec.Channel.CloseOk)
    wire.cast(1, spec.Channel.CloseOk())
    assert isinstance(wire.call(1, spec.Channel.Open()), spec.Channel.OpenOk)


def test_a_reopened_channel_starts_afresh(wire):
    wire.call(1, spec.Tx.Select())
    wire.call(1, spec.Channel.Close(200, "", 0, 0))
    wire.open_channel(1)
    assert isinstance(wire.call(1, spec.Confirm.Select()), spec.Confirm.SelectOk)


def test_channel_max_limits_how_many_are_open_not_their_numbers(raw_socket):
    wire = raw_socket.handshake(channel_max=2).open_channel(700).open_channel(65535)
    wire.cast(1, spec.Channel.Open())
    text = "NOT_ALLOWED - number of channels opened (2) has reached the negotiated channel_max (2)"
    assert wire.read_close()[:2] == (530, text)


def test_channels_may_interleave_their_content(wire, channel, queue):
    wire.open_channel(2)
    method = spec.Basic.Publish(routing_key=queue)
    wire.send(
        method_frame(1, method),
        method_frame(2, method),
        header_frame(2, 4),
        header_frame(1, 4),
        frame(BODY, 1, b"aa"),
        frame(BODY, 2, b"bb"),
        frame(BODY, 1, b"AA"),
        frame(BODY, 2, b"BB"),
    )
    assert {get(channel, queue).body, get(channel, queue).body} == {b"aaAA", b"bbBB"}


def test_pipelined_methods_are_answered_in_order(wire, new_name):
    queue, exchange = new_name(), new_name()
    wire.send(
        method_frame(1, spec.Queue.Declare(queue=queue, durable=True)),
        method_frame(1, spec.Basic.Qos()),
        method_frame(1, spec.Exchange.Declare(exchange=exchange, durable=True)),
        method_frame(1, spec.Queue.Bind(queue=queue, exchange=exchange, routing_key="k")),
    )
    wire.publish("k", b"behind the declares", exchange=exchange)
    wire.cast(1, spec.Basic.Get(queue=queue))
    assert [wire.read_method().NAME for _ in range(5)] == [
        "Queue.DeclareOk",
        "Basic.QosOk",
        "Exchange.DeclareOk",
        "Queue.BindOk",
        "Basic.GetOk",
    ]


def test_no_wait_methods_act_without_answering(wire, new_name):
    queue, source, destination = new_name(), new_name(), new_name()
    link = {"destination": destination, "source": source, "routing_key": "k", "nowait": True}
    for method in [
        spec.Queue.Declare(queue=queue, nowait=True),
        spec.Exchange.Declare(exchange=source, nowait=True),
        spec.Exchange.Declare(exchange=destination, nowait=True),
        spec.Exchange.Bind(**link),
        spec.Queue.Bind(queue=queue, exchange=destination, routing_key="k", nowait=True),
        spec.Queue.Purge(queue=queue, nowait=True),
        spec.Basic.Consume(queue=queue, consumer_tag="quiet", nowait=True),
    ]:
        wire.cast(1, method)
    wire.publish("k", b"routed", exchange=source)
    assert wire.expect(spec.Basic.Deliver).consumer_tag == "quiet"
    wire.read_content()

    for method in [
        spec.Basic.Cancel(consumer_tag="quiet", nowait=True),
        spec.Exchange.Unbind(**link),
        spec.Exchange.Delete(exchange=source, nowait=True),
        spec.Queue.Delete(queue=queue, nowait=True),
        spec.Confirm.Select(nowait=True),
        spec.Queue.Declare(queue=queue, passive=True),
    ]:
        wire.cast(1, method)
    assert wire.read_close(spec.Channel) == (404, f"NOT_FOUND - no {the_queue(queue)}", 50, 10)


def test_flow_may_be_switched_on(wire):
    assert wire.call(1, spec.Channel.Flow(active=True)).active


def test_the_access_request_of_old_clients_is_granted(wire):
    assert wire.call(1, spec.Access.Request()).ticket == 1


@pytest.mark.parametrize(
    ("method", "detail", "ids"),
    [
        (spec.Channel.Flow(active=False), "active=false", (20, 20)),
        (spec.Basic.Qos(prefetch_size=1), "prefetch_size!=0 (1)", (60, 10)),
        (spec.Basic.Recover(requeue=False), "requeue=false", (60, 110)),
        (spec.Basic.RecoverAsync(requeue=False), "requeue=false", (60, 100)),
    ],
    ids=["flow", "qos", "recover", "recover-async"],
)
def test_what_is_not_implemented_closes_the_connection(wire, method, detail, ids):
    wire.cast(1, method)
    assert wire.read_close() == (540, f"NOT_IMPLEMENTED - {detail}", *ids)


def test_an_immediate_publish_closes_the_connection(wire):
    wire.send(method_frame(1, spec.Basic.Publish(immediate=True)), header_frame(1, 0))
    assert wire.read_close() == (540, "NOT_IMPLEMENTED - immediate=true", 60, 40)
