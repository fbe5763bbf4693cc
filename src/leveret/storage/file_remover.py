"""Removes unused files, off the loop."""

from collections.abc import Callable
from functools import partial
from typing import final

from leveret.runtime.future import Future
from leveret.runtime.scheduler import STORE, PhaseTask, Scheduler
from leveret.storage.disk import Disk
from leveret.storage.disk_space import DiskSpace


@final
class FileRemover:
    """Removes files in the background. `next_sync` gives the future of the journal's next sync."""

    def __init__(
        self, scheduler: Scheduler, disk: Disk, space: DiskSpace, next_sync: Callable[[], Future]
    ) -> None:
        self._scheduler = scheduler
        self._disk = disk
        self._space = space
        self._next_sync = next_sync
        self.is_enabled = False  # Until recovery has ended, which removes unused files itself.
        self._awaiting_sync: list[str] = []
        self._removable: list[str] = []
        self._pauses = 0
        self.removing = Future(done=True)
        self._task = PhaseTask(scheduler, STORE, self._collect)

    def remove(self, name: str) -> None:
        """Remove a file that recovery would not look for."""
        if self.is_enabled:
            self._removable.append(name)
            self._task.schedule()

    def remove_after_sync(self, name: str) -> None:
        """Remove a file once the operations that have freed it are durable."""
        if self.is_enabled:
            self._awaiting_sync.append(name)
            self._task.schedule()

    def pause(self) -> None:
        """Start no removal until `resume`."""
        self._pauses += 1

    def is_paused(self) -> bool:
        return self._pauses > 0

    def resume(self) -> None:
        self._pauses -= 1
        self._task.schedule()

    def _collect(self) -> None:
        if self._awaiting_sync:
            names, self._awaiting_sync = self._awaiting_sync, []
            self._next_sync().then(partial(self._start_removing, names))
        self._start_removing([])

    def _start_removing(self, names: list[str]) -> None:
        self._removable.extend(names)
        if self._removable and self.removing.done and not self._pauses:
            self.removing = self._scheduler.spawn(self._remove_all())

    async def _remove_all(self) -> None:
        while self._removable and not self._pauses:
            names, self._removable = self._removable, []
            await self._space.write_with_retry(partial(remove_files, self._disk, names))


def remove_files(disk: Disk, names: list[str]) -> None:
    for name in names:
        disk.remove(name)
