"""Real SQLite in memory, as durable as it would be on the simulated disk.

SQLite is trusted to make a commit atomic. With a rollback journal, the commit shows once that
journal is truncated, and lasts once the truncation is synced, which takes `synchronous = FULL`.
"""

import sqlite3

from leveret.storage.layout import CATALOG

ROLLBACK_JOURNAL = f"{CATALOG}-journal"
_FULL = 2


class CatalogInode:
    def __init__(self, image=b""):
        self.cached = image
        self._images = [image]  # The durable one, then each that was committed since.

    def commit(self, image):
        self.cached = image
        self._images.append(image)

    def sync(self):
        self._images = [self.cached]

    def copy(self):
        return CatalogInode(self.cached)

    def after_power_cut(self, random):
        kept = self._images[0] if random.random() < 0.6 else random.choice(self._images)
        return CatalogInode(kept)


class CatalogConnection(sqlite3.Connection):
    def __init__(self, disk, inode):
        super().__init__(":memory:", isolation_level=None)
        self._disk = disk
        self._inode = inode
        if inode.cached:
            self.deserialize(inode.cached)
        super().execute("PRAGMA synchronous = OFF")  # So that only asking for more gives more.

    def execute(self, statement, values=()):
        if statement != "COMMIT":
            return super().execute(statement, values)
        self._disk.begin("write", CATALOG)
        if self._disk.take_room(512) < 512:
            error = sqlite3.OperationalError("database or disk is full")
            error.sqlite_errorcode = sqlite3.SQLITE_FULL
            raise error
        cursor = super().execute(statement)
        self._inode.commit(self.serialize())
        if super().execute("PRAGMA synchronous").fetchone()[0] >= _FULL:
            try:
                self._disk.sync(CATALOG, self._inode)
            except OSError as failure:
                error = sqlite3.OperationalError("disk I/O error")
                error.sqlite_errorcode = sqlite3.SQLITE_IOERR_FSYNC
                raise error from failure
        return cursor
