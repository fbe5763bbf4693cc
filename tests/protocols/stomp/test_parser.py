"""Property tests of the frame reader, and of the headers that the broker writes."""

from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leveret.broker.errors import RefusalError, not_found
from leveret.broker.named_properties import join_within_limits
from leveret.message.properties import CORRELATION_ID, HEADERS
from leveret.message.table import encode_table
from leveret.protocols.common.input_buffer import InputBuffer
from leveret.protocols.stomp.codec.escaping import V1_0, V1_1, V1_2
from leveret.protocols.stomp.codec.properties import header_lines
from leveret.protocols.stomp.codec.reader import FrameReader
from leveret.protocols.stomp.codec.server_frames import error_frame, frame_end
from tests.protocols.stomp.client import frame, frames_in

pytestmark = pytest.mark.leveret_only

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
versions = st.sampled_from([V1_0, V1_1, V1_2])
cuts = st.lists(st.integers(0, 300), max_size=12)
texts = st.text("ab \\:\n\rncé", max_size=6)
names = texts.filter(bool)
TOKENS = [
    b"SEND\n", b"SEND\r\n", b"ACK\n", b"receipt:", b"content-length:", b"id:", b"a:b\n", b"1", b"2",
    b"\n", b"\r\n", b"\n\n", b"\0", b"\n\n\0", b"\\", b"\\c", b" ", b":", b"\r",
]  # fmt: skip
SHAPES = [
    b"SEND\nreceipt:%s\n\n\0",
    b"SEND\r\ncontent-length:%s\r\n\r\n1\0",
    b"ACK\nid:%s\n\n\0",
    b"%s",
]
noise = st.lists(st.sampled_from(TOKENS), max_size=4).map(b"".join)


def read_all(pieces, version=V1_2):
    """Return the parts of each frame that is read, and then None if the rest is refused."""
    reader, source, found, body = FrameReader(1 << 20), InputBuffer(), [], b""
    reader.version = version
    try:
        for piece in pieces:
            source.add(piece)
            while parsed := reader.frame or reader.read_headers(source):
                if not reader.find_piece(source, parsed):
                    break
                body += source.data[source.offset : reader.piece_end]
                reader.advance(source)
                if reader.frame is None:
                    found.append(
                        (parsed.command, parsed.headers, parsed.receipt, parsed.ack_id, body)
                    )
                    body = b""
    except RefusalError:
        found.append(None)
    return found


def split(data, offsets):
    return [data[start:end] for start, end in pairwise([0, *sorted(offsets), None])]


@seeded
@given(
    st.lists(st.dictionaries(names, texts, max_size=3), min_size=1, max_size=2),
    st.lists(st.tuples(st.integers(0, 1), texts, st.binary(max_size=5), st.booleans()), max_size=6),
    st.sampled_from([b"", b"\n", b"\r\n\r\n"]),
    cuts,
)
def test_frames_are_read_as_they_were_written(header_sets, sends, padding, offsets):
    data, expected = b"", []
    for which, receipt, body, has_length in sends:
        headers = header_sets[which % len(header_sets)]
        length = {"content_length": len(body)} if has_length else {}
        data += frame("SEND", body, headers, receipt=receipt, **length) + padding
        encoded = {name.encode(): value.encode() for name, value in headers.items()}
        expected.append((b"SEND", encoded, receipt.encode(), None, body))
    assert read_all(split(data, offsets)) == expected


@seeded
@given(
    st.sampled_from(SHAPES),
    st.lists(noise | st.just(b"1"), max_size=6),
    versions,
    cuts,
)
def test_neither_splits_nor_repeats_change_what_is_read(shape, values, version, offsets):
    """Reading a byte at a time never reuses a parsed frame, so it serves as the reference."""
    data = b"".join(shape % value for value in [b"1", *values])
    one_by_one = read_all(split(data, range(len(data))), version)
    assert read_all([data], version) == read_all(split(data, offsets), version) == one_by_one


def test_the_largest_headers_and_a_long_body_can_come_a_byte_at_a_time():
    data = frame("SEND", b"\0" * 70_000, h="v" * 65_000)
    ((_, headers, _, _, body),) = read_all(split(data, range(len(data))))
    assert (len(headers[b"h"]), len(body)) == (65_000, 70_000)


@seeded
@given(st.lists(st.binary(max_size=9) | st.just(bytes(range(256)) * 5)), st.data())
def test_input_gives_back_its_bytes_in_order(pieces, data):
    source, taken, available = InputBuffer(), b"", 0
    for piece in pieces:
        source.add(piece)
        available += len(piece)
        count = data.draw(st.integers(1, 12) | st.integers(1, 2000))
        assert source.ensure(count) == (count <= available)
        if count <= available:
            taken += source.data[source.offset : source.offset + count]
            source.offset += count
            available -= count
    assert taken + source.take_all() == b"".join(pieces)


hostile = st.text("a\\:\n\r\0nc", max_size=8)


@seeded
@given(st.dictionaries(hostile.filter(bool), hostile, max_size=4), hostile, versions)
def test_each_header_stays_one_line(headers, correlation_id, version):
    values = {HEADERS: encode_table(headers), CORRELATION_ID: correlation_id.encode()}
    data = b"MESSAGE\n" + header_lines(join_within_limits(values), version) + b"\n\0\n"
    (message,) = frames_in(data)
    assert len(message.lines) == len(headers) + 1
    assert frame_end(b"\n" + data * 2, 1) == 1 + len(data)
    if version != V1_0:
        sent = (headers | {"correlation-id": correlation_id}).items()
        assert message.headers == {
            name.replace("\0", "\ufffd"): value.replace("\0", "\ufffd") for name, value in sent
        }


@seeded
@given(hostile, hostile, versions)
def test_an_error_stays_one_frame(detail, receipt, version):
    data = error_frame(not_found(detail), {b"receipt-id": receipt.encode()}, version)
    assert (len(frames_in(data)), data.count(0), frame_end(data, 0)) == (1, 1, len(data))
