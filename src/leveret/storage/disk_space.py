"""Watches the free space, and decides which I/O errors the broker survives.

Running out of disk space or file descriptors is temporary, so the write is made again later. Any
other error of a write, and every failed sync, stops the broker.
"""

import errno
from collections.abc import Callable
from typing import Final, TypeVar, final

from leveret.runtime.scheduler import Scheduler
from leveret.storage.disk import Disk, opened
from leveret.storage.errors import StorageError
from leveret.storage.layout import RESERVE
from leveret.storage.limits import StorageLimits

_T = TypeVar("_T")

RETRY_MS: Final = 200

_NO_SPACE: Final = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NO_DESCRIPTORS: Final = (errno.EMFILE, errno.ENFILE)


def lacks_descriptors(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno in _NO_DESCRIPTORS


def sync_file(disk: Disk, name: str) -> None:
    with opened(disk, name) as file:
        must_sync(name, file.sync)


def sync_folder(disk: Disk, folder: str) -> None:
    must_sync(folder, lambda: disk.sync_folder(folder))


def must_sync(name: str, sync: Callable[[], _T]) -> _T:
    """Call `sync`, and turn its failure into a `StorageError`.

    A failed sync is never retried, because the kernel may already have dropped the dirty pages.
    """
    try:
        return sync()
    except OSError as error:
        if lacks_descriptors(error):
            raise
        raise StorageError(f"could not sync {name}: {error.strerror}") from error


def _free_nothing(_headroom_bytes: int) -> int:
    return 0


@final
class DiskSpace:
    """Raises the disk alarm, and keeps a reserve file whose space lets consumers still settle."""

    def __init__(
        self, scheduler: Scheduler, disk: Disk, limits: StorageLimits, on_change: Callable[[], None]
    ) -> None:
        self._scheduler = scheduler
        self._disk = disk
        self.limits = limits
        self._on_change = on_change
        self.is_low = False  # The alarm, which blocks publishers.
        self.is_critical = False  # What little is left may be used only for settling.
        self.headroom_bytes = 1 << 62  # Free above the alarm's threshold, at the last check.
        self.is_store_stopping = False  # If so, a full disk with no reserve left is an error.
        # Given the headroom, this frees what must never cause the alarm, and returns its size.
        self.make_room: Callable[[int], int] = _free_nothing
        self._has_reserve = False
        self._write_failed = False  # Since the last check, for lack of space.

    async def check(self) -> None:
        """Measure the free space, and make the reserve again if it was spent."""
        write_failed, self._write_failed = self._write_failed, False
        measured = self._scheduler.run_in_thread(self._disk.free_bytes)
        await measured.wait()
        if measured.error is not None:
            raise StorageError(f"could not read the disk's free space: {measured.error}")
        free, needed = measured.result(), self.limits.disk_free_bytes_min
        if not self._has_reserve:
            needed += self.limits.reserve_bytes
        if not self.is_store_stopping:
            free += self.make_room(free - needed)
        self.headroom_bytes = min(free - needed, -1) if write_failed else free - needed
        if write_failed or free < needed:
            is_critical = write_failed or free < 2 * self.limits.reserve_bytes
            self._set_alarm(is_low=True, is_critical=is_critical)
            return
        if not self._has_reserve:
            made = self._scheduler.run_in_thread(self._make_reserve)
            await made.wait()
            self._has_reserve = True
            if made.error is not None:
                self.handle_write_error(made.error)
        self._set_alarm(is_low=self._write_failed, is_critical=self._write_failed)

    def handle_write_error(self, error: Exception) -> None:
        """Return if the failed write can be made again later, and otherwise raise."""
        if lacks_descriptors(error):
            return
        if not isinstance(error, OSError):
            raise error
        if error.errno not in _NO_SPACE or (self.is_store_stopping and not self._has_reserve):
            raise StorageError(f"could not write to the data directory: {error}") from error
        self._has_reserve = False
        self._disk.remove(RESERVE)
        self._write_failed = True
        self._set_alarm(is_low=True, is_critical=True)

    async def write_with_retry(self, work: Callable[[], _T]) -> _T:
        """Run `work` on a thread, again and again until the disk has room for it."""
        while True:
            attempt = self._scheduler.run_in_thread(work)
            await attempt.wait()
            if attempt.error is None:
                return attempt.result()
            self.handle_write_error(attempt.error)
            await self._scheduler.sleep(RETRY_MS)

    def _make_reserve(self) -> None:
        size = self.limits.reserve_bytes
        with opened(self._disk, RESERVE, create=True) as file:
            if not file.read(size - 1, 1):
                piece = bytes(min(size, 1 << 18))
                for offset in range(0, size, len(piece)):
                    file.write(offset, piece)

    def _set_alarm(self, *, is_low: bool, is_critical: bool) -> None:
        if (is_low, is_critical) != (self.is_low, self.is_critical):
            self.is_low, self.is_critical = is_low, is_critical
            self._on_change()
