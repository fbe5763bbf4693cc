"""A bad frame ends the connection that sent it, with the right code, and harms no other."""

import struct

import pytest
from pika import spec

from tests.support.messaging import drain, get, publish
from tests.support.wire import (
    BODY,
    FRAME_MAX,
    HEADER,
    HEARTBEAT,
    METHOD,
    frame,
    header_frame,
    headers_property,
    method_frame,
    method_frame_with_table,
    method_payload,
    sized,
    table,
)

PUBLISH = method_frame(1, spec.Basic.Publish(routing_key="nowhere"))
QOS = spec.Basic.Qos()
UNKNOWN_LETTER = table({b"key": b"U\x00\x01"})
NOT_METHOD = "expected method frame, got non method frame instead"
NOT_HEADER = "expected content header for class 60, got non content header frame instead"
NOT_BODY = "expected content body, got non content body frame instead"


def cases(names, rows):
    return pytest.mark.parametrize(names, rows.values(), ids=rows.keys())


@pytest.fixture(autouse=True)
def _bystander_is_unharmed(channel, queue):
    yield
    publish(channel, queue, b"unharmed")
    assert drain(channel, queue) == [b"unharmed"]


@cases(
    "data",
    {
        "wrong end octet": frame(METHOD, 1, method_payload(QOS), end=b"\x00"),
        "unknown frame type": frame(9, 1, b"abc"),
        "over frame_max": PUBLISH + header_frame(1, 200_000) + frame(BODY, 1, bytes(200_000)),
        "absurd frame size": struct.pack(">BHI", BODY, 1, 0xFFFFFFFF) + bytes(8),
        "truncated method": frame(METHOD, 1, method_payload(spec.Queue.Declare(queue="abc"))[:8]),
        "method without an id": frame(METHOD, 1, b"\x00\x32"),
        "truncated content header": PUBLISH + frame(HEADER, 1, b"\x00\x3c"),
        "queue name not UTF-8": method_frame(1, spec.Queue.Declare(queue=b"\xff")),
        "exchange name not UTF-8": method_frame(1, spec.Exchange.Declare(exchange=b"\xff")),
    },
)
def test_a_frame_that_cannot_be_read_is_a_frame_error(wire, data):
    wire.send(data)
    close = wire.read_close()
    # The rest of RabbitMQ's text is a dump of Erlang terms.
    assert (close.code, close.text.partition(" - ")[0]) == (501, "FRAME_ERROR")


def test_the_frame_max_that_the_client_chose_is_enforced(raw_socket):
    wire = raw_socket.handshake(frame_max=8192).open_channel()
    wire.publish("nowhere", bytes(9000))
    assert wire.read_close().code == 501


def test_a_payload_of_exactly_frame_max_is_tolerated(wire):
    # Some clients forget that the limit includes the frame's own eight bytes.
    queue = wire.declare_queue()
    wire.publish(queue, bytes(FRAME_MAX))
    assert isinstance(wire.call(1, spec.Basic.Get(queue=queue)), spec.Basic.GetOk)


@cases(
    ("method", "ids"),
    {
        "connection method off channel 0": (spec.Connection.Open(), (10, 40)),
        "method that only a server sends": (spec.Basic.QosOk(), (60, 11)),
    },
)
def test_a_method_that_no_channel_takes_is_invalid(wire, method, ids):
    wire.cast(1, method)
    assert wire.read_close() == (503, "COMMAND_INVALID - unimplemented method", *ids)


@cases(
    ("number", "method", "detail", "ids"),
    {
        "opened twice": (1, spec.Channel.Open(), "second 'channel.open' seen", (20, 10)),
        "never opened": (5, QOS, "expected 'channel.open'", (60, 10)),
        "channel 0": (0, QOS, "unexpected method in connection state running", (60, 10)),
    },
)
def test_a_method_on_the_wrong_channel_is_a_channel_error(wire, number, method, detail, ids):
    wire.cast(number, method)
    assert wire.read_close() == (504, f"CHANNEL_ERROR - {detail}", *ids)


def test_a_closed_channel_cannot_be_closed_again(wire):
    close = spec.Channel.Close(200, "", 0, 0)
    wire.call(1, close)
    wire.cast(1, close)
    assert wire.read_close() == (504, "CHANNEL_ERROR - expected 'channel.open'", 20, 40)


@cases(
    ("data", "detail", "ids"),
    {
        "header without a publish": (header_frame(1, 1), NOT_METHOD, (0, 0)),
        "body without a publish": (frame(BODY, 1, b"x"), NOT_METHOD, (0, 0)),
        "method for a header": (PUBLISH + method_frame(1, QOS), NOT_HEADER, (60, 40)),
        "body for a header": (PUBLISH + frame(BODY, 1, b"x"), NOT_HEADER, (60, 40)),
        "method for a body": (
            PUBLISH + header_frame(1, 5) + method_frame(1, QOS),
            NOT_BODY,
            (60, 40),
        ),
        "header for a body": (PUBLISH + header_frame(1, 5) * 2, NOT_BODY, (60, 40)),
        "header of another class": (
            PUBLISH + header_frame(1, 0, class_id=50),
            "expected content header for class 60, got one for class 50 instead",
            (60, 40),
        ),
    },
)
def test_content_out_of_sequence_is_an_unexpected_frame(wire, data, detail, ids):
    wire.send(data)
    assert wire.read_close() == (505, f"UNEXPECTED_FRAME - {detail}", *ids)


@cases(
    "data",
    {
        "heartbeat off channel 0": frame(HEARTBEAT, 1, b""),
        "content on channel 0": header_frame(0, 0),
    },
)
def test_a_frame_on_the_wrong_kind_of_channel_is_unexpected(wire, data):
    wire.send(data)
    close = wire.read_close()
    assert (close.code, close.text.partition(" - ")[0]) == (505, "UNEXPECTED_FRAME")


def test_a_body_longer_than_declared_closes_the_connection(wire):
    wire.send(PUBLISH, header_frame(1, 2), frame(BODY, 1, b"abcdef"), method_frame(1, QOS))
    assert wire.read_close().code in {501, 505}


def test_an_unknown_letter_in_the_headers_closes_the_connection(wire):
    wire.publish("nowhere", properties=headers_property(UNKNOWN_LETTER))
    assert wire.read_close().code == 541


@cases(
    "data",
    {
        "unknown method": frame(METHOD, 1, struct.pack(">HH", 60, 999)),
        "unknown class": frame(METHOD, 1, struct.pack(">HH", 999, 10)),
        "unknown letter": method_frame_with_table(1, spec.Queue.Declare(), UNKNOWN_LETTER),
        "truncated property": PUBLISH + header_frame(1, 0, b"\x80\x00\x09a"),
        "truncated header": PUBLISH + header_frame(1, 0, headers_property(sized(b"\x01kS\xff"))),
    },
)
def test_other_nonsense_ends_the_connection(wire, data):
    # RabbitMQ crashes on these, so any fitting code will do.
    wire.send(data)
    assert wire.read_close_or_hang_up() in {None, 501, 502, 503, 540, 541}


def test_a_message_cut_off_by_a_lost_socket_is_not_delivered(wire, channel, new_queue):
    queue = new_queue()
    publish(channel, queue, b"held")
    wire.call(1, spec.Basic.Get(queue=queue))
    wire.send(
        method_frame(1, spec.Basic.Publish(routing_key=queue)),
        header_frame(1, 10),
        frame(BODY, 1, b"half"),
    )
    wire.close()
    # The held message comes back once the broker has seen the end of the connection.
    assert get(channel, queue).body == b"held"
    assert drain(channel, queue) == []
