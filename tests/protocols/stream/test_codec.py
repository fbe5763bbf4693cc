"""Properties of the parser of Publish frames, and of the cutting of chunks."""

import zlib
from struct import pack

import pytest
from hypothesis import given
from hypothesis import strategies as st

from leveret.protocols.stream.codec.codes import FrameError
from leveret.protocols.stream.codec.fields import Fields, properties
from leveret.protocols.stream.codec.pieces import ChunkPieces
from leveret.protocols.stream.codec.published import PublishedEntries
from tests.protocols.stream.client import Reading, entry, read_chunk, sub_entry, text

MESSAGES = st.binary(max_size=40)
# An entry, with the messages in it.
ENTRIES = MESSAGES.map(lambda message: (entry(message), [message])) | st.builds(
    lambda messages, codec: (sub_entry(messages, codec), messages),
    st.lists(MESSAGES, min_size=1, max_size=4),
    st.sampled_from([0, 1]),
)
FILTER_VALUES = st.just(b"\xff\xff") | st.binary(max_size=5).map(text)
PUBLISHED = st.lists(st.tuples(st.binary(min_size=8, max_size=8), FILTER_VALUES, ENTRIES))


def scan(data, count, has_filters):
    entries = PublishedEntries(1000)
    entries.scan(b"before" + data + bytes(20), 6, 6 + len(data), count, has_filters)
    return entries


def join(published, has_filters):
    return b"".join(id + value * has_filters + each[0] for id, value, each in published)


@given(PUBLISHED, st.booleans())
def test_a_publish_gives_its_ids_and_its_number_of_messages(published, has_filters):
    entries = scan(join(published, has_filters), len(published), has_filters)
    assert entries.ids.getvalue() == b"".join(id for id, _, _ in published)
    assert (entries.accepted, entries.problem) == (len(published), "")
    assert entries.accepted_messages == sum(len(each[1]) for _, _, each in published)


@given(PUBLISHED.filter(bool), st.booleans(), st.data())
def test_a_publish_that_is_cut_or_miscounted_is_refused(published, has_filters, data):
    whole, count = join(published, has_filters), len(published)
    cut = whole[: data.draw(st.integers(0, len(whole) - 1))]
    for content, stated in ((cut, count), (whole, count - 1), (whole, 0xFFFFFFFF)):
        with pytest.raises(FrameError):
            scan(content, stated, has_filters)


@given(st.binary(max_size=60), st.integers(0, 3), st.booleans())
def test_any_bytes_are_parsed_or_refused(data, count, has_filters):
    for parse in (lambda: scan(data, count, has_filters), Fields(data).properties):
        try:
            parse()
        except FrameError as error:
            assert "UNKNOWN_FRAME" in str(error)  # noqa: PT017


@given(st.dictionaries(st.text(), st.text()))
def test_a_map_is_read_as_it_was_written(values):
    assert Fields(properties(values)).properties() == values


@given(st.lists(ENTRIES, min_size=1), st.integers(48, 300), st.data())
def test_the_pieces_of_a_chunk_have_its_messages_from_the_wanted_one(entries, bytes_max, data):
    body = b"".join(each for each, _ in entries)
    messages = dict(enumerate([message for _, some in entries for message in some], 1000))
    counts = len(entries), len(messages)
    header = pack(">BBHIqQQIIQ", 0x50, 0, *counts, 77, 1, 1000, zlib.crc32(body), len(body), 0)
    wanted = data.draw(st.sampled_from(list(messages)))
    pieces, found = ChunkPieces(b"x" + header + body + b"y", 1, 49 + len(body), wanted), {}
    while not pieces.is_empty():
        piece = pieces.take(bytes_max, count_max=1 << 30)
        chunk = read_chunk(Reading(piece))
        assert len(piece) <= bytes_max or piece[2:4] == b"\0\1"
        assert chunk.timestamp == 77
        found.update(enumerate(chunk.messages, chunk.offset))
    assert wanted - 4 < min(found) <= wanted
    assert found == {offset: messages[offset] for offset in messages if offset >= min(found)}
