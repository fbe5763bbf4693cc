"""Helpers that repair a directory as an operator would, and assert that nothing is destroyed."""

import re
import sqlite3
from contextlib import closing

from leveret.broker.definitions.repair import SurvivingDefinitions
from leveret.storage.catalog.rows import decode_segment
from leveret.storage.layout import FOLDERS
from leveret.storage.repair import commands
from tests.support.files import CATALOG, fingerprint
from tests.support.running import leveret


def stored_digests(data_dir):
    names = (CATALOG, *(f"{folder}/" for folder in FOLDERS))
    return {value for name, value in fingerprint(data_dir).items() if name.startswith(names)}


def check_in_process(data_dir):
    return commands.check(data_dir, SurvivingDefinitions)


def repair_in_process(data_dir):
    return commands.repair(data_dir, SurvivingDefinitions)


def repair(data_dir):
    """Run the repair, and return its output. Every old file must still be somewhere."""
    before = stored_digests(data_dir)
    assert not check_in_process(data_dir).is_sound
    result = leveret("check", "--repair", "--data-dir", data_dir)
    assert (result.returncode, result.stderr) == (0, "")
    assert before <= set(fingerprint(data_dir).values())
    assert check_in_process(data_dir).is_sound
    (report,) = data_dir.glob("damaged/*/report.txt")
    assert result.stdout.startswith(report.read_text())
    return result.stdout


def lose_segment_rows(data_dir, only=None):
    with closing(sqlite3.connect(data_dir / CATALOG)) as database, database:
        rows = database.execute("SELECT key, value FROM catalog WHERE key LIKE 'segment/%'")
        for key, value in rows.fetchall():
            if only is None or decode_segment(value).file_id == int(only.name, 16):
                database.execute("DELETE FROM catalog WHERE key = ?", [key])


def recovered_queue(output):
    (name,) = re.findall(r"queue '(leveret\.recovered\.\w+)' takes", output)
    return name
