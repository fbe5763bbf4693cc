"""The chunk that gathers a turn's entries, until it is sealed."""

from typing import final

from librt.strings import BytesWriter
from mypy_extensions import i64

from leveret.message.message import BodyFile
from leveret.storage.stream.chunk import (
    FILTER_VALUE_BYTES_MAX,
    HAS_FILE,
    HAS_UNFILTERED,
    Chunk,
    ChunkHeader,
    encode_filter_values,
    encode_name,
    entries_wanted,
    stored_filter_value,
)
from leveret.storage.stream.chunk_filter import encode_filter


@final
class OpenChunk:
    """Entries, with the filter values and the publishers' ids that belong to them."""

    def __init__(self, header: ChunkHeader) -> None:
        self.header = header
        self._entries_max: i64 = entries_wanted(header.first_offset)
        self.entries = BytesWriter()
        self.publishers: dict[str, int] = {}
        self._filter_values: list[bytes] = []  # Of each entry, up to the last that has one.
        self._file: BodyFile | None = None
        self._file_fields = b""

    def has_room(self, entry_count: i64, size: i64, bytes_max: i64) -> bool:
        return (
            len(self.entries) + size <= bytes_max
            and self.header.entry_count + entry_count <= self._entries_max
        )

    def set_filter_values(self, values: list[bytes]) -> None:
        """Record the filter value of each of the last entries. An empty one stands for none."""
        self._pad_filter_values(self.header.entry_count - len(values))
        self._filter_values += values

    def set_file(self, head: bytes, file: BodyFile, tail: bytes) -> None:
        """Make this the chunk of one message whose body is in a file."""
        self.entries.write(head)
        self.entries.write(tail)
        self.header.entry_count = self.header.record_count = 1
        self.header.flags |= HAS_FILE
        self._file = file
        self._file_fields = len(head).to_bytes(4, "big") + int(file.size).to_bytes(4, "big")

    def seal(self, filter_size: i64) -> Chunk:
        trailer = self._file_fields
        values = self._filter_values
        if any(values):
            self._pad_filter_values(self.header.entry_count)
            distinct = set(values) - {b""}
            if max(map(len, distinct)) > FILTER_VALUE_BYTES_MAX:
                stored = {value: stored_filter_value(value) for value in distinct}
                values, distinct = [stored.get(each, b"") for each in values], set(stored.values())
            self.header.filter_size = filter_size
            bloom = encode_filter(distinct, filter_size)
            trailer = bloom + trailer + encode_filter_values(values)
        if not values or not all(values):
            self.header.flags |= HAS_UNFILTERED
        for name, publishing_id in self.publishers.items():
            encoded = encode_name(name)
            trailer += len(encoded).to_bytes(2, "big") + encoded + publishing_id.to_bytes(8, "big")
        chunk = self.header.build(self.entries.getvalue(), trailer)
        chunk.file = self._file
        return chunk

    def _pad_filter_values(self, entry_count: int) -> None:
        self._filter_values += [b""] * (entry_count - len(self._filter_values))
