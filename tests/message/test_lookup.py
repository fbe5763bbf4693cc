"""Reading and editing properties in place, against pika's codec."""

from hypothesis import given, settings
from hypothesis import strategies as st
from pika import data, spec

from leveret.message.lookup import header, text_property, with_header
from leveret.message.message import Message, make_address
from leveret.message.properties import MESSAGE_ID
from leveret.message.table import short_string
from tests.support.strategies import seeded

names = st.sampled_from(["", "a", "b", "ab", "x-delay", "x-delax", "é"])
texts = st.text(max_size=5)
values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63 - 1) | texts | st.binary(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=3),
    max_leaves=4,
)
some_properties = st.fixed_dictionaries(
    {},
    optional={
        "content_type": texts,
        "content_encoding": texts,
        "headers": st.dictionaries(names, values),
        "delivery_mode": st.integers(1, 2),
        "priority": st.integers(0, 255),
        "correlation_id": texts,
        "expiration": st.integers(0, 999).map(str),
        "message_id": texts,
        "timestamp": st.integers(0, 2**40),
        "app_id": texts,
    },
)


def encoded(properties):
    return b"".join(spec.BasicProperties(**properties).encode())


def encoded_value(value):
    pieces = []
    data.encode_value(pieces, value)
    return b"".join(pieces)


def scanned(properties):
    message = Message(make_address("x", "key"), properties, b"body")
    message.scan()
    return message


@settings(seeded, max_examples=150)
@given(some_properties, names)
def test_a_header_and_a_property_are_found(properties, name):
    headers = properties.get("headers", {})
    expected = encoded_value(headers[name]) if name in headers else b""
    assert header(encoded(properties), short_string(name)) == expected
    message_id = properties.get("message_id", "").encode()
    assert text_property(encoded(properties), MESSAGE_ID) == message_id


@settings(seeded, max_examples=150)
@given(some_properties, names, st.lists(values, max_size=1))
def test_setting_or_removing_a_header_changes_nothing_else(properties, name, new):
    old = scanned(encoded(properties))
    copy = with_header(old, short_string(name), b"".join(map(encoded_value, new)))
    headers = {key: value for key, value in properties.get("headers", {}).items() if key != name}
    headers.update((name, value) for value in new)
    assert copy.properties == encoded(properties | {"headers": headers})
    assert old.properties == encoded(properties)
    for field in ("address", "body", "persistent", "priority", "ttl_ms"):
        assert getattr(copy, field) == getattr(old, field)


def test_every_repeat_of_a_header_is_removed():
    table = b"\x01at\x01" + b"\x01bt\x01" + b"\x01at\x00"
    message = scanned(b"\x20\x00" + len(table).to_bytes(4, "big") + table)
    assert with_header(message, b"\x01a", b"").properties == encoded({"headers": {"b": True}})
