"""The catalog: keys and values in SQLite, which a checkpoint changes in one transaction.

SQLite has no checksums, so each row carries one. One more row, the digest, counts the others and
sums their checksums, so that a missing row is noticed.
"""

import errno
import sqlite3
from collections.abc import Iterator
from itertools import chain
from typing import Final

from zlib_ng.zlib_ng import crc32

from leveret.storage.disk import Disk, opened
from leveret.storage.errors import DamageError, StorageError
from leveret.storage.layout import CATALOG, CATALOG_PROBE, FORMAT_VERSION

Changes = dict[str, bytes | None]  # None deletes the key.

DIGEST_KEY: Final = "digest"
# Each statement gives up the GIL, which a busy loop is slow to hand back. So statements are large.
_ROWS_PER_STATEMENT: Final = 300

# SQLite reports only ENOSPC as a full disk. A quota gives one of these, as a failing disk does.
_REFUSED_WRITE: Final = (sqlite3.SQLITE_IOERR_WRITE, sqlite3.SQLITE_CANTOPEN)
_ATTEMPTS: Final = 3
_PAGE_BYTES: Final = 4096
_PROBE_PIECE_BYTES: Final = 64 << 10


def row_checksum(key: str, value: bytes) -> int:
    return crc32(value, crc32(key.encode()))


def _digest(count: int, total: int) -> bytes:
    """Encode the count of rows and the sum of their checksums.

    An empty sum is `None`, as SQL gives it and as existing catalogs have it.
    """
    return f"{count} {total if count else None}".encode()


def _batches(keys: list[str]) -> Iterator[tuple[str, list[str]]]:
    """Yield the placeholders and the keys for each statement."""
    for start in range(0, len(keys), _ROWS_PER_STATEMENT):
        batch = keys[start : start + _ROWS_PER_STATEMENT]
        yield ",".join("?" * len(batch)), batch


class Catalog:
    """Loads and commits the catalog's rows. Every call blocks."""

    def __init__(self, disk: Disk) -> None:
        self._disk = disk
        self._file_bytes = 0  # Before the latest commit.
        self.is_outdated = False  # The file has an older format version, until the next commit.
        try:
            self._database = disk.connect_catalog()
        except sqlite3.Error as error:
            raise StorageError(f"could not open {CATALOG}: {error}") from error

    def load(self) -> dict[str, bytes]:
        """Return every row, in order of key. A new data directory has none."""
        try:
            self._configure()
            (version,) = self._database.execute("PRAGMA user_version").fetchone()
            if not version and not self._database.execute("SELECT * FROM sqlite_master").fetchall():
                return {}
            if not 1 <= version <= FORMAT_VERSION:
                raise StorageError(
                    f"it has format version {version}, and this Leveret reads 1 to {FORMAT_VERSION}"
                )
            self.is_outdated = version < FORMAT_VERSION
            return self._read_rows()
        except (sqlite3.Error, UnicodeDecodeError) as error:
            raise DamageError(CATALOG, 0, str(error)) from error

    def commit(self, changes: Changes) -> None:
        """Write the changes atomically and durably.

        A full disk or quota raises `OSError`, and changes nothing.
        """
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                return self._commit(changes)
            except sqlite3.Error as error:
                self._database.rollback()
                if error.sqlite_errorcode == sqlite3.SQLITE_FULL:
                    raise OSError(errno.ENOSPC, str(error)) from error
                if error.sqlite_errorcode not in _REFUSED_WRITE or attempt == _ATTEMPTS:
                    raise StorageError(f"could not write {CATALOG}: {error}") from error
            # This raises if the disk is full. Otherwise room may have been freed just now.
            self._probe(changes)

    def image(self) -> bytes:
        """Return the whole database file, as of the last commit."""
        return self._database.serialize()

    def close(self) -> None:
        self._database.close()

    def _configure(self) -> None:
        for pragma in (
            "locking_mode = EXCLUSIVE",  # Also keeps its journal open, so a commit opens nothing.
            "synchronous = FULL",
            "fullfsync = ON",
            "journal_mode = TRUNCATE",
            "temp_store = MEMORY",
        ):
            self._database.execute(f"PRAGMA {pragma}")

    def _read_rows(self) -> dict[str, bytes]:
        rows: dict[str, bytes] = {}
        total = 0
        for key, value, checksum in self._database.execute("SELECT * FROM catalog"):
            typed = isinstance(key, str) and isinstance(value, bytes)
            if not typed or row_checksum(key, value) != checksum:
                raise DamageError(CATALOG, 0, f"the row {key!r} fails its checksum")
            rows[key] = value
            total += 0 if key == DIGEST_KEY else checksum
        if rows.pop(DIGEST_KEY, None) != _digest(len(rows), total):
            raise DamageError(CATALOG, 0, "rows are missing")
        return rows

    def _commit(self, changes: Changes) -> None:
        database = self._database
        self._file_bytes = self._pragma("page_count") * self._pragma("page_size")
        database.execute("BEGIN IMMEDIATE")
        database.execute(
            "CREATE TABLE IF NOT EXISTS catalog"
            " (key TEXT PRIMARY KEY, value BLOB, checksum INTEGER) WITHOUT ROWID"
        )
        database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
        count, total = self._digest_without(list(changes))
        deleted = [key for key, value in changes.items() if value is None]
        for placeholders, keys in _batches(deleted):
            database.execute(f"DELETE FROM catalog WHERE key IN ({placeholders})", keys)
        rows = [
            (key, value, row_checksum(key, value))
            for key, value in changes.items()
            if value is not None
        ]
        digest = _digest(count + len(rows), total + sum(row[2] for row in rows))
        self._put([*rows, (DIGEST_KEY, digest, row_checksum(DIGEST_KEY, digest))])
        database.execute("COMMIT")

    def _pragma(self, name: str) -> int:
        return int(self._database.execute(f"PRAGMA {name}").fetchone()[0])

    def _digest_without(self, keys: list[str]) -> tuple[int, int]:
        """Return the count and the sum of checksums of all rows but these, without a scan."""
        execute = self._database.execute
        stored = execute("SELECT value FROM catalog WHERE key = ?", [DIGEST_KEY]).fetchone()
        if stored is None or stored[0] == _digest(0, 0):
            return 0, 0
        count, total = map(int, stored[0].split())
        for placeholders, batch in _batches(keys):
            query = f"SELECT count(*), sum(checksum) FROM catalog WHERE key IN ({placeholders})"
            found, checksums = execute(query, batch).fetchone()
            count, total = count - found, total - (checksums or 0)
        return count, total

    def _probe(self, changes: Changes) -> None:
        """Write as much as the commit could need, to get the `OSError` that SQLite has hidden."""
        added = sum(len(key) + len(value or b"") for key, value in changes.items())
        # The rollback journal has each page that changes. Pages may be mostly empty.
        journaled = min(4 * _PAGE_BYTES * (len(changes) + 1) + added, self._file_bytes)
        size = journaled + 5 * added + 64 * len(changes) + 4 * _PAGE_BYTES
        with opened(self._disk, CATALOG_PROBE, create=True) as file:
            self._disk.remove(CATALOG_PROBE)
            # Start where the catalog ends, so that a limit on the size of a file shows too.
            for offset in range(self._file_bytes, self._file_bytes + size, _PROBE_PIECE_BYTES):
                file.write(offset, bytes(_PROBE_PIECE_BYTES))

    def _put(self, rows: list[tuple[str, bytes, int]]) -> None:
        for start in range(0, len(rows), _ROWS_PER_STATEMENT):
            batch = rows[start : start + _ROWS_PER_STATEMENT]
            placeholders = ",".join(["(?,?,?)"] * len(batch))
            values = list(chain.from_iterable(batch))
            self._database.execute(f"REPLACE INTO catalog VALUES {placeholders}", values)
