"""The check and the repair of a data directory. Both may raise `OSError` or `StorageError`."""

import os
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from leveret.storage.disk import LocalDisk
from leveret.storage.errors import StorageError
from leveret.storage.layout import JOURNAL
from leveret.storage.repair import install
from leveret.storage.repair.definitions import LoadDefinitions
from leveret.storage.repair.directory import Directory, locked
from leveret.storage.repair.directory_scan import DirectoryScan
from leveret.storage.repair.report import Report
from leveret.storage.repair.workspace import NullDisk, workspace


@dataclass(frozen=True)
class Verdict:
    """The verdict on a directory, and the text for the operator."""

    is_sound: bool  # After the repair, if there was one.
    text: str


def check(path: Path, load_definitions: LoadDefinitions) -> Verdict:
    """Verify a data directory, and change nothing."""
    with locked(path, for_writing=False) as directory:
        if install.is_unfinished(directory):
            return Verdict(is_sound=False, text=install.INTERRUPTED)
        with workspace(NullDisk()) as store:
            scan = DirectoryScan(directory, store)
            scan.run(load_definitions)
    if not scan.report.findings:
        return _sound_verdict(path, scan.report)
    advice = f"{path} is damaged. 'leveret check --repair' keeps all that is readable."
    return Verdict(is_sound=False, text="\n".join([*scan.report.lines(), advice]))


def repair(path: Path, load_definitions: LoadDefinitions) -> Verdict:
    """Keep all that is readable and set the rest aside, or resume an interrupted repair."""
    require_owner(path)
    with locked(path, for_writing=True) as directory:
        if not install.is_unfinished(directory):
            install.discard_staging(directory)
            try:
                report = _stage_and_commit(directory, load_definitions)
            finally:
                install.discard_staging(directory)
            if not report.findings:
                return _sound_verdict(path, report)
        old_files = install.finish(directory)
    findings = (old_files / install.REPORT).read_text(encoding="utf-8")
    return Verdict(
        is_sound=True,
        text=f"{findings}{path} is repaired. The old files and this report are in {old_files}.",
    )


def _stage_and_commit(directory: Directory, load_definitions: LoadDefinitions) -> Report:
    with closing(LocalDisk(directory.path / install.STAGING)) as disk, workspace(disk) as store:
        scan = DirectoryScan(directory, store)
        scan.run(load_definitions)
        if not scan.report.findings:
            return scan.report
        store.catalog.commit(scan.rows)
    install.commit(directory, scan.files, "".join(f"{line}\n" for line in scan.report.lines()))
    return scan.report


def _sound_verdict(path: Path, report: Report) -> Verdict:
    return Verdict(is_sound=True, text=f"{path} is sound: {report.contents()}.")


def require_owner(path: Path) -> None:
    """Refuse to run as root in another user's directory, as the broker could not open our files."""
    journal = path / JOURNAL
    if os.geteuid() == 0 and journal.exists() and (owner := journal.stat().st_uid):
        raise StorageError(f"run this as the user who owns it (uid {owner}), not as root")
