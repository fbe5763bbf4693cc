"""Opening and closing, idle time-outs, and the errors for frames that break the rules."""

import pytest

from leveret.protocols.amqp10 import errors
from leveret.protocols.amqp10 import performatives as p
from leveret.protocols.amqp10.frames import AMQP_HEADER, EMPTY_FRAME, SASL_HEADER, frame_of
from tests.protocols.amqp10.raw import message, queue_address

pytestmark = pytest.mark.leveret_only


def test_the_broker_names_itself_as_the_official_clients_need(raw):
    properties = raw.opened.properties
    assert (properties["product"], properties["version"]) == ("RabbitMQ", "4.3.0")
    assert properties["implementation"] == "Leveret"
    assert {"LINK_PAIR_V1_0", "ANONYMOUS-RELAY"} <= set(raw.opened.offered_capabilities)


@pytest.mark.parametrize("header", [AMQP_HEADER, b"AMQP\x02\x01\x00\x00", b"AMQP\x03\x01\x00\x01"])
def test_any_other_header_of_1_0_is_answered_with_that_of_sasl(dial, header):
    raw = dial()
    raw.write(header)
    assert raw.read_bytes(9) == SASL_HEADER


@pytest.mark.parametrize(
    ("mechanism", "response", "code"),
    [
        ("ANONYMOUS", None, p.SASL_OK),
        ("PLAIN", b"\0guest\0wrong", p.SASL_AUTH),
        ("PLAIN", b"guest", p.SASL_AUTH),
        ("EXTERNAL", b"guest", p.SASL_AUTH),
    ],
)
def test_sasl_outcomes(dial, mechanism, response, code):
    raw = dial()
    raw.write(SASL_HEADER + p.frame(0, p.SaslInit(mechanism, response)))
    assert raw.read_login() == code
    assert code == p.SASL_OK or raw.read_bytes(1) == b""


def test_plain_without_a_first_response_is_challenged(dial):
    raw = dial()
    raw.write(SASL_HEADER + p.frame(0, p.SaslInit("PLAIN")))
    raw.read_bytes(8)
    raw.expect(p.SaslMechanisms)
    raw.expect(p.SaslChallenge)
    raw.send(p.SaslResponse(b"\0guest\0guest"))
    assert raw.expect(p.SaslOutcome).code == p.SASL_OK


@pytest.mark.parametrize(
    ("fields", "condition"),
    [
        ({"hostname": "vhost:missing"}, errors.NOT_FOUND),
        ({"max_frame_size": 511}, errors.INVALID_FIELD),
        ({"idle_time_out": 1}, errors.NOT_ALLOWED),
    ],
)
def test_a_refused_open_is_answered_and_closed_with_the_reason(dial, fields, condition):
    assert dial().open(**fields).expect_error(p.Close) == condition


def test_a_whole_conversation_may_be_sent_ahead_of_every_answer(dial, queue, channel):
    raw = dial()
    attach = p.Attach("l", 7, p.SENDER, target=p.Target(queue_address(queue)))
    session = b"".join(
        [
            p.frame(3, p.Begin(None, 0, 9, 9)),
            p.frame(3, attach),
            p.frame(3, p.Transfer(7, 0, b"", 0, True), message(b"m")),
            p.frame(3, p.End()),
        ]
    )
    opening = raw.login_frames() + AMQP_HEADER + p.frame(0, p.Open("c")) + EMPTY_FRAME
    raw.write(opening + session * 2 + p.frame(0, p.Close()))

    assert raw.read_login() == p.SASL_OK
    raw.read_bytes(8)
    for kind in (p.Open, *[p.Begin, p.Attach, p.End] * 2, p.Close):
        assert getattr(raw.expect(kind), "error", None) is None
    assert channel.queue_declare(queue, passive=True).method.message_count == 2


def test_an_idle_client_is_sent_empty_frames(dial):
    assert dial().open(idle_time_out=100).read_bytes(16) == EMPTY_FRAME * 2


@pytest.mark.parametrize(
    ("frames", "condition"),
    [
        (b"\x00\x00\x00\x07\x02\x00\x00\x00", errors.FRAMING_ERROR),
        (b"\x00\x00\x00\x08\x01\x00\x00\x00", errors.FRAMING_ERROR),
        (b"\x7f\xff\xff\xff\x02\x00\x00\x00", errors.FRAMING_ERROR),
        (frame_of(1, 0, b""), errors.FRAMING_ERROR),
        (frame_of(0, 0, b"\x00\x53\x14\xc0\x09"), errors.DECODE_ERROR),
        (frame_of(0, 0, b"\x00\x53\x14\x45"), errors.DECODE_ERROR),
        (frame_of(0, 0, b"\x00\x53\x12\xc0\x02\x01\x41"), errors.DECODE_ERROR),
        (frame_of(0, 0, b"\x00\x53\x66\x45"), errors.DECODE_ERROR),
        (p.frame(0, p.Open("again")), errors.ILLEGAL_STATE),
        (p.frame(0, p.Begin(None, 0, 1, 1)), errors.ILLEGAL_STATE),
        (p.frame(5, p.Detach(0)), errors.ILLEGAL_STATE),
        (p.frame(60_000, p.Begin(None, 0, 1, 1)), errors.FRAMING_ERROR),
        (p.frame(0, p.Attach("l", 1 << 20, p.SENDER)), errors.FRAMING_ERROR),
    ],
    ids=range(13),
)
def test_frames_that_close_the_connection(raw, frames, condition):
    raw.write(frames)
    assert raw.expect_error(p.Close) == condition
    raw.send(p.Close())
    assert raw.read_bytes(1) == b""


@pytest.mark.parametrize(
    ("performative", "condition"),
    [
        (p.Transfer(9, 0), errors.UNATTACHED_HANDLE),
        (p.Flow(0, 1, 0, 1, handle=9), errors.UNATTACHED_HANDLE),
        (p.Detach(9), errors.UNATTACHED_HANDLE),
        (p.Attach("again", 0, p.SENDER), errors.HANDLE_IN_USE),
    ],
)
def test_frames_that_end_only_their_session(raw, queue, performative, condition):
    raw.sender(queue_address(queue))
    raw.send(performative)
    assert raw.expect_error(p.End) == condition
    raw.send(p.Transfer(0, 0), message(b"ignored"))
    raw.send(p.End())
    assert raw.publish(raw.begin().sender(queue_address(queue)), message(b"m")) == p.Accepted()


@pytest.mark.parametrize(
    ("transfers", "condition"),
    [
        ([p.Transfer(0)], errors.INVALID_FIELD),
        ([p.Transfer(0, 0, more=True), p.Transfer(0, 1)], errors.INVALID_FIELD),
        ([p.Transfer(1, 0)], errors.ILLEGAL_STATE),
    ],
)
def test_frames_that_end_only_their_link(raw, queue, transfers, condition):
    raw.sender(queue_address(queue))
    raw.receiver(queue_address(queue))
    for transfer in transfers:
        raw.send(transfer)
    assert raw.expect_error(p.Detach) == condition
    assert raw.publish(raw.sender(queue_address(queue)), message(b"m")) == p.Accepted()
