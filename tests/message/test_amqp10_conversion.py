"""The conversion of messages between AMQP 1.0 and 0-9-1, and through a stream's encoding."""

import contextlib
from uuid import UUID

import proton
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leveret.broker.named_properties import PROPERTY_BYTES_MAX, decode_properties, encode_properties
from leveret.message import headers as basic_headers
from leveret.message.amqp10 import codes
from leveret.message.amqp10.data_sections import SectionCutter
from leveret.message.amqp10.decoder import MessageDecoder
from leveret.message.amqp10.encoder import COUNT_IN_HEADERS, MessageEncoder
from leveret.message.amqp10.reading import DecodeError
from leveret.message.amqp10.sections import SECTIONS_BYTES_MAX, SUBJECT, TO
from leveret.message.amqp10.splitter import PayloadSplitter
from leveret.message.amqp10.types import Described, Int, Symbol, Timestamp, UByte, UInt, ULong
from leveret.message.amqp10.values import composite, encode
from leveret.message.hidden_fields import set_bcc_array
from leveret.message.lookup import with_header
from leveret.message.message import HAS_CC, Message, make_address
from leveret.message.properties import HEADERS, join_properties, split_properties
from leveret.message.table import Timestamp as Seconds
from leveret.message.table import encode_value, long_string, split_array, split_table
from tests.support.amqp10_values import symbols, texts, timestamps, ulongs, values
from tests.support.bare_messages import bare_of

ADDRESS = make_address("orders", "eu.paid")
ROUTE = {"x-exchange": "orders", "x-routing-key": "eu.paid"}
ID = UUID("0a1b2c3d-0000-4000-8000-00000000beef")


def section(code, value):
    return encode(Described(code, value))


def properties(*fields):
    return encode(composite(codes.PROPERTIES, *fields))


def annotations(named):
    return section(codes.MESSAGE_ANNOTATIONS, {Symbol(name): named[name] for name in named})


BODY = section(codes.DATA, b"body")


def decoded(encoded, decoder=None):
    return (decoder or MessageDecoder()).decode(ADDRESS, b"<" + encoded + b">", 1, len(encoded) + 1)


def basic(body=b"body", **named):
    message = Message(ADDRESS, encode_properties(named), body)
    message.scan()
    return message


def seen_by_proton(message):
    received = proton.Message()
    received.decode(MessageEncoder().encode(message))
    return received


def through_a_stream(message):
    stored = MessageEncoder(is_stored=True).encode(message)
    return MessageDecoder(is_stored=True).decode(b"\x00\x00", stored, 0, len(stored))


def optional(strategy):
    return st.just(b"") | strategy


def described(code, strategy):
    """Return a strategy for a section, with its descriptor in any of three forms."""
    name = next(name for name, known in codes.DESCRIPTOR_CODES.items() if known == code)
    forms = [encode(ULong(code)), b"\x80" + code.to_bytes(8, "big"), encode(Symbol(name.decode()))]
    return st.builds(lambda d, value: b"\x00" + d + encode(value), st.sampled_from(forms), strategy)


SPECIAL = "x-cc x-opt-deaths x-death x-deliver-at x-opt-delivery-time x-exchange x-basic-type CC"
SPECIAL += " BCC x-subject x-group-id x-message-id x-correlation-id x-reply-to-topic x-mqtt-dup x-a"
SPECIAL += " timestamp_in_ms x-opt-rabbitmq-received-time x-basic-properties x-delivery-count a b"
names = st.sampled_from(SPECIAL.split())
ids = st.none() | ulongs | st.uuids() | texts | st.binary(max_size=4)
words = st.none() | texts | st.sampled_from(["/queues/a%20b", "/exchanges/amq.topic/a"])
maps = st.dictionaries(names.map(Symbol) | ulongs, values, max_size=3)
bare_messages = st.tuples(
    optional(
        described(
            codes.PROPERTIES,
            st.tuples(
                *(ids, st.none() | st.binary(max_size=4), words, words, words, ids, symbols),
                *(st.none(), st.none(), st.none() | timestamps, words),
            ),
        )
    ),
    optional(
        described(codes.APPLICATION_PROPERTIES, st.dictionaries(names | texts, values, max_size=3))
    ),
    described(codes.AMQP_VALUE, values)
    | st.lists(described(codes.DATA, st.binary(max_size=5) | st.just(bytes(300))), max_size=3).map(
        b"".join
    )
    | st.lists(described(codes.AMQP_SEQUENCE, st.lists(values, max_size=2)), max_size=2).map(
        b"".join
    ),
    optional(described(codes.FOOTER, maps)),
).map(b"".join)
envelopes = st.tuples(
    optional(described(codes.HEADER, st.just([True, UByte(7), UInt(500)]) | st.just([]))),
    optional(described(codes.DELIVERY_ANNOTATIONS, maps)),
    optional(described(codes.MESSAGE_ANNOTATIONS, maps)),
).map(b"".join)


def fields_of(message):
    return message.address, message.properties, message.hidden_fields, message.body


@settings(max_examples=80)
@given(envelopes, bare_messages, st.integers(1, 40))
def test_the_bare_message_survives_all_that_the_broker_does(envelope, bare, piece_bytes):
    encoded, decoder = envelope + bare, MessageDecoder()
    message = decoded(encoded, decoder)
    assert fields_of(decoded(encoded, decoder)) == fields_of(message)

    splitter, body = PayloadSplitter(), b""
    for at in range(0, len(encoded), piece_bytes):
        ranges = splitter.split(encoded, at, min(at + piece_bytes, len(encoded)))
        body += b"".join(data[start:stop] for data, start, stop in ranges)
    assembled = splitter.finish(MessageDecoder(), ADDRESS)
    assembled.body = body
    assert fields_of(assembled) == fields_of(message)

    letter = basic_headers.make_dead_letter(message, "q", "expired", "dead", "key", 5000)
    moved = basic_headers.without_headers(letter, ["x-a"])
    encoder = MessageEncoder()
    for copy in (message, message, letter, moved, through_a_stream(moved)):
        delivered = encoder.encode(copy)
        assert bare_of(delivered) == bare
        assert decoded(delivered).body == message.body

    cutter, size = SectionCutter(encoder.prefixes), len(body)
    pieces = [cutter.cut(body[at : at + piece_bytes]) for at in range(0, size or 1, piece_bytes)]
    assert b"".join(pieces) == encoder.body(message)


@settings(max_examples=80)
@given(envelopes, bare_messages, st.data())
def test_a_damaged_message_is_refused_or_can_be_delivered(envelope, bare, data):
    encoded = bytearray(envelope + bare + b"\x00")
    encoded[data.draw(st.integers(0, len(encoded) - 1))] = data.draw(st.integers(0, 255))
    message = None
    with contextlib.suppress(DecodeError):
        message = decoded(bytes(encoded[:-1]))
    if message is not None:
        assert decoded(MessageEncoder().encode(message)).body == message.body


short = st.binary(max_size=3) | st.sampled_from(
    [b"text", b"amqp-1.0", b"/queues/a b", ID.urn.encode(), ID.urn.upper().encode()]
)
table_values = st.recursive(
    st.one_of(
        *(
            st.binary(min_size=width, max_size=width).map(letter.encode().__add__)
            for letter, width in zip(
                "VtbBsuIifDlLdT", [0, 1, 1, 1, 2, 2, 4, 4, 4, 5, 8, 8, 8, 8], strict=True
            )
        ),
        st.builds(
            lambda letter, text: letter + long_string(text), st.sampled_from([b"S", b"x"]), short
        ),
    ),
    lambda inner: (
        st.lists(inner, max_size=2).map(lambda items: b"A" + long_string(b"".join(items)))
        | st.tuples(short, inner).map(
            lambda f: b"F" + long_string(bytes([len(f[0])]) + f[0] + f[1])
        )
    ),
    max_leaves=3,
)
tables = st.dictionaries(names.map(str.encode) | short, table_values, max_size=3).map(
    lambda fields: b"".join(bytes([len(name)]) + name + fields[name] for name in fields)
)
basic_properties = st.fixed_dictionaries(
    {},
    optional=dict.fromkeys([0, 1, 5, 6, 8, 10, 11, 12, 13], short)
    | {
        2: tables,
        3: st.sampled_from([b"\x00", b"\x01", b"\x02", b"\x09"]),
        4: st.binary(min_size=1, max_size=1),
        7: st.sampled_from([b"0", b"60000", b"+5", b"007", b"99999999999"]),
        9: st.binary(min_size=8, max_size=8) | st.just(bytes(7) + b"\x05"),
    },
)
bodies = st.sampled_from([b"", b"\xff", bytes(300), BODY, section(codes.AMQP_VALUE, [1])])


@settings(max_examples=200)
@given(basic_properties, bodies)
def test_a_stream_gives_0_9_1_back_all_its_properties(values, body):
    message = Message(ADDRESS, join_properties(values), body)
    message.scan()
    again = through_a_stream(message)
    assert (again.address, again.body) == (ADDRESS, body)
    got = split_properties(again.properties)
    assert got.keys() == values.keys()
    assert split_table(got.pop(HEADERS, b"")) == split_table(values.get(HEADERS, b""))
    assert got == {number: value for number, value in values.items() if number != HEADERS}
    assert decoded(MessageEncoder().encode(message)).address == ADDRESS


def test_ordinary_properties_need_no_copy_in_a_stream():
    headers = {
        "x-stream-filter-value": "eu",
        "n": 1,
        "at": Seconds(5),
        "x-list": [1.5, {"a": None}],
    }
    message = basic(headers=headers, delivery_mode=1, reply_to="a b", app_id="shop", type="paid")
    assert b"x-basic-properties" not in MessageEncoder(is_stored=True).encode(message)


def test_a_publisher_cannot_smuggle_properties_through_a_stream():
    forged = annotations({"x-basic-properties": encode_properties({"user_id": "admin"})})
    assert decode_properties(through_a_stream(decoded(forged + BODY)).properties) == {}


def test_a_1_0_message_as_0_9_1_sees_it():
    sent = proton.Message(
        "text",
        **{"id": ID, "correlation_id": 12345, "user_id": b"guest", "subject": "paid"},
        **{"reply_to": "/queues/a%20b", "content_type": "text/plain", "creation_time": 5.5},
        **{"group_id": "g", "durable": True, "priority": 9, "ttl": 60, "address": "/queues/q"},
        properties={"n": proton.int32(1), "CC": "boss", "at": proton.timestamp(7000)},
        annotations={"x-cc": ["copy"], "x-basic-type": "t", "x-n": {"a": [1]}, "other": 1},
    )
    decoder = MessageDecoder()
    message = decoded(sent.encode(), decoder)
    assert message.body == b"text"
    assert decode_properties(message.properties) == {
        "content_type": "text/plain",
        "headers": {"n": 1, "at": Seconds(7), "CC": ["copy"], "x-n": {"a": [1]}}
        | {"x-subject": "paid", "x-group-id": "g"},
        **{"delivery_mode": 2, "priority": 9, "correlation_id": "12345", "reply_to": "a b"},
        **{"expiration": "60000", "message_id": ID.urn, "timestamp": 5, "type": "t"},
        **{"user_id": "guest", "app_id": "g"},
    }
    assert (message.persistent, message.priority, message.ttl_ms) == (True, 9, 60_000)
    sections = decoder.sections
    assert sections.text(sections.property_field(TO)) == b"/queues/q"
    assert sections.text(sections.property_field(SUBJECT)) == b"paid"
    assert seen_by_proton(message).annotations == sent.annotations | ROUTE


def test_a_0_9_1_message_as_1_0_sees_it():
    headers = {"n": 1, "table": {}, "x-n": {"a": [1]}, "CC": ["copy"], "x-subject": "paid"}
    got = seen_by_proton(
        basic(
            headers=headers | {"x-exchange": "forged", "x-delivery-count": 2},
            **{"delivery_mode": 2, "priority": 9, "expiration": "60000", "timestamp": 5},
            **{"message_id": ID.urn, "correlation_id": "c", "reply_to": "a b", "type": "t"},
            **{"user_id": "guest", "app_id": "shop", "content_type": "text/plain"},
        )
    )
    assert (got.body, got.inferred, got.properties) == (b"body", True, {"n": 1})
    assert (got.durable, got.priority, got.ttl, got.delivery_count) == (True, 9, 60, 2)
    assert (got.id, got.correlation_id, got.reply_to) == (ID, "c", "/queues/a%20b")
    assert (got.user_id, got.group_id, got.subject, got.creation_time) == (
        b"guest",
        "shop",
        "paid",
        5,
    )
    assert got.annotations == ROUTE | {
        "x-n": {"a": [1]},
        "x-cc": ["copy"],
        "x-basic-type": "t",
        "x-delivery-count": 2,
    }


@pytest.mark.parametrize(
    ("sections", "body", "kind"),
    [
        (section(codes.AMQP_VALUE, "é"), "é".encode(), None),
        (section(codes.AMQP_VALUE, b"\xff"), b"\xff", None),
        (BODY + BODY + section(codes.FOOTER, {}), b"bodybody", None),
        (b"", b"", None),
        (section(codes.AMQP_VALUE, [1]), section(codes.AMQP_VALUE, [1]), "amqp-1.0"),
        (2 * section(codes.AMQP_SEQUENCE, []), 2 * section(codes.AMQP_SEQUENCE, []), "amqp-1.0"),
    ],
)
def test_the_body_that_other_protocols_get(sections, body, kind):
    message = decoded(sections)
    assert (message.body, decode_properties(message.properties).get("type")) == (body, kind)


def test_encoded_sections_from_0_9_1_pass_only_if_they_are_a_body():
    assert seen_by_proton(basic(section(codes.AMQP_VALUE, [1]), type="amqp-1.0")).body == [1]
    for body in (properties(None, b"admin") + BODY, b"\x00\x53"):
        assert seen_by_proton(basic(body, type="amqp-1.0")).body == body


def test_what_0_9_1_cannot_hold_is_moved_or_left_out():
    named = {"n" * 256: 1, "huge": "h" * 100_000, "big": "b" * 90_000, "x-deliver-after": Int(5)}
    bare = properties("i" * 256, None, None, None, "r" * 256, b"\xff")
    bare += section(codes.APPLICATION_PROPERTIES, named) + BODY
    message = decoded(bare)
    assert len(message.properties) <= PROPERTY_BYTES_MAX < message.memory_bytes() // 2
    assert decode_properties(message.properties) == {
        "headers": {"big": named["big"], "x-deliver-after": 5}
        | {"x-message-id": "i" * 256, "x-correlation-id": b"\xff"}
    }
    assert bare_of(MessageEncoder().encode(message)) == bare


def test_a_delivery_time_keeps_its_milliseconds():
    message = decoded(annotations({"x-opt-delivery-time": Timestamp(1234)}) + BODY)
    assert decode_properties(message.properties) == {"headers": {"x-deliver-at": 1234}}


def test_what_the_broker_changes_becomes_annotations():
    sent = annotations({"x-delay": Int(5), "x-id": ID, "x-cc": ["copy"]})
    message = decoded(sent + section(codes.APPLICATION_PROPERTIES, {"x-own": 1}) + BODY)
    own = ROUTE | {"x-delay": 5, "x-id": ID, "x-cc": ["copy"]}
    added = with_header(message, b"\x0fx-stream-offset", encode_value(3))
    assert seen_by_proton(added).annotations == own | {"x-stream-offset": 3}
    negated = with_header(message, b"\x07x-delay", encode_value(-5))
    assert seen_by_proton(negated).annotations == own | {"x-delay": -5}

    got = seen_by_proton(basic_headers.make_dead_letter(message, "q", "expired", "x", "k", 5000))
    assert "x-cc" not in got.annotations
    assert (got.first_acquirer, got.annotations["x-first-death-queue"]) == (False, "q")
    (death,) = got.annotations["x-opt-deaths"].elements
    assert list(death.pop("routing-keys").elements) == ["eu.paid", "copy"]
    assert death == {"queue": "q", "reason": "expired", "count": 1, "exchange": "orders"} | {
        "first-time": 5000,
        "last-time": 5000,
    }


def test_a_republished_dead_letter_goes_on_counting():
    letter = basic_headers.make_dead_letter(basic(expiration="9"), "q", "expired", "", None, 5000)
    again = decoded(MessageEncoder().encode(letter))
    deaths = [decode_properties(one.properties)["headers"]["x-death"] for one in (letter, again)]
    assert deaths[0] == deaths[1]
    twice = basic_headers.make_dead_letter(again, "q", "expired", "", None, 6000)
    assert seen_by_proton(twice).annotations["x-opt-deaths"].elements[0]["count"] == 2


def test_mqtt_text_correlation_and_response_topic():
    headers = {"x-reply-to-topic": "a.b", "x-correlation-id": b"\xff"}
    message = basic("é".encode(), headers=headers | {"x-mqtt-payload-is-utf8": True})
    got = seen_by_proton(message)
    assert (got.body, got.reply_to, got.annotations) == ("é", "/exchanges/amq.topic/a.b", ROUTE)
    again = decoded(MessageEncoder().encode(message))
    assert decode_properties(again.properties)["headers"] == headers


def test_the_header_says_whether_a_message_was_acquired_before():
    encoder, message, got = MessageEncoder(), decoded(BODY), proton.Message()
    for redelivered, count, expected in [(False, COUNT_IN_HEADERS, 0), (True, 0, 0), (True, 3, 3)]:
        got.decode(encoder.head(message, redelivered, count) + message.body)
        assert (got.first_acquirer, got.delivery_count) == (not redelivered, expected)


def test_sections_are_no_bcc_keys_not_even_for_release_0_1():
    message = decoded(properties("id") + BODY)
    assert not message.scan_flags & HAS_CC
    set_bcc_array(message, encode_value(["blind"]))
    basic_headers.mark_as_republished(message)
    assert basic_headers.cc_routing_keys(message) == ["blind"]
    # That release reads all the hidden fields as one array, and takes its strings.
    assert [item[:1] for item in split_array(message.hidden_fields)] == [b"S", b"l", b"x"]
    assert bare_of(MessageEncoder().encode(message)) == properties("id") + BODY


@pytest.mark.parametrize(
    ("encoded", "cause"),
    [
        (BODY + properties("id"), "out of order"),
        (BODY + section(codes.AMQP_VALUE, 1), "out of order"),
        (2 * section(codes.AMQP_VALUE, 1), "repeated"),
        (section(0x79, []), "unknown kind"),
        (section(codes.DATA, "text"), "expected a binary"),
        (section(codes.HEADER, ["yes"]), "expected a boolean"),
        (encode("text"), "expected a message section"),
        (BODY[:-1], "runs past the end"),
        (properties(None, bytes(256)), "user-id"),
        (properties("i" * SECTIONS_BYTES_MAX), "besides its body"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_message_is_refused_with_its_cause(encoded, cause):
    with pytest.raises(DecodeError, match=cause):
        decoded(encoded)
