"""Removes the files that nothing needs any more."""

from functools import partial
from typing import final

from leveret.runtime.future import Future
from leveret.runtime.scheduler import STORE, PhaseTask, Procedure, Scheduler
from leveret.storage.disk import Disk
from leveret.storage.disk_space import DiskSpace
from leveret.storage.journal.journal import Journal


@final
class FileRemover:
    def __init__(
        self, scheduler: Scheduler, disk: Disk, space: DiskSpace, journal: Journal
    ) -> None:
        self._scheduler = scheduler
        self._disk = disk
        self._space = space
        self._journal = journal
        self.is_enabled = False  # Recovery makes one sweep of its own instead.
        self._awaiting_sync: list[str] = []
        self._removable: list[str] = []
        self._holds = 0
        self.removing = Future(True)
        self._task = PhaseTask(scheduler, STORE, self._collect)

    def remove(self, name: str, recoverable: bool) -> None:
        """A file that recovery knows of stays until the entries that free it are durable."""
        if self.is_enabled:
            (self._awaiting_sync if recoverable else self._removable).append(name)
            self._task.schedule()

    def pause(self) -> None:
        """Start no removal until `release`."""
        self._holds += 1

    def is_paused(self) -> bool:
        return self._holds > 0

    def resume(self) -> None:
        self._holds -= 1
        self._task.schedule()

    def _collect(self) -> None:
        if self._awaiting_sync:
            names, self._awaiting_sync = self._awaiting_sync, []
            self._journal.committed_eventually().then(partial(self._allow, names))
        self._allow([])

    def _allow(self, names: list[str]) -> None:
        self._removable.extend(names)
        if self._removable and self.removing.done and not self._holds:
            self.removing = self._scheduler.spawn(self._remove())

    def _remove(self) -> Procedure:
        while self._removable and not self._holds:
            names, self._removable = self._removable, []
            yield from self._space.write_with_retry(partial(remove_files, self._disk, names))


def remove_files(disk: Disk, names: list[str]) -> None:
    for name in names:
        disk.remove(name)
