"""Finds the readable blocks of one segment file."""

import struct
from collections.abc import Iterator

from leveret.storage.errors import DamageError
from leveret.storage.layout import SEGMENTS, file_name
from leveret.storage.segments.blocks import (
    BLOCK_HEADER_BYTES,
    LABEL_BYTES,
    MESSAGE_AT,
    RecordCursor,
    read_label,
)

# The start of a block: its length, its checksum, and its first record's length and position.
_BLOCK_START = struct.Struct(">IIIQ")
_POSITION_MAX = 1 << 48


class SegmentFile:
    """A segment file's label, sound blocks and damage.

    `data` is None if the file is missing. `length` is how much of the file should be sound.
    """

    def __init__(self, file_id: int, data: bytes | None, length: int) -> None:
        self.id = file_id
        self.name = file_name(SEGMENTS, file_id)
        self._data = data or b""
        self.label = read_label(file_id, self._data)
        self.blocks: list[tuple[int, int]] = []  # Where each starts and stops.
        self.damage: list[DamageError] = []  # Damage to blocks. A damaged label costs no message.
        if data is None:
            self.damage.append(DamageError(self.name, 0, "the file is missing"))
        else:
            self._find_blocks(length)

    def label_damage(self) -> DamageError:
        return DamageError(self.name, 0, "its label fails its checksum")

    def records_in(self, start: int, stop: int) -> Iterator[RecordCursor]:
        """Yield one cursor again and again, at each record from `start` up to `stop`."""
        records = RecordCursor(self.id, start, stop - start, self._data[start:stop])
        while records.advance():
            yield records

    def records(self) -> Iterator[RecordCursor]:
        for start, stop in self.blocks:
            yield from self.records_in(start, stop)

    def _find_blocks(self, length: int) -> None:
        at, size = LABEL_BYTES, len(self._data)
        while at < length:
            stop = self._block_end(at)
            if stop is not None:
                self.blocks.append((at, stop))
                at = stop
                continue
            # Checksums are seeded with the file's id and the offset: no body can pose as a block.
            resume = next((to for to in range(at + 1, size) if self._block_end(to)), length)
            is_cut = size < length and resume == length
            problem = "it is cut short" if is_cut else "a block fails its checksum"
            self.damage.append(DamageError(self.name, at, problem))
            at = resume

    def _block_end(self, at: int) -> int | None:
        """Return the end of the sound block that starts at `at`, if one does.

        The cheap tests come first, and spare most offsets a checksum.
        """
        if at + _BLOCK_START.size > len(self._data):
            return None
        length, _, record_length, position = _BLOCK_START.unpack_from(self._data, at)
        stop: int = at + BLOCK_HEADER_BYTES + length
        if not MESSAGE_AT < record_length <= length or position > _POSITION_MAX:
            return None
        if stop > len(self._data):
            return None
        try:
            next(self.records_in(at, stop))
        except DamageError:
            return None
        return stop
