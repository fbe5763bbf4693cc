"""Packs and unpacks the data directories that earlier releases wrote."""

import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from leveret.storage.layout import CATALOG, FOLDERS
from tests.support.running import Broker


def version_of(data_dir):
    with closing(sqlite3.connect(data_dir / CATALOG)) as database:
        return database.execute("PRAGMA user_version").fetchone()[0]


def pack(version, fill, **settings):
    with TemporaryDirectory() as scratch:
        broker = Broker(Path(scratch, "data"), **settings).start()
        try:
            fill(broker)
        finally:
            broker.kill()
        assert version_of(broker.data_dir) == version
        with tarfile.open(_path(version), "w:xz") as archive:
            for name in (CATALOG, *FOLDERS):
                archive.add(broker.data_dir / name, name)


def unpack(version, data_dir):
    data_dir.mkdir(0o700)
    with tarfile.open(_path(version)) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # From Python 3.11.4.
        archive.extractall(data_dir)
    assert version_of(data_dir) == version


def _path(version):
    return Path(__file__).with_name(f"format_{version}.tar.xz")
