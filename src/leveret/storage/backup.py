"""A consistent view of a running store, for a backup.

It is what a power cut would have left at one instant: the catalog, the journal up to its synced
offset, and the files that those name. Those bytes change only when their file is removed or
reused, so it is enough to do neither until the view is released.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, final

from leveret.runtime.future import Future
from leveret.runtime.scheduler import Procedure
from leveret.storage.layout import BODIES, JOURNAL, SEGMENTS, file_name, numbered

if TYPE_CHECKING:
    from leveret.storage.store import Store


@final
class BackupSnapshot:
    """Once `taken` is done: `error`, or the catalog's bytes and the length to copy of each file.

    Read the files through `Store.disk`, off the loop. Call `release` in any case.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self.catalog = b""
        self.lengths: dict[str, int] = {}
        self.error: Exception | None = None
        store.file_remover.pause()
        self.taken = store.scheduler.spawn(self._take())

    def release(self) -> None:
        self.taken.then(self._store.file_remover.resume)

    def _take(self) -> Procedure:
        store = self._store
        yield store.file_remover.removing
        yield store.journal.committed()
        while not store.checkpointer.running.done:
            yield store.checkpointer.running
        store.checkpointer.running = resume = Future()  # None may start until the catalog is read.
        start, end = store.checkpointer.journal_start, store.journal.synced_offset
        job = store.scheduler.offload(lambda: self._list(start, end))
        yield job.finished
        self.error = job.error
        resume.resolve()

    def _list(self, journal_start: int, journal_end: int) -> None:
        disk = self._store.disk
        self.catalog = self._store.catalog.image()
        end = journal_end  # A file may be longer than its batches.
        for start in sorted(numbered(disk.sizes(JOURNAL)), reverse=True):
            if journal_start <= start <= journal_end:
                self.lengths[file_name(JOURNAL, start)], end = end - start, start
        for folder in (SEGMENTS, BODIES):
            for file_id, size in numbered(disk.sizes(folder)).items():
                self.lengths[file_name(folder, file_id)] = size
