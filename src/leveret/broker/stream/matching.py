"""Finds the records of a stream's chunk that a search matches."""

from typing import Final

from mypy_extensions import i64

from leveret.broker.filters.matcher import MessageMatcher
from leveret.broker.stream.messages import MessageMaker
from leveret.broker.stream.records import Records
from leveret.message.message import Message

_WORK_PER_STEP: Final = 4096
_DECODING_WORK: Final = 8
_FIELDS_BYTES_MAX: Final = 4096


def match_records(
    records: Records,
    maker: MessageMaker,
    matcher: MessageMatcher,
    wall_ms: i64,
    found: list[tuple[int, Message]],
) -> bool:
    """Add the next matches to `found`, with their offsets. Return False at the chunk's end.

    Only the records that have the matcher's needle and its fields are decoded.
    """
    is_inline = records.chunk.file is None
    needle = matcher.encoded_needle if is_inline else b""
    searched = b""
    found_at: i64 = -1  # The next needle in `searched`, or its end if there is none.
    work: i64 = 0
    records.unpacked_bytes = 0
    while work + (records.unpacked_bytes >> 8) < _WORK_PER_STEP:
        if not records.advance():
            return False
        work += 1
        if len(needle):
            if records.data is not searched or found_at < records.at:
                searched = records.data
                found_at = searched.find(needle, records.at)
                if found_at < 0:
                    found_at = len(searched)
            if found_at >= records.end:
                continue
        if is_inline:
            work += matcher.cost(min(records.end - records.at, i64(_FIELDS_BYTES_MAX)))
            if not matcher.may_match_encoded(records.data, records.at, records.end, wall_ms):
                continue
        message = maker.make(records)
        work += _DECODING_WORK + matcher.cost(message.property_bytes())
        if matcher.matches(message, wall_ms):
            found.append((records.offset, message))
    return True
