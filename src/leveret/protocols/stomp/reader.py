"""Finds frames in a connection's input, in time linear in its size however it is split."""

import re
from typing import Final, final

from mypy_extensions import i64

from leveret.protocols.common.body_assembler import PIECE_BYTES_MAX
from leveret.protocols.common.input_buffer import InputBuffer
from leveret.protocols.stomp.errors import StompError, malformed
from leveret.protocols.stomp.escaping import V1_2
from leveret.protocols.stomp.head import NO_LENGTH, Head

HEAD_BYTES_MAX: Final = 64 << 10
IGNORED_BODY_BYTES_MAX: Final = 4096  # Only SEND should have a body.

_HEAD_END: Final = re.compile(rb"\n\r?\n")
_FRAME_START: Final = re.compile(rb"[^\n\r\0]")


@final
class Reader:
    """For each frame: `read_head`, then `find_piece` and `advance` until `head` is None."""

    def __init__(self, body_bytes_max: i64) -> None:
        self.version: i64 = V1_2
        self.head: Head | None = None  # Of the frame whose body is being read.
        self.work: i64 = 0  # Of parsing heads, for its owner to take.
        self.taken_bytes: i64 = 0  # Of the body, before this piece.
        self.piece_end: i64 = 0
        self.is_last_piece = False
        self._body_bytes_max = body_bytes_max
        self._cut: bytearray | None = None  # The start of a head.
        self._last_send: Head | None = None
        self._last_ack: Head | None = None

    def read_head(self, source: InputBuffer) -> Head | None:
        """None if it has not all come."""
        while source.ensure(1):
            data, at = source.data, source.offset
            if self._cut is None:
                first: i64 = data[at]
                if first == ord("\n") or first == ord("\r") or first == 0:
                    source.offset = _skip_padding(data, at + 1)
                    continue
                last = self._last_send if first == ord("S") else self._last_ack
                end = i64(-1) if last is None else last.repeat(data, at)
                if last is not None and end >= 0:
                    source.offset = end
                    return self._begin(last)
            text = self._gather(source)
            if text is not None:
                return self._begin(self._parse(text))
        return None

    def find_piece(self, source: InputBuffer, head: Head) -> bool:
        """The body goes on from `source.at` to `piece_end`. False if too little has come."""
        if head.body_bytes == NO_LENGTH:
            return self._find_piece_before_nul(source, head)
        remaining = head.body_bytes - self.taken_bytes
        self.is_last_piece = remaining <= PIECE_BYTES_MAX
        if not source.ensure(remaining + 1 if self.is_last_piece else i64(PIECE_BYTES_MAX)):
            return False
        self.piece_end = source.offset + min(remaining, i64(PIECE_BYTES_MAX))
        if self.is_last_piece and source.data[self.piece_end] != 0:
            raise malformed(f"no NUL follows the {head.body_bytes} bytes of its content-length")
        return True

    def advance(self, source: InputBuffer) -> None:
        if self.is_last_piece:
            source.offset, self.head = self.piece_end + 1, None
        else:
            self.taken_bytes += self.piece_end - source.offset
            source.offset = self.piece_end

    def _gather(self, source: InputBuffer) -> bytes | None:
        """The whole head, once its end has come."""
        data, at, cut = source.data, source.offset, self._cut
        stop = min(i64(len(data)), at + HEAD_BYTES_MAX)
        if cut is None:
            found = _HEAD_END.search(data, at, stop)
            if found is not None:
                source.offset = found.end()
                return data[at : source.offset]
            cut = self._cut = bytearray()
        before: i64 = len(cut)
        stop = min(stop, at + HEAD_BYTES_MAX - before)
        cut += data[at:stop]
        ending = _HEAD_END.search(cut, max(before - 2, 0))
        if ending is None:
            _require_no_nul(data[at:stop])
            if len(cut) == HEAD_BYTES_MAX:
                raise malformed(f"a frame's command and headers may have {HEAD_BYTES_MAX} bytes")
            source.offset = stop
            return None
        source.offset, self._cut = at + ending.end() - before, None
        return bytes(cut[: ending.end()])

    def _parse(self, text: bytes) -> Head:
        _require_no_nul(text)
        head = Head(text, self.version)
        self.work += 4 + (len(text) >> 3)
        if head.may_repeat():
            if head.is_send:
                self._last_send = head
            else:
                self._last_ack = head
        return head

    def _begin(self, head: Head) -> Head:
        self.head, self.taken_bytes = head, 0
        self._require_room(head, head.body_bytes)
        return head

    def _find_piece_before_nul(self, source: InputBuffer, head: Head) -> bool:
        if not source.ensure(1):
            return False
        data, at = source.data, source.offset
        stop = min(i64(len(data)), at + PIECE_BYTES_MAX)
        nul = at
        if data[at] != 0:
            nul = data.find(0, at, stop)
        self.is_last_piece = nul >= 0
        self.piece_end = nul if nul >= 0 else stop
        self._require_room(head, self.taken_bytes + self.piece_end - at)
        return True

    def _require_room(self, head: Head, size: i64) -> None:
        limit = self._body_bytes_max if head.is_send else i64(IGNORED_BODY_BYTES_MAX)
        if size > limit:
            raise StompError("Frame too large", f"the body of this frame may have {limit} bytes")


def _skip_padding(data: bytes, at: i64) -> i64:
    """Heart-beats, and what clients put after a frame."""
    if at == len(data) or data[at] >= ord("A"):
        return at
    found = _FRAME_START.search(data, at)
    return len(data) if found is None else found.start()


def _require_no_nul(text: bytes) -> None:
    if 0 in text:
        raise malformed("a NUL comes before the blank line that ends the headers")
