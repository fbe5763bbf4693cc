"""Finds the newest entries that match a filter, in this node's files. It runs on a thread."""

from dataclasses import dataclass

import msgspec

from leveret.management.audit.entries import AuditEntry
from leveret.management.audit.files import AuditFile

_ID_START = b'{"id":"'
_decode = msgspec.json.Decoder(AuditEntry).decode


@dataclass(frozen=True)
class Search:
    """A filter on entries. It selects up to `limit`, with `first_id <= id < end_id`."""

    first_id: str
    end_id: str
    limit: int
    equal: dict[str, str]  # The values that some fields must have.
    action: str = ""  # An action, or its first words, such as "queue".
    text: str = ""  # To be found anywhere in the entry, in any case.

    def run(self, files: list[tuple[AuditFile, int]], unwritten: list[bytes]) -> list[AuditEntry]:
        """Search files, each up to a size, and lines that are in no file. The newest come first."""
        first, end = _ID_START + self.first_id.encode(), _ID_START + self.end_id.encode()
        found = self._matches(unwritten, first, end)
        # Copies from other nodes arrive late, so the times of files overlap.
        bounded = [(_bounds(file, size), file, size) for file, size in files]
        for (lowest, highest), file, size in sorted(bounded, key=lambda item: item[0][1])[::-1]:
            if len(found) == self.limit:
                first = _ID_START + found[-1].id.encode()
            if highest >= first and lowest < end:
                found = newest(found + self._matches(_lines(file, size), first, end), self.limit)
        return found

    def _matches(self, lines: list[bytes], first: bytes, end: bytes) -> list[AuditEntry]:
        """Return the newest matches. Only lines that hold the wanted bytes are decoded."""
        for field, value in self.equal.items():
            pair = msgspec.json.encode({field: value})[1:-1]
            lines = [line for line in lines if pair in line]
        if self.action:
            pair = msgspec.json.encode({"action": self.action})[1:-2]
            lines = [line for line in lines if pair in line]
        if self.text:
            text = msgspec.json.encode(self.text)[1:-1].lower()
            lines = [line for line in lines if text in line.lower()]
        found: list[AuditEntry] = []
        for line in sorted([line for line in lines if first <= line < end], reverse=True):
            try:
                entry = _decode(line)
            except ValueError:
                continue
            is_equal = all(getattr(entry, field) == value for field, value in self.equal.items())
            if is_equal and (not self.action or f"{entry.action}.".startswith(f"{self.action}.")):
                found.append(entry)
                if len(found) == self.limit:
                    break
        return found


def newest(entries: list[AuditEntry], limit: int) -> list[AuditEntry]:
    """Return the newest entries first, each once."""
    by_id = {entry.id: entry for entry in entries}
    return [by_id[entry_id] for entry_id in sorted(by_id, reverse=True)[:limit]]


def _lines(file: AuditFile, size: int) -> list[bytes]:
    try:
        with file.path.open("rb") as opened:
            return opened.read(size).split(b"\n")
    except FileNotFoundError:  # It has just been removed as too old.
        return []


def _bounds(file: AuditFile, size: int) -> tuple[bytes, bytes]:
    bounds = file.bounds
    if bounds is None or bounds[0] != size:
        lines = [line for line in _lines(file, size) if line.startswith(_ID_START)]
        bounds = file.bounds = size, min(lines, default=b""), max(lines, default=b"")
    return bounds[1], bounds[2]
