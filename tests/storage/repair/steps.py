"""Repairing as an operator would, with a check that it destroys nothing."""

import re
import sqlite3
from contextlib import closing

from leveret.storage.catalog.rows import decode_segment
from leveret.storage.layout import FOLDERS
from leveret.storage.repair import commands
from tests.support.files import (
    CATALOG,
    fingerprint,
)
from tests.support.running import (
    leveret,
)


def stored_digests(data_dir):
    names = (CATALOG, *(f"{folder}/" for folder in FOLDERS))
    return {value for name, value in fingerprint(data_dir).items() if name.startswith(names)}


def repair(data_dir):
    """Returns what it said. Every byte that was there must still be somewhere."""
    before = stored_digests(data_dir)
    assert not commands.check(data_dir).is_sound
    result = leveret("check", "--repair", "--data-dir", data_dir)
    assert (result.returncode, result.stderr) == (0, "")
    assert before <= set(fingerprint(data_dir).values())
    assert commands.check(data_dir).is_sound
    (report,) = data_dir.glob("damaged/*/report.txt")
    assert result.stdout.startswith(report.read_text())
    return result.stdout


def lose_segment_rows(data_dir, only=None):
    with closing(sqlite3.connect(data_dir / CATALOG)) as database, database:
        rows = database.execute("SELECT key, value FROM catalog WHERE key LIKE 'segment/%'")
        for key, value in rows.fetchall():
            if only is None or decode_segment(value).file_id == int(only.name, 16):
                database.execute("DELETE FROM catalog WHERE key = ?", [key])


def recovered_queue(told):
    (name,) = re.findall(r"queue '(leveret\.recovered\.\w+)' takes", told)
    return name
