"""The headers with which a SUBSCRIBE reads a stream."""

import re
from typing import Final

from leveret.broker.stream.arguments import (
    CONSUMER_NAME,
    MATCH_UNFILTERED,
    OFFSET_TRACKING,
    SINGLE_ACTIVE,
    STREAM_FILTER,
    STREAM_OFFSET,
)
from leveret.message.table import Timestamp, encode_table, to_bytes, to_text
from leveret.protocols.stomp.codec.client_frame import ClientFrame

_POSITION: Final = re.compile(rb"(offset=|timestamp=|)([0-9]{1,18})")


def stream_arguments(frame: ClientFrame) -> bytes:
    """Return the consumer arguments for a stream. The broker checks their values."""
    headers = frame.headers
    arguments: dict[str, object] = {}
    offset = headers.get(to_bytes(STREAM_OFFSET))
    if offset is not None:
        arguments[STREAM_OFFSET] = _offset(offset)
    values = headers.get(to_bytes(STREAM_FILTER))
    if values is not None:
        arguments[STREAM_FILTER] = to_text(values).split(",")
    for flag in (MATCH_UNFILTERED, OFFSET_TRACKING, SINGLE_ACTIVE):
        if to_bytes(flag) in headers:
            arguments[flag] = frame.flag(to_bytes(flag), default=False)
    name = headers.get(to_bytes(CONSUMER_NAME))
    if name is not None:
        arguments[CONSUMER_NAME] = to_text(name)
    return encode_table(arguments)


def _offset(text: bytes) -> object:
    match = _POSITION.fullmatch(text)
    if match is None:
        return to_text(text)
    return Timestamp(int(match[2])) if match[1] == b"timestamp=" else int(match[2])
