"""Carries the broker's clock over a restart, since stored deadlines are readings of it."""

from typing import Final, final

from leveret.broker.record_store import RecordStore
from leveret.broker.records import ClockRecord
from leveret.runtime.scheduler import Scheduler, Timer

_RECORD_ID: Final = 1
_SAVE_MS: Final = 60_000


@final
class StoredClock:
    """Saves a `ClockRecord` every minute, whenever the wall clock steps, and at a stop."""

    def __init__(self, scheduler: Scheduler, record_store: RecordStore) -> None:
        self._scheduler = scheduler
        self._wall_clock = scheduler.wall_clock
        self._record_store = record_store
        self._timer = Timer(scheduler, self._save, steady=True)

    def restore(self, record: ClockRecord) -> None:
        """Set the clock to what it would read had the broker kept running.

        Until the machine reboots, its monotonic clock says so exactly. After that only the wall
        clock does. It may be behind until NTP has run, so the clock is never set back.
        """
        scheduler = self._scheduler
        scheduler.read_clock()
        if scheduler.boot_id and scheduler.boot_id == record.boot_id:
            now_ms = record.booted_at_ms + scheduler.now_ms - scheduler.booted_at_ms
        else:
            now_ms = scheduler.wall_ms() - record.wall_ahead_ms
        scheduler.set_clock(max(now_ms, record.now_ms))

    def start(self) -> None:
        self._wall_clock.listeners[self._save_at_once] = None
        self._save()

    def stop(self) -> None:
        self._wall_clock.listeners.pop(self._save_at_once, None)
        self._save()
        self._timer.close()

    def _save(self) -> None:
        self._record_store.write(_RECORD_ID, self._record())
        self._timer.set(self._scheduler.now_ms + _SAVE_MS)

    def _save_at_once(self) -> None:
        """Save and sync, since the wall clock has stepped."""
        self._record_store.add(self._record())

    def _record(self) -> ClockRecord:
        scheduler = self._scheduler
        return ClockRecord(
            _RECORD_ID,
            scheduler.now_ms,
            scheduler.wall_clock.ahead_ms,
            scheduler.boot_id,
            scheduler.booted_at_ms,
        )
