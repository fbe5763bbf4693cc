"""`Throttle`, which holds messages back to a rate or stops them, and wakes those who wait."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from typing import Final, final

from mypy_extensions import i64

from leveret.runtime.future import Future
from leveret.runtime.leaky_bucket import LeakyBucket, SharedBuckets
from leveret.runtime.scheduler import NEVER, Scheduler, Timer

_WAKES_PER_MS_MAX: Final = 1024
_RECENT_MS: Final = 1000


@final
class Throttle:
    """Limits messages and bytes a second. Those who have to wait are woken in turn."""

    def __init__(
        self, scheduler: Scheduler, shared: SharedBuckets | None = None, key: str = ""
    ) -> None:
        """Start with no limit. With `shared`, the limits hold for all nodes that use that key."""
        self._scheduler = scheduler
        self._shared = shared
        self._messages_key, self._bytes_key = f"messages {key}", f"bytes {key}"
        self._messages: LeakyBucket | None = None
        self._bytes: LeakyBucket | None = None
        self.is_paused = False
        self.wait_count: i64 = 0  # How often somebody has had to wait.
        self._last_wait_ms: i64 = 0
        self._waiters: OrderedDict[Callable[[], None], None] = OrderedDict()
        self._wakes_per_ms: i64 = 1
        self._timer = Timer(scheduler, self._wake_next)

    def configure(self, message_rate: float, byte_rate: float, *, is_paused: bool = False) -> None:
        """Set the rates, of which 0 is no limit. One that is unchanged allows no new burst."""
        self._messages = self._bucket_for(message_rate, self._messages, self._messages_key)
        self._bytes = self._bucket_for(byte_rate, self._bytes, self._bytes_key)
        self.is_paused = is_paused
        self._timer.cancel()
        self._wake_next()

    def close(self) -> None:
        """Lift the limits, wake everyone, and break the reference cycles."""
        self.configure(0.0, 0.0)
        self._timer.close()
        while self._waiters:
            self._waiters.popitem(last=False)[0]()

    def use_up_burst(self) -> None:
        if self._messages is not None:
            self._messages.fill(self._scheduler.now_ms)

    def wait_ms(self) -> i64:
        """Return how long the next message must wait at least. During a pause it is `NEVER`."""
        if self.is_paused:
            return NEVER
        now_ms = self._scheduler.now_ms
        wait_ms: i64 = 0
        if self._messages is not None:
            wait_ms = self._messages.wait_ms(now_ms)
        if self._bytes is not None:
            wait_ms = max(wait_ms, self._bytes.wait_ms(now_ms))
        return wait_ms

    def room(self, wanted: i64) -> i64:
        """Return how many of that many messages may pass now."""
        if self.wait_ms():
            return 0
        if self._messages is None:
            return wanted
        return min(wanted, self._messages.room(self._scheduler.now_ms))

    def admits(self, on_room: Callable[[], None]) -> bool:
        """Return whether a message may pass. If not, `on_room` is called when to ask again."""
        if not self.wait_ms():
            return True
        self._add_waiter(on_room)
        return False

    def wait(self) -> Future | None:
        """Return None if a message may pass, or else what to wait for before asking again."""
        if not self.wait_ms():
            return None
        turn = Future()
        self._add_waiter(turn.resolve)
        return turn

    def forget(self, on_room: Callable[[], None]) -> None:
        self._waiters.pop(on_room, None)

    def count(self, messages: i64, size: i64) -> None:
        """Account for messages that have passed, and for their bytes."""
        self._add(self._messages, self._messages_key, messages)
        self._add(self._bytes, self._bytes_key, size)

    def is_holding_back(self) -> bool:
        """Return whether somebody waits, or has had to within the last second."""
        is_recent = self.wait_count > 0 and self._scheduler.now_ms - self._last_wait_ms < _RECENT_MS
        return is_recent or len(self._waiters) > 0

    def _add(self, bucket: LeakyBucket | None, key: str, amount: i64) -> None:
        if bucket is not None and amount:
            bucket.add(amount, self._scheduler.now_ms)
            if self._shared is not None:
                self._shared.note_use(key, amount)

    def _bucket_for(self, rate: float, bucket: LeakyBucket | None, key: str) -> LeakyBucket | None:
        if rate <= 0.0:
            bucket = None
        elif bucket is None or bucket.rate != rate:
            bucket = LeakyBucket(rate, self._scheduler.now_ms)
        if self._shared is not None and bucket is not None:
            self._shared.by_key[key] = bucket
        elif self._shared is not None:
            self._shared.by_key.pop(key, None)
        return bucket

    def _add_waiter(self, on_room: Callable[[], None]) -> None:
        self._wakes_per_ms = 1
        if on_room not in self._waiters:
            self.wait_count += 1
            self._last_wait_ms = self._scheduler.now_ms
            self._waiters[on_room] = None
            self._set_timer()

    def _set_timer(self) -> None:
        if self._waiters and not self.is_paused:
            self._timer.set_if_sooner(self._scheduler.now_ms + max(self.wait_ms(), i64(1)))

    def _wake_next(self) -> None:
        """Wake the longest waiter, and more at a time while those woken leave room.

        Waking all would cost as much as there are waiters, and the first would always win.
        """
        if not self.wait_ms():
            count = min(self._wakes_per_ms, i64(len(self._waiters)))
            self._wakes_per_ms = min(2 * self._wakes_per_ms, i64(_WAKES_PER_MS_MAX))
            for on_room in [self._waiters.popitem(last=False)[0] for _ in range(count)]:
                on_room()
        self._set_timer()
