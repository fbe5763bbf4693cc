"""The state as of the last checkpoint: keys and values in SQLite, changed in one transaction.

SQLite has no checksums, so each row carries one, and one more row sums them up.
"""

import errno
import sqlite3
from itertools import chain
from typing import Final

from zlib_ng.zlib_ng import crc32

from leveret.storage.disk import Disk
from leveret.storage.errors import DamageError, StorageError
from leveret.storage.layout import CATALOG, FORMAT_VERSION

Changes = dict[str, bytes | None]  # None deletes the key.

DIGEST_KEY: Final = "digest"
# Each statement gives up the GIL, and a busy loop is slow to hand it back.
_ROWS_PER_STATEMENT: Final = 300


def row_checksum(key: str, value: bytes) -> int:
    return crc32(value, crc32(key.encode()))


class Catalog:
    def __init__(self, disk: Disk) -> None:
        self.is_outdated = False  # As loaded. Any commit raises the version.
        try:
            self._database = disk.connect_catalog()
        except sqlite3.Error as error:
            raise StorageError(f"could not open {CATALOG}: {error}") from error

    def load(self) -> dict[str, bytes]:
        """Every row, in order of key. Empty for a new data directory."""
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
        """Durable when it returns. A full disk is an `OSError`, and changes nothing."""
        database = self._database
        try:
            database.execute("BEGIN IMMEDIATE")
            database.execute(
                "CREATE TABLE IF NOT EXISTS catalog"
                " (key TEXT PRIMARY KEY, value BLOB, checksum INTEGER) WITHOUT ROWID"
            )
            database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
            self._delete([key for key, value in changes.items() if value is None])
            self._put([(key, value) for key, value in changes.items() if value is not None])
            self._put([(DIGEST_KEY, self._digest())])
            database.execute("COMMIT")
        except sqlite3.Error as error:
            database.rollback()
            if error.sqlite_errorcode == sqlite3.SQLITE_FULL:
                raise OSError(errno.ENOSPC, str(error)) from error
            raise StorageError(f"could not write {CATALOG}: {error}") from error

    def image(self) -> bytes:
        """The whole database file, as of the last commit."""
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
        for key, value, checksum in self._database.execute("SELECT * FROM catalog"):
            typed = isinstance(key, str) and isinstance(value, bytes)
            if not typed or row_checksum(key, value) != checksum:
                raise DamageError(CATALOG, 0, f"the row {key!r} fails its checksum")
            rows[key] = value
        if rows.pop(DIGEST_KEY, None) != self._digest():
            raise DamageError(CATALOG, 0, "rows are missing")
        return rows

    def _digest(self) -> bytes:
        query = "SELECT count(*), sum(checksum) FROM catalog WHERE key != ?"
        count, total = self._database.execute(query, [DIGEST_KEY]).fetchone()
        return f"{count} {total}".encode()

    def _delete(self, keys: list[str]) -> None:
        for start in range(0, len(keys), _ROWS_PER_STATEMENT):
            some = keys[start : start + _ROWS_PER_STATEMENT]
            places = ",".join("?" * len(some))
            self._database.execute(f"DELETE FROM catalog WHERE key IN ({places})", some)

    def _put(self, pairs: list[tuple[str, bytes]]) -> None:
        for start in range(0, len(pairs), _ROWS_PER_STATEMENT):
            some = pairs[start : start + _ROWS_PER_STATEMENT]
            places = ",".join(["(?,?,?)"] * len(some))
            values = chain.from_iterable(
                (key, value, row_checksum(key, value)) for key, value in some
            )
            self._database.execute(f"REPLACE INTO catalog VALUES {places}", list(values))
