"""Removes the files that nothing needs any more."""

from functools import partial
from typing import final

from leveret.runtime.pending import Pending
from leveret.runtime.scheduler import STORE, Procedure, Scheduler, Task
from leveret.storage.disk import Disk
from leveret.storage.journal import Journal
from leveret.storage.space import Space


@final
class Garbage:
    def __init__(self, scheduler: Scheduler, disk: Disk, space: Space, journal: Journal) -> None:
        self._scheduler = scheduler
        self._disk = disk
        self._space = space
        self._journal = journal
        self.collecting = False  # Recovery makes one sweep of its own instead.
        self._awaiting_sync: list[str] = []
        self._removable: list[str] = []
        self._holds = 0
        self.removing = Pending(True)
        self._task = Task(scheduler, STORE, self._collect)

    def discard(self, name: str, recoverable: bool) -> None:
        """A file that recovery knows of stays until the entries that free it are durable."""
        if self.collecting:
            (self._awaiting_sync if recoverable else self._removable).append(name)
            self._task.schedule()

    def hold(self) -> None:
        """Start no removal until `release`."""
        self._holds += 1

    def is_held(self) -> bool:
        return self._holds > 0

    def release(self) -> None:
        self._holds -= 1
        self._task.schedule()

    def _collect(self) -> None:
        if self._awaiting_sync:
            names, self._awaiting_sync = self._awaiting_sync, []
            self._journal.committed_in_time().then(partial(self._allow, names))
        self._allow([])

    def _allow(self, names: list[str]) -> None:
        self._removable.extend(names)
        if self._removable and self.removing.done and not self._holds:
            self.removing = self._scheduler.spawn(self._remove())

    def _remove(self) -> Procedure:
        while self._removable and not self._holds:
            names, self._removable = self._removable, []
            yield from self._space.persist(partial(remove_files, self._disk, names))


def remove_files(disk: Disk, names: list[str]) -> None:
    for name in names:
        disk.remove(name)
