"""Finds the kind and the end of a frame without reading it, for a throttled connection."""

import re
from typing import Final

from mypy_extensions import i64

from leveret.protocols.common.input_buffer import InputBuffer
from leveret.protocols.common.serial_connection import (
    HELD_FRAME_BYTES_MAX,
    ORDERED_FRAME,
    OVERTAKING_FRAME,
    PUBLISH_FRAME,
    UNKNOWN_FRAME,
)

_FIRST_WINDOW_BYTES: Final = 1024
_COMMAND_BYTES: Final = 5  # Enough to tell SEND, ACK and NACK. No whole frame is shorter.
_FRAME_START: Final = re.compile(rb"[^\n\r\0]")
_HEADERS_END: Final = re.compile(rb"\n\r?\n")
_CONTENT_LENGTH: Final = re.compile(rb"\ncontent-length:([0-9]{1,18})\r?\n")
# A receipt vouches for all earlier frames, and a transaction may begin in one of them.
_NEEDS_ORDER: Final = re.compile(rb"\n(?:receipt|transaction):")


def peek_frame(source: InputBuffer) -> tuple[i64, i64]:
    """Return the kind and size of the next STOMP frame, for `SerialConnection.peek_frame`."""
    while source.ensure(1):
        start = _FRAME_START.search(source.data, source.offset)
        source.offset = len(source.data) if start is None else start.start()
        if start is not None:
            break
    if not source.ensure(_COMMAND_BYTES):
        return UNKNOWN_FRAME, 0
    size = _frame_size(source)
    data, at = source.data, source.offset
    if data.startswith(b"SEND", at):
        return PUBLISH_FRAME, size
    is_ack = data.startswith((b"ACK", b"NACK"), at) and size <= len(data) - at
    if is_ack and _NEEDS_ORDER.search(data, at, at + size) is None:
        return OVERTAKING_FRAME, size
    return ORDERED_FRAME, size


def _frame_size(source: InputBuffer) -> i64:
    """Return the size of the next frame, or one more than was searched if its end is not there."""
    window: i64 = _FIRST_WINDOW_BYTES
    while True:
        searched = min(window, source.size(), i64(HELD_FRAME_BYTES_MAX))
        source.ensure(searched)
        data, at = source.data, source.offset
        blank = _HEADERS_END.search(data, at, at + searched)
        if blank is not None:
            length = _CONTENT_LENGTH.search(data, at, blank.end())
            if length is not None:
                return blank.end() - at + int(length[1]) + 1
            end = data.find(0, blank.end(), at + searched)
            if end >= 0:
                return end + 1 - at
        if searched < window:
            return searched + 1
        window *= 4
