"""Running short of disk space or file descriptors, which passes; unlike other I/O errors."""

import errno
import logging
from collections.abc import Callable
from typing import Any, Final, final

from leveret.runtime.scheduler import Procedure, Scheduler
from leveret.storage.disk import Disk, opened
from leveret.storage.errors import StorageError
from leveret.storage.layout import RESERVE
from leveret.storage.limits import StorageLimits

RETRY_MS: Final = 200

_NO_SPACE: Final = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NO_DESCRIPTORS: Final = (errno.EMFILE, errno.ENFILE)

_log: Final = logging.getLogger("leveret.storage")


def lacks_descriptors(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno in _NO_DESCRIPTORS


def sync_file(disk: Disk, name: str) -> None:
    with opened(disk, name) as file:
        must_sync(name, file.sync)


def sync_folder(disk: Disk, folder: str) -> None:
    must_sync(folder, lambda: disk.sync_folder(folder))


def must_sync(name: str, sync: Callable[[], Any]) -> Any:
    """A failed sync is never retried: the kernel may already have dropped the dirty pages."""
    try:
        return sync()
    except OSError as error:
        if lacks_descriptors(error):
            raise
        raise StorageError(f"could not sync {name}: {error.strerror}") from error


@final
class DiskSpace:
    """Blocks publishers when the disk is low, and keeps a reserve for consumers to settle in."""

    def __init__(
        self, scheduler: Scheduler, disk: Disk, limits: StorageLimits, changed: Callable[[], None]
    ) -> None:
        self._scheduler = scheduler
        self._disk = disk
        self._limits = limits
        self._changed = changed
        self.is_low = False
        self.is_critical = False  # So low that what is left is for settling.
        self.headroom_bytes = 1 << 62  # Free above the alarm's threshold, at the last check.
        self.stopping = False
        self._has_reserve = False
        self._refused = False  # A write was refused since the last check.

    def check(self) -> Procedure:
        """Look at the free space, and make the reserve again if it was spent."""
        refused, self._refused = self._refused, False
        job = self._scheduler.offload(self._disk.free_bytes)
        yield job.finished
        if job.error is not None:
            raise StorageError(f"could not read the disk's free space: {job.error}")
        needed = self._limits.disk_free_bytes_min
        if not self._has_reserve:
            needed += self._limits.reserve_bytes
        self.headroom_bytes = min(job.result - needed, -1) if refused else job.result - needed
        if refused or job.result < needed:
            self._set(True, refused or job.result < 2 * self._limits.reserve_bytes)
            return
        if not self._has_reserve:
            job = self._scheduler.offload(self._make_reserve)
            yield job.finished
            self._has_reserve = True
            if job.error is not None:
                self.handle_write_error(job.error)
        self._set(self._refused, self._refused)

    def handle_write_error(self, error: Exception) -> None:
        """Return if the write that failed can be made again later. Otherwise stop the broker."""
        if lacks_descriptors(error):
            return
        if not isinstance(error, OSError):
            raise error
        if error.errno not in _NO_SPACE or (self.stopping and not self._has_reserve):
            raise StorageError(f"could not write to the data directory: {error}") from error
        self._has_reserve = False
        self._disk.remove(RESERVE)
        self._refused = True
        self._set(True, True)

    def write_with_retry(self, work: Callable[[], Any]) -> Procedure:
        """Run `work` off the loop, again and again until there is room for it."""
        job = self._scheduler.offload(work)
        yield job.finished
        while job.error is not None:
            self.handle_write_error(job.error)
            yield self._scheduler.sleep(RETRY_MS)
            job = self._scheduler.offload(work)
            yield job.finished

    def _make_reserve(self) -> None:
        size = self._limits.reserve_bytes
        with opened(self._disk, RESERVE, True) as file:
            if not file.read(size - 1, 1):
                piece = bytes(min(size, 1 << 18))
                for offset in range(0, size, len(piece)):
                    file.write(offset, piece)

    def _set(self, low: bool, scarce: bool) -> None:
        if low and not self.is_low:
            _log.warning("The disk is nearly full: publishers are blocked, consumers go on.")
        elif self.is_low and not low:
            _log.info("The disk has room again.")
        if (low, scarce) != (self.is_low, self.is_critical):
            self.is_low, self.is_critical = low, scarce
            self._changed()
