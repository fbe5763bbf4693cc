"""Streams as queues: their arguments, their policies, and what they refuse."""

import pytest
from pika.exceptions import ChannelClosedByBroker, ConnectionClosedByBroker

from tests.broker.stream.reading import STREAM
from tests.support.messaging import depth, numbered, publish, wait_on
from tests.support.waiting import wait_until


def described(operator, name="log"):
    return operator.request("GET", f"queues/{operator.vhost}/{name}")[1]


@pytest.mark.parametrize(
    ("declaration", "cause"),
    [
        ({"durable": False}, "non-durable"),
        ({"exclusive": True}, "exclusive-owner"),
        ({"auto_delete": True}, "auto-delete"),
        ({"queue": ""}, "a name of your own"),
        ({"x-max-age": "5d"}, "invalid_max_age"),
        ({"x-max-age": "0s"}, "invalid_max_age"),
        ({"x-max-age": 5}, "unacceptable_type"),
        ({"x-message-ttl": 1}, "x-message-ttl"),
        ({"x-max-length": 1}, "x-max-length"),
        ({"x-dead-letter-exchange": ""}, "x-dead-letter-exchange"),
        ({"x-stream-filter-size-bytes": 15}, "from 16 to 255"),
        ({"x-stream-max-segment-size-bytes": 3_000_000_001}, "to 3000000000"),
        ({"x-initial-cluster-size": 0}, "value_zero"),
    ],
)
def test_an_invalid_declaration_is_refused(channel, declaration, cause):
    arguments = {name: value for name, value in declaration.items() if name.startswith("x-")}
    flags = {name: value for name, value in declaration.items() if name not in arguments}
    with pytest.raises(ChannelClosedByBroker, match=f"406.*{cause}"):
        channel.queue_declare(
            **{"queue": "log", "durable": True} | flags, arguments=STREAM | arguments
        )


@pytest.mark.parametrize("arguments", [{}, STREAM | {"x-max-age": "1h"}])
def test_a_redeclare_must_agree(channel, stream, arguments):
    channel.queue_declare(stream, durable=True, arguments=STREAM)
    with pytest.raises(ChannelClosedByBroker, match="inequivalent arg"):
        channel.queue_declare(stream, durable=True, arguments=arguments)


def test_a_consumer_needs_a_prefetch_and_acks(operator, stream, read):
    with pytest.raises(ChannelClosedByBroker, match=r"406.*prefetch count is not set"):
        read(prefetch=0)
    with pytest.raises(ConnectionClosedByBroker, match=r"540.*automatic acknowledgement"):
        read(auto_ack=True)
    with pytest.raises(ConnectionClosedByBroker, match=r"540.*basic.get not supported"):
        operator.channel().basic_get(stream)
    channel = operator.channel()
    channel.basic_qos(prefetch_count=5)
    channel.basic_qos(prefetch_count=5, global_qos=True)
    with pytest.raises(ConnectionClosedByBroker, match=r"540.*global qos"):
        channel.basic_consume(stream, print)


@pytest.mark.parametrize(
    "arguments",
    [{"x-stream-offset": "soon"}, {"x-stream-offset": 1.5}, {"x-stream-filter": [1]}],
)
def test_an_invalid_consumer_argument_is_refused_by_name(stream, read, arguments):
    with pytest.raises(ChannelClosedByBroker, match=f"406.*'{next(iter(arguments))}'"):
        read(arguments=arguments)


def test_reading_needs_the_right_to(operator, stream):
    channel = operator.channel(operator.add_user(read="^$"))
    channel.basic_qos(prefetch_count=1)
    with pytest.raises(ChannelClosedByBroker, match="403"):
        channel.basic_consume(stream, print)


def test_the_default_type_spares_queues_that_the_broker_names(operator, channel, stomp):
    operator.put(f"vhosts/{operator.vhost}", {"default_queue_type": "stream"})
    channel.queue_declare("log", durable=True)
    channel.queue_declare("transient")
    generated = channel.queue_declare("", durable=True).method.queue
    types = [described(operator, name)["type"] for name in ("log", "transient", generated)]
    assert types == ["stream", "classic", "classic"]
    stomp.subscribe("/topic/news", durable="true", auto_delete="false")
    stomp.send("/topic/news", b"kept")
    assert stomp.message().body == b"kept"


def test_a_policy_beats_the_argument_and_an_operator_can_only_lower_it(operator, channel):
    small = {"x-max-length-bytes": 5000, "x-stream-max-segment-size-bytes": 1000}
    channel.queue_declare("log", durable=True, arguments=STREAM | small)
    operator.set_policy({"max-length-bytes": 10**9, "max-length": 1}, **{"apply-to": "streams"})
    publish(channel, "log", *[b"x" * 1000] * 20)
    assert depth(channel, "log") == 20
    codes = [found["code"] for found in described(operator)["diagnosis"]]
    assert codes == ["policy_key_for_other_type"]
    operator.set_policy({"max-length-bytes": 10**9}, kind="operator-policies")
    operator.delete(f"policies/{operator.vhost}/policy")
    wait_until(lambda: 0 < depth(channel, "log") <= 6)


def test_an_invalid_key_for_streams_is_refused(operator):
    policy = {"pattern": "", "definition": {"max-age": "5d"}}
    status, answer = operator.request("PUT", f"policies/{operator.vhost}/p", policy)
    assert status == 400
    assert "key 'max-age'" in answer["reason"]


def test_definitions_carry_streams(operator, channel):
    arguments = STREAM | {"x-max-age": "7D"}
    channel.queue_declare("log", durable=True, arguments=arguments)
    channel.queue_bind("log", "amq.fanout")
    exported = operator.request("GET", f"definitions/{operator.vhost}")[1]
    channel.queue_delete("log")
    assert operator.request("POST", f"definitions/{operator.vhost}", exported)[0] in (200, 204)
    publish(channel, "", b"routed", exchange="amq.fanout")
    queue = described(operator)
    assert (queue["type"], queue["arguments"], queue["messages"]) == ("stream", arguments, 1)


def test_a_deletion_cancels_the_readers_and_leaves_nothing(channel, stream, read):
    publish(channel, stream, *numbered(3))
    reader, cancelled = read("first"), []
    reader.channel.add_on_cancel_callback(cancelled.append)
    reader.wait_for(3)
    assert channel.queue_delete(stream).method.message_count == 3
    wait_on(reader.channel, lambda: cancelled)
    reader.ack(0)
    channel.queue_declare(stream, durable=True, arguments=STREAM)
    publish(channel, stream, b"new")
    assert read("first").offsets(1) == [0]


def test_the_api_browses_and_counts_a_stream_but_takes_nothing_out(operator, channel, stream, read):
    publish(channel, stream, *numbered(5))
    read("first").wait_for(5)
    path = f"queues/{operator.vhost}/{stream}"
    queue = described(operator)
    assert (queue["messages"], queue["consumers"], queue["diagnosis"]) == (5, 1, [])
    browsed = operator.request("GET", f"{path}/messages?offset=1&count=2")[1]
    assert [message["payload"] for message in browsed] == ["1", "2"]
    status, answer = operator.request("POST", f"{path}/move", {"destination": stream})
    assert (status, "is a stream" in answer["reason"]) == (400, True)
    status, answer = operator.request(
        "POST", f"{path}/get", {"count": 1, "ackmode": "ack_requeue_false"}
    )
    assert (status, "not supported by stream" in answer["reason"]) == (400, True)
    assert depth(channel, stream) == 5
