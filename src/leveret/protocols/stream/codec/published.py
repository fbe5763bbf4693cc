"""Checks the entries of a Publish frame, and collects their publishing ids in the same pass."""

from typing import Final, final

from librt.strings import BytesWriter, read_i16_be, read_i32_be, read_i64_be, write_i64_be
from mypy_extensions import i64

from leveret.protocols.stream.codec.codes import FrameError

UNPACKED_BYTES_MAX: Final = 64 << 20  # Of a sub-entry batch.

ID_BYTES: Final = 8
_SIZE_BYTES: Final = 4
BATCH_HEADER_BYTES: Final = 11  # The codec, the count, and the sizes unpacked and as sent.
_CODEC_MAX: Final = 4  # 0 is none. The others are gzip, snappy, lz4 and zstd.


@final
class PublishedEntries:
    """What the last Publish frame held. One instance serves all the frames of a connection.

    The entries before the first unacceptable one are accepted. All from there on are refused, so
    that a named publisher leaves no gap among its ids.
    """

    def __init__(self, message_bytes_max: i64) -> None:
        self._message_bytes_max = message_bytes_max
        self.ids = BytesWriter()  # Of all entries, as they were on the wire.
        self.accepted: i64 = 0
        self.accepted_messages: i64 = 0  # This counts each message of a sub-entry batch.
        self.size_bytes: i64 = 0
        self.problem = ""  # What is wrong with the first entry that is refused.

    def scan(self, data: bytes, at: i64, end: i64, count: i64, has_filters: bool) -> None:
        """Read `count` entries, which must fill `data` from `at` to `end`."""
        ids = self.ids
        ids.truncate(0)
        self.accepted, self.accepted_messages, self.problem = count, 0, ""
        self.size_bytes = end - at
        for index in range(count):
            if at + ID_BYTES + _SIZE_BYTES > end:
                raise _cut_short()
            write_i64_be(ids, read_i64_be(data, at))
            at += ID_BYTES
            if has_filters:
                at = self._skip_filter_value(data, at, end)
            size = i64(read_i32_be(data, at))
            if size < 0:
                at = self._skip_batch(data, at, end, index)
                continue
            if size > self._message_bytes_max:
                self._refuse(index, f"a message may have {self._message_bytes_max} bytes")
            at += _SIZE_BYTES + size
        if at != end:
            raise _cut_short()
        self.accepted_messages += self.accepted

    def _skip_filter_value(self, data: bytes, at: i64, end: i64) -> i64:
        size = i64(read_i16_be(data, at))
        at += 2 if size == -1 else 2 + (size & 0xFFFF)
        if at + _SIZE_BYTES > end:
            raise _cut_short()
        return at

    def _skip_batch(self, data: bytes, at: i64, end: i64, index: i64) -> i64:
        start = at + BATCH_HEADER_BYTES
        if start > end:
            raise _cut_short()
        codec = i64(data[at]) >> 4 & 7
        count = i64(read_i16_be(data, at + 1)) & 0xFFFF
        unpacked_bytes = i64(read_i32_be(data, at + 3)) & 0xFFFFFFFF
        stop = start + (i64(read_i32_be(data, at + 7)) & 0xFFFFFFFF)
        if stop > end:
            raise _cut_short()
        if codec > _CODEC_MAX:
            self._refuse(index, f"a sub-entry batch has the unknown compression {codec}")
        elif unpacked_bytes > UNPACKED_BYTES_MAX:
            self._refuse(index, f"a sub-entry batch may unpack to {UNPACKED_BYTES_MAX} bytes")
        elif count == 0 or start == stop or count * _SIZE_BYTES > unpacked_bytes:
            self._refuse(index, f"a sub-entry batch cannot hold its {count} messages")
        elif codec == 0:
            self._check_messages(data, start, stop, count, index)
        if index < self.accepted:
            self.accepted_messages += count - 1
        return stop

    def _check_messages(self, data: bytes, at: i64, end: i64, count: i64, index: i64) -> None:
        """Check an uncompressed batch, since a wrong count would give its readers wrong offsets."""
        while count > 0 and at + _SIZE_BYTES <= end:
            size = i64(read_i32_be(data, at)) & 0xFFFFFFFF
            if size > self._message_bytes_max:
                self._refuse(index, f"a message may have {self._message_bytes_max} bytes")
            at += _SIZE_BYTES + size
            count -= 1
        if count != 0 or at != end:
            self._refuse(index, "a sub-entry batch does not hold as many messages as it says")

    def _refuse(self, index: i64, problem: str) -> None:
        if index < self.accepted:
            self.accepted, self.problem = index, problem


def _cut_short() -> FrameError:
    return FrameError("the entries of a Publish do not match the size of its frame")
