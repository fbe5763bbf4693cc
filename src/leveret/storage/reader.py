"""Reads off the loop, a few at a time, so that reads in flight take little memory."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Final, final

from leveret.runtime.scheduler import Job, Scheduler
from leveret.storage.disk import Disk, opened
from leveret.storage.disk_space import RETRY_MS, lacks_descriptors
from leveret.storage.errors import DamageError

_READS_IN_FLIGHT: Final = 3


@final
class ReadRequest:
    """`use` gets the bytes of each (offset, length). If it finds damage, that goes to `fail`."""

    def __init__(
        self,
        name: str,
        ranges: list[tuple[int, int]],
        use: Callable[[list[bytes]], None],
        fail: Callable[[DamageError], None],
    ) -> None:
        self.name = name
        self.ranges = ranges
        self.use = use
        self.fail = fail

    def perform(self, disk: Disk) -> list[bytes]:
        with opened(disk, self.name) as file:
            return [file.read(offset, length) for offset, length in self.ranges]


@final
class DiskReader:
    def __init__(self, scheduler: Scheduler, disk: Disk) -> None:
        self._scheduler = scheduler
        self._disk = disk
        self._urgent: deque[ReadRequest] = deque()
        self._background: deque[ReadRequest] = deque()
        self._in_flight = 0
        self._background_busy = False

    def submit(self, read: ReadRequest) -> None:
        self._urgent.append(read)
        self._start_reads()

    def submit_background(self, read: ReadRequest) -> None:
        """For whole segments: one at a time, so that consumers do not wait behind them."""
        self._background.append(read)
        self._start_reads()

    def _start_reads(self) -> None:
        if self._background and not self._background_busy:
            self._background_busy = True
            self._start(self._background.popleft(), True)
        while self._urgent and self._in_flight < _READS_IN_FLIGHT:
            self._in_flight += 1
            self._start(self._urgent.popleft(), False)

    def _start(self, read: ReadRequest, background: bool) -> None:
        job = self._scheduler.offload(partial(read.perform, self._disk))
        # Between turns, so that whoever waits for it runs before the next spill can undo it.
        job.finished.then(partial(self._finish, read, background, job))

    def _finish(self, read: ReadRequest, background: bool, job: Job) -> None:
        error = job.error
        if error is not None and lacks_descriptors(error):
            self._scheduler.sleep(RETRY_MS).then(partial(self._start, read, background))
            return
        if background:
            self._background_busy = False
        else:
            self._in_flight -= 1
        self._start_reads()
        if isinstance(error, OSError):
            read.fail(DamageError(read.name, read.ranges[0][0], str(error.strerror)))
        elif error is not None:
            raise error
        else:
            try:
                read.use(job.result)
            except DamageError as damage:
                read.fail(damage)
