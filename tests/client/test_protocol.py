"""The client parses what a broker sends however it is split, and rejects malformed content."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from leveret.client.errors import ClientError
from leveret.client.events import BodyPart, Delivery
from leveret.client.protocol import ClientProtocol
from tests.support.strategies import seeded
from tests.support.wire import frame

DELIVER = frame(1, 1, b"\0\x3c\0\x3c\x01t" + (7).to_bytes(8) + b"\0\x01x\x01k")


def header(size):
    return frame(2, 1, b"\0\x3c\0\0" + size.to_bytes(8) + b"\0\0")


def new_client():
    client = ClientProtocol("", "", "/", 0)
    client.whole_body_bytes_max = 10
    return client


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
