"""A consistent view of a running store, for a backup.

The view is what a power cut would have left at one instant: the catalog, the journal up to its
synced offset, and the files that those name. Those bytes change only when their file is removed or
reused, so it is enough to do neither until the view is released.
"""

from functools import partial
from typing import final

from leveret.runtime.future import Future
from leveret.storage.layout import BODIES, JOURNAL, SEGMENTS, STREAM_FOLDERS, file_name, numbered
from leveret.storage.store import Store


@final
class BackupSnapshot:
    """The catalog's bytes and the length to copy of each file, or else an `error`.

    Wait for `taken`, then read the files through `Store.disk`, off the loop. Always call `release`.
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

    async def _take(self) -> None:
        store, checkpointer = self._store, self._store.checkpointer
        await store.file_remover.removing
        await store.journal.committed()
        while not checkpointer.running.done:
            await checkpointer.running
        # Occupy `running`, so that no checkpoint starts until the catalog has been read.
        checkpointer.running = listed = Future()
        start, end = checkpointer.journal_start, store.journal.synced_offset
        listing = store.scheduler.run_in_thread(partial(self._list_files, start, end))
        await listing.wait()
        self.error = listing.error
        listed.resolve()

    def _list_files(self, journal_start: int, journal_end: int) -> None:
        disk = self._store.disk
        self.catalog = self._store.catalog.image()
        end = journal_end  # A file may be longer than its batches.
        for start in sorted(numbered(disk.sizes(JOURNAL)), reverse=True):
            if journal_start <= start <= journal_end:
                self.lengths[file_name(JOURNAL, start)], end = end - start, start
        for folder in (SEGMENTS, BODIES, *STREAM_FOLDERS):
            for file_id, size in numbered(disk.sizes(folder)).items():
                self.lengths[file_name(folder, file_id)] = size
