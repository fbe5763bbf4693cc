"""Reads what is readable of the catalog. It uses a copy, since SQLite writes on opening."""

import sqlite3
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

from leveret.storage.catalog.database import DIGEST_KEY, Catalog, row_checksum
from leveret.storage.catalog.rows import (
    DEFINITION_PREFIX,
    SEGMENT_PREFIX,
    STATE_KEY,
    SUBQUEUE_PREFIX,
    SubqueueRow,
    decode_segment,
    decode_subqueue,
    encode,
    subqueue_row_key,
)
from leveret.storage.disk import LocalDisk
from leveret.storage.errors import DamageError
from leveret.storage.layout import BODIES, CATALOG, CATALOG_JOURNAL, JOURNAL, SEGMENTS, STREAMS
from leveret.storage.repair.catalog_pages import readable_rows
from leveret.storage.repair.directory import Directory
from leveret.storage.repair.report import Report, pluralize


@dataclass
class Rows:
    """The catalog's readable rows."""

    values: dict[str, bytes] = field(default_factory=dict)  # In order of key.
    names_every_segment: bool = True
    # The keys of subqueue rows that are guessed.
    reconstructed: set[str] = field(default_factory=set)


def read_catalog(directory: Directory, report: Report) -> Rows:
    with TemporaryDirectory(prefix="leveret-check-") as scratch:
        copy, blank = Path(scratch, "copy"), Path(scratch, "blank")
        with closing(LocalDisk(copy)) as disk:
            for name in (CATALOG, CATALOG_JOURNAL):
                directory.copy(name, copy / name)
            try:
                values = _load(disk)
            except DamageError as damage:
                return _salvage(copy / CATALOG, blank, damage, report)
    if values or _is_new(directory):
        return Rows(values)
    problem = "it is empty" if (directory.path / CATALOG).exists() else "the file is missing"
    report.add(DamageError(CATALOG, 0, problem), "all definitions that it held are lost")
    return Rows({}, names_every_segment=False)


def _is_new(directory: Directory) -> bool:
    files = any(directory.numbered(folder) for folder in (SEGMENTS, BODIES, STREAMS))
    return not files and directory.numbered(JOURNAL) in ({}, {0: 0})


def _load(disk: LocalDisk) -> dict[str, bytes]:
    with closing(Catalog(disk)) as catalog:
        values = catalog.load()
    # Damage to free pages shows in no row, but would stop a later checkpoint.
    with closing(disk.connect_catalog()) as database:
        try:
            (verdict,) = database.execute("PRAGMA integrity_check(1)").fetchone()
        except sqlite3.Error as error:
            verdict = str(error)
    if verdict != "ok":
        raise DamageError(CATALOG, 0, verdict.splitlines()[-1])
    return values


def _salvage(copy: Path, blank: Path, damage: DamageError, report: Report) -> Rows:
    values: dict[str, bytes] = {}
    corrupt_keys: set[str] = set()
    for raw_key, value, checksum in readable_rows(copy, blank):
        key = raw_key.decode(errors="replace") if isinstance(raw_key, bytes) else ""
        if isinstance(value, bytes) and row_checksum(key, value) == checksum:
            values[key] = value
        else:
            corrupt_keys.add(key)
    digest = values.pop(DIGEST_KEY, None)
    finding = report.add(damage)
    if digest is None:
        finding.effects.append(f"{pluralize(len(values), 'row')} can be read, of an unknown number")
        names_every_segment = False
    else:
        total = int(digest.split()[0])
        finding.effects.append(f"{len(values)} of its {pluralize(total, 'row')} can be read")
        others = [
            key for key in corrupt_keys if key.startswith((DEFINITION_PREFIX, SUBQUEUE_PREFIX))
        ]
        names_every_segment = len(values) + len(others) + (STATE_KEY in corrupt_keys) == total
    if definitions := sum(key.startswith(DEFINITION_PREFIX) for key in corrupt_keys):
        finding.effects.append(
            f"{pluralize(definitions, 'definition')} of a queue, exchange or binding lost"
        )
    if not names_every_segment:
        finding.effects.append("any other row may have held a queue, an exchange or a binding")
    reconstructed = _reconstruct_subqueue_rows(values)
    return Rows(dict(sorted(values.items())), names_every_segment, reconstructed)


def _reconstruct_subqueue_rows(values: dict[str, bytes]) -> set[str]:
    """Rebuild each lost subqueue row from its segments' rows. Return the new rows' keys."""
    reconstructed: set[str] = set()
    for key in [key for key in values if key.startswith(SEGMENT_PREFIX)]:
        segment = decode_segment(values[key])
        row_key = subqueue_row_key(segment.queue_id, segment.subqueue)
        end = segment.first + segment.span
        if row_key not in values or decode_subqueue(values[row_key]).next_position < end:
            values[row_key] = encode(
                SubqueueRow(segment.queue_id, segment.subqueue, 0, end, end, 0)
            )
            reconstructed.add(row_key)
    return reconstructed
