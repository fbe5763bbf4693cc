"""What comes from a definition or from another broker is refused properly, or understood."""

import json
from contextlib import suppress
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from leveret.broker.errors import RefusalError
from leveret.client.protocol import BodyPart, ClientError, ClientProtocol, Delivery
from leveret.client.uri import parse_uri
from leveret.plugins.shovel.definition import _Value, parse_definition
from tests.plugins.shovel.sides import value
from tests.support.strategies import seeded
from tests.support.wire import frame

KEYS = [name.replace("_", "-") for name in _Value.__struct_fields__]
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=4), inner),
    max_leaves=4,
)
DELIVER = frame(1, 1, b"\0\x3c\0\x3c\x01t" + (7).to_bytes(8) + b"\0\x01x\x01k")


def header(size):
    return frame(2, 1, b"\0\x3c\0\0" + size.to_bytes(8) + b"\0\0")


def new_client():
    client = ClientProtocol("", "", "/", 0)
    client.whole_body_bytes_max = 10
    return client


@seeded
@given(st.dictionaries(st.sampled_from(KEYS), JSON, max_size=2))
def test_any_value_is_a_definition_or_a_refusal(changes):
    with suppress(RefusalError):
        definition = parse_definition(json.dumps(value("amqp://", "amqp://") | changes).encode())
        assert 1 <= definition.prefetch <= 65535


@seeded
@given(st.text("a1:/@?#%[]= \n", max_size=6), st.text("a1:/@?#%[]= \n", max_size=6))
def test_no_password_is_shown_however_badly_it_is_escaped(before, after):
    try:
        shown = repr(parse_uri(f"amqp://user:{before}hush{after}@host/v", "src-uri"))
    except RefusalError as refusal:
        shown = str(refusal)
    assert "hush" not in shown


@seeded
@given(st.text(min_size=1, max_size=9), st.text(max_size=9), st.text(min_size=1, max_size=9))
def test_escaped_names_come_back(user, password, vhost):
    escaped = [quote(text, safe="") for text in (user, password, vhost)]
    uri = parse_uri("amqps://{}:{}@[::1]/{}".format(*escaped), "src-uri")
    assert (uri.user, uri.password, uri.vhost) == (user, password, vhost)
    assert (uri.host, uri.port) == ("::1", 5671)


@seeded
@given(st.lists(st.binary(min_size=1, max_size=6), max_size=5), st.integers(1, 40))
def test_a_body_is_whole_or_in_parts_however_it_is_cut(parts, step):
    body, client, events = b"".join(parts), new_client(), []
    data = DELIVER + header(len(body)) + b"".join(frame(3, 1, part) for part in parts)
    for at in range(0, len(data), step):
        client.feed(data[at : at + step], events)
    kept, rest = (body, []) if len(body) <= 10 else (b"", list(map(BodyPart, parts)))
    assert events == [Delivery(7, False, b"\x01x\x01k", b"\0\0", kept, len(body)), *rest]


@pytest.mark.parametrize(
    "rest",
    [
        frame(3, 1, b"early"),
        header(2) + frame(3, 1, b"long"),
        header(2) + header(2),
        header(20) + DELIVER,
    ],
)
def test_content_that_contradicts_its_header_ends_the_connection(rest):
    with pytest.raises(ClientError, match="does not speak AMQP"):
        new_client().feed(DELIVER + rest, [])
