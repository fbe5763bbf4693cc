"""Finds frames in a connection's input, in time linear in its size however it is split."""

import re
from typing import Final, final

from mypy_extensions import i64

from leveret.protocols.common.body_assembler import PIECE_BYTES_MAX
from leveret.protocols.common.input_buffer import InputBuffer
from leveret.protocols.stomp.codec.client_frame import NO_LENGTH, ClientFrame
from leveret.protocols.stomp.codec.errors import StompError, malformed
from leveret.protocols.stomp.codec.escaping import V1_2

HEADER_BYTES_MAX: Final = 64 << 10
IGNORED_BODY_BYTES_MAX: Final = 4096  # Only SEND should have a body.

_HEADERS_END: Final = re.compile(rb"\n\r?\n")
_FRAME_START: Final = re.compile(rb"[^\n\r\0]")


@final
class FrameReader:
    """Reads frames one piece at a time.

    For each frame, call `read_headers`, then `find_piece` and `advance` until `frame` is None.
    """

    def __init__(self, body_bytes_max: i64) -> None:
        self.version: i64 = V1_2
        self.frame: ClientFrame | None = None  # The frame whose body is being read.
        self.work: i64 = 0  # The cost of parsing, which the connection reads and resets.
        self.taken_bytes: i64 = 0  # The size of the body before the current piece.
        self.piece_end: i64 = 0
        self.is_last_piece = False
        self._body_bytes_max = body_bytes_max
        self._partial: bytearray | None = None  # Headers whose end has not arrived yet.
        self._last_send: ClientFrame | None = None
        self._last_ack: ClientFrame | None = None

    def is_inside_frame(self) -> bool:
        return self.frame is not None or self._partial is not None

    def read_headers(self, source: InputBuffer) -> ClientFrame | None:
        """Read a frame's command and headers. Return None if they are incomplete."""
        while source.ensure(1):
            data, at = source.data, source.offset
            if self._partial is None:
                first: i64 = data[at]
                if first == ord("\n") or first == ord("\r") or first == 0:
                    source.offset = _skip_padding(data, at + 1)
                    continue
                last = self._last_send if first == ord("S") else self._last_ack
                end = i64(-1) if last is None else last.reuse(data, at)
                if last is not None and end >= 0:
                    source.offset = end
                    return self._begin(last)
            text = self._collect_headers(source)
            if text is not None:
                return self._begin(self._parse(text))
        return None

    def find_piece(self, source: InputBuffer, frame: ClientFrame) -> bool:
        """Set `piece_end` to the end of the body's next piece. Return False if it is cut short."""
        if frame.body_bytes == NO_LENGTH:
            return self._find_piece_before_nul(source, frame)
        remaining = frame.body_bytes - self.taken_bytes
        self.is_last_piece = remaining <= PIECE_BYTES_MAX
        if not source.ensure(remaining + 1 if self.is_last_piece else i64(PIECE_BYTES_MAX)):
            return False
        self.piece_end = source.offset + min(remaining, i64(PIECE_BYTES_MAX))
        if self.is_last_piece and source.data[self.piece_end] != 0:
            raise malformed(f"no NUL follows the {frame.body_bytes} bytes of its content-length")
        return True

    def advance(self, source: InputBuffer) -> None:
        """Consume the piece that `find_piece` found."""
        if self.is_last_piece:
            source.offset, self.frame = self.piece_end + 1, None
        else:
            self.taken_bytes += self.piece_end - source.offset
            source.offset = self.piece_end

    def _collect_headers(self, source: InputBuffer) -> bytes | None:
        """Collect the command and headers, and return them once the blank line has arrived."""
        data, at, partial = source.data, source.offset, self._partial
        stop = min(i64(len(data)), at + HEADER_BYTES_MAX)
        if partial is None:
            found = _HEADERS_END.search(data, at, stop)
            if found is not None:
                source.offset = found.end()
                return data[at : source.offset]
            partial = self._partial = bytearray()
        before: i64 = len(partial)
        stop = min(stop, at + HEADER_BYTES_MAX - before)
        partial += data[at:stop]
        ending = _HEADERS_END.search(partial, max(before - 2, 0))
        if ending is None:
            _require_no_nul(data[at:stop])
            if len(partial) == HEADER_BYTES_MAX:
                raise malformed(f"a frame's command and headers may have {HEADER_BYTES_MAX} bytes")
            source.offset = stop
            return None
        source.offset, self._partial = at + ending.end() - before, None
        return bytes(partial[: ending.end()])

    def _parse(self, text: bytes) -> ClientFrame:
        _require_no_nul(text)
        frame = ClientFrame(text, self.version)
        self.work += 4 + (len(text) >> 3)
        if frame.is_reusable():
            if frame.is_send:
                self._last_send = frame
            else:
                self._last_ack = frame
        return frame

    def _begin(self, frame: ClientFrame) -> ClientFrame:
        self.frame, self.taken_bytes = frame, 0
        self._require_room(frame, frame.body_bytes)
        return frame

    def _find_piece_before_nul(self, source: InputBuffer, frame: ClientFrame) -> bool:
        if not source.ensure(1):
            return False
        data, at = source.data, source.offset
        stop = min(i64(len(data)), at + PIECE_BYTES_MAX)
        nul = at
        if data[at] != 0:
            nul = data.find(0, at, stop)
        self.is_last_piece = nul >= 0
        self.piece_end = nul if nul >= 0 else stop
        self._require_room(frame, self.taken_bytes + self.piece_end - at)
        return True

    def _require_room(self, frame: ClientFrame, size: i64) -> None:
        limit = self._body_bytes_max if frame.is_send else i64(IGNORED_BODY_BYTES_MAX)
        if size > limit:
            raise StompError("Frame too large", f"the body of this frame may have {limit} bytes")


def _skip_padding(data: bytes, at: i64) -> i64:
    """Skip heart-beats, and the line ends and NULs that clients put after a frame."""
    if at == len(data) or data[at] >= ord("A"):
        return at
    found = _FRAME_START.search(data, at)
    return len(data) if found is None else found.start()


def _require_no_nul(text: bytes) -> None:
    if 0 in text:
        raise malformed("a NUL comes before the blank line that ends the headers")
