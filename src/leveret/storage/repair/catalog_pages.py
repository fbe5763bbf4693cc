"""Gets rows out of a catalog that SQLite refuses to read. The caller verifies their checksums.

The file's layout is at https://www.sqlite.org/fileformat.html.
"""

import sqlite3
import struct
from contextlib import closing, suppress
from pathlib import Path

from leveret.storage.catalog.database import Catalog
from leveret.storage.catalog.rows import DEFINITION_PREFIX, SEGMENT_PREFIX, SUBQUEUE_PREFIX
from leveret.storage.disk import LocalDisk
from leveret.storage.layout import CATALOG

RawRows = set[tuple[object, object, object]]

_PAGE_COUNT = slice(28, 32)  # Zero tells SQLite to go by the file's size.
_FREE_LIST_AT = 32
_ROOT = 2  # The page at which the one table starts. Pages count from 1.
_LEAF = 0x0A

# A scan ends at a bad page, so scans start from all over the range of keys.
_STARTS = [
    f"{prefix}{digits:02x}"
    for prefix in (DEFINITION_PREFIX, SUBQUEUE_PREFIX, SEGMENT_PREFIX)
    for digits in range(256)
]


def readable_rows(copy: Path, scratch: Path) -> RawRows:
    """Return every row that can be found. This overwrites parts of `copy`."""
    first_page = _blank_first_page(scratch)
    size, data = len(first_page), copy.read_bytes()
    pages = {1 + at // size: data[at : at + size] for at in range(0, len(data), size)}
    free = _free_pages(pages)
    rows: RawRows = set()
    with copy.open("r+b", buffering=0) as file:
        file.write(first_page)
        _scan(copy, ["", *_STARTS, "~"], rows)
        # The page that led to a leaf may be the bad one, so each leaf in turn is made the root.
        for number, page in pages.items():
            if number > _ROOT and page[0] == _LEAF and free is not None and number not in free:
                file.seek((_ROOT - 1) * size)
                file.write(page)
                _scan(copy, ["", "~"], rows)
    return rows


def _blank_first_page(scratch: Path) -> bytes:
    """Return a sound first page. It has SQLite's header and the schema, alike in every catalog."""
    with closing(LocalDisk(scratch)) as disk:
        with closing(Catalog(disk)) as catalog:
            catalog.commit({})
        with closing(disk.connect_catalog()) as database:
            (size,) = database.execute("PRAGMA page_size").fetchone()
    page = bytearray((scratch / CATALOG).read_bytes()[:size])
    page[_PAGE_COUNT] = bytes(4)
    return bytes(page)


def _free_pages(pages: dict[int, bytes]) -> set[int] | None:
    """Return the free pages, which may hold deleted rows, or None if their list is damaged."""
    free: set[int] = set()
    try:
        trunk, total = struct.unpack_from(">II", pages[1], _FREE_LIST_AT)
        while trunk and trunk not in free:
            free.add(trunk)
            page = pages[trunk]
            trunk, count = struct.unpack_from(">II", page)
            free.update(struct.unpack_from(f">{count}I", page, 8))
    except (KeyError, struct.error):
        return None
    return free if len(free) == total and pages[1].startswith(b"SQLite") else None


def _scan(path: Path, starts: list[str], rows: RawRows) -> None:
    """Add the rows that can be reached in either direction from each of the keys in `starts`."""
    seen: RawRows = set()
    with closing(sqlite3.connect(path)) as database:
        database.text_factory = bytes
        for start in starts:
            for direction in (">= ? ORDER BY key", "< ? ORDER BY key DESC"):
                query = f"SELECT * FROM catalog WHERE key {direction}"
                count = 0
                with suppress(sqlite3.Error, MemoryError):
                    for row in database.execute(query, [start]):
                        if row in seen:
                            break
                        seen.add(row)
                        count += 1
                # The cursor looks one row ahead, and so withholds the last before a bad page.
                with suppress(sqlite3.Error, MemoryError):
                    seen.update(database.execute(f"{query} LIMIT 1 OFFSET {count}", [start]))
    rows.update(seen)
