"""Property tests of the wire format, and of the mapping to AMQP."""

from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from leveret.broker.errors import RefusalError
from leveret.message.message import Message
from leveret.protocols.mqtt.codec import properties
from leveret.protocols.mqtt.codec.fields import VARINT_MAX, reader_of, varint, varint_bytes
from leveret.protocols.mqtt.codec.mapping import PublishMetadata, to_amqp
from leveret.protocols.mqtt.codec.topics import key_of, topic_of
from leveret.protocols.mqtt.handshake import Handshake
from tests.protocols.mqtt import packets
from tests.protocols.mqtt.packets import PUBLISH, V5, Will
from tests.support.strategies import flipped, pika_fields, plain_tables, seeded
from tests.support.wire import sized

pytestmark = pytest.mark.leveret_only

texts = st.text("aé.*%/$ ", max_size=6) | st.sampled_from(["CC", "x-mqtt-dup", "n" * 256])
topics = st.text("aé.*%/$ ", min_size=1, max_size=8)
forwarded = st.fixed_dictionaries(
    {},
    optional={
        "PayloadFormatIndicator": st.integers(0, 1),
        "ContentType": texts,
        "ResponseTopic": topics,
        "CorrelationData": st.binary(max_size=4),
        "UserProperty": st.lists(st.tuples(texts, texts), min_size=1, max_size=3),
    },
)


def told_to_subscribers(amqp_properties):
    message, description = Message(b"\0\0", amqp_properties, b""), PublishMetadata()
    message.scan()
    description.update(message, is_v5=True)
    body = packets.sized("t") + packets.counted(description.forwarded)
    return packets.take(V5, bytearray(packets.packet(PUBLISH, body))).properties


@seeded
@given(st.integers(0, VARINT_MAX) | st.sampled_from([127, 128, 16_383, 16_384, 2_097_152]))
def test_integers_agree_with_paho(value):
    encoded = packets.VariableByteIntegers.encode(value)
    assert (varint(value), varint_bytes(value)) == (encoded, len(encoded))
    assert reader_of(encoded).varint() == value


@seeded
@given(topics)
def test_a_topic_comes_back_from_its_key_and_keeps_its_levels(topic):
    key = key_of(topic.encode())
    assert topic_of(key) == topic.encode()
    assert key.count(b".") == topic.count("/")
    assert b"*" not in key.split(b".")


@seeded
@given(st.binary(max_size=12) | st.text(max_size=6).map(str.encode))
def test_any_key_gives_a_topic_with_its_levels(key):
    assert key_of(topic_of(key)).count(b".") == key.count(b".")


@seeded
@given(forwarded)
def test_properties_survive_the_way_through_amqp(values):
    reader = reader_of(packets.properties_of(V5, PUBLISH, values))
    parsed = properties.read_properties(reader, properties.IN_PUBLISH, is_present=True)
    assert told_to_subscribers(to_amqp(2, parsed)) == values


@seeded
@given(plain_tables)
def test_any_headers_give_valid_user_properties(headers):
    told = told_to_subscribers(b"\x20\0" + sized(pika_fields(headers)))
    assert all(name in headers for name, _ in told.get("UserProperty", []))


@seeded
@given(forwarded, st.data())
def test_a_damaged_connect_is_read_or_refused(values, data):
    whole = packets.connect(V5, "id", will=Will("t", properties=values), user="u", ReceiveMaximum=9)
    body = whole[packets.bounds(whole)[0] :]
    handshake = Handshake()
    handshake.read(reader_of(body))
    assert (handshake.client_id, handshake.user_name, handshake.receive_max) == ("id", "u", 9)
    bit = data.draw(st.integers(0, 8 * len(body) - 1))
    for damaged in (flipped(body, bit), body[: bit // 8]):
        with suppress(RefusalError):
            Handshake().read(reader_of(damaged))
