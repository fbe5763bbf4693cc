"""`check` and `repair`. Where they cannot do their work they raise `OSError` or `StorageError`."""

import os
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from leveret.storage.disk import LocalDisk
from leveret.storage.errors import StorageError
from leveret.storage.layout import JOURNAL
from leveret.storage.repair import install
from leveret.storage.repair.directory import Directory, locked
from leveret.storage.repair.report import Report
from leveret.storage.repair.survey import Survey
from leveret.storage.repair.workspace import NullDisk, workspace


@dataclass(frozen=True)
class Outcome:
    is_sound: bool  # Now, after whatever was done.
    text: str


def check(path: Path) -> Outcome:
    with locked(path, for_writing=False) as directory:
        if install.is_unfinished(directory):
            return Outcome(False, install.INTERRUPTED)
        with workspace(NullDisk()) as store:
            survey = Survey(directory, store)
            survey.run()
    if not survey.report.findings:
        return _sound(path, survey.report)
    advice = f"{path} is damaged. 'leveret check --repair' keeps all that is readable."
    return Outcome(False, "\n".join([*survey.report.lines(), advice]))


def repair(path: Path) -> Outcome:
    _require_owner(path)
    with locked(path, for_writing=True) as directory:
        if not install.is_unfinished(directory):
            install.discard_staging(directory)
            try:
                report = _stage_and_commit(directory)
            finally:
                install.discard_staging(directory)
            if not report.findings:
                return _sound(path, report)
        aside = install.finish(directory)
    told = (aside / install.REPORT).read_text(encoding="utf-8")
    return Outcome(True, f"{told}{path} is repaired. The old files and this report are in {aside}.")


def _stage_and_commit(directory: Directory) -> Report:
    with closing(LocalDisk(directory.path / install.STAGING)) as disk, workspace(disk) as store:
        survey = Survey(directory, store)
        survey.run()
        if not survey.report.findings:
            return survey.report
        store.catalog.commit(survey.rows)
    install.commit(directory, survey.files, "".join(f"{line}\n" for line in survey.report.lines()))
    return survey.report


def _sound(path: Path, report: Report) -> Outcome:
    return Outcome(True, f"{path} is sound: {report.contents()}.")


def _require_owner(path: Path) -> None:
    """Files that root made would be closed to the broker."""
    journal = path / JOURNAL
    if os.geteuid() == 0 and journal.exists() and (owner := journal.stat().st_uid):
        raise StorageError(f"run the repair as the user who owns it (uid {owner}), not as root")
