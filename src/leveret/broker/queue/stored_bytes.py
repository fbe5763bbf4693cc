"""`StoredBytes`, which keeps a virtual host within its `max-stored-bytes`.

A queue checks the limit on its own node. The count there rises with each message, and falls only
when the queues are measured again, so consuming costs nothing extra.
"""

from collections.abc import Callable
from typing import final

from mypy_extensions import i64

from leveret.broker.queue.publishing import PublishOptions
from leveret.message.message import Message
from leveret.runtime.scheduler import Scheduler


@final
class StoredBytes:
    """The size of the bodies in a virtual host's queues. It is counted only under a limit."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self.is_limited = False
        self.limit: i64 = 0
        self.local: i64 = 0  # In the queues that this node serves.
        self.by_peer: dict[str, int] = {}
        self.measure_if_cheap: Callable[[], None] | None = None  # Brings `local` up to date.
        self.refusal_count: i64 = 0
        self._refused_bytes: i64 = 1
        self._measured_ms: i64 = -1

    def total(self) -> i64:
        return self.local + sum(self.by_peer.values()) if self.by_peer else self.local

    def has_room_for(self, size: i64) -> bool:
        """Return whether that many more bytes fit. A full virtual host takes no empty body."""
        if not self.is_limited:
            return True
        if self.total() + max(size, i64(1)) <= self.limit:
            return True
        if self.measure_if_cheap is not None and self._measured_ms != self._scheduler.now_ms:
            self._measured_ms = self._scheduler.now_ms
            self.measure_if_cheap()
        return self.total() + max(size, i64(1)) <= self.limit

    def admit(self, size: i64, options: PublishOptions) -> bool:
        """Count a new message, or else its refusal. One that the broker moves always fits."""
        # Between nodes, only `sender_keeps_copy` tells that a due message was stored.
        was_stored = options.is_move or options.was_stored or options.sender_keeps_copy
        if was_stored or options.ignore_limits or self.has_room_for(size):
            self.local += size
            return True
        return self._refuse(size)

    def admit_all(self, messages: list[Message]) -> bool:
        """Return whether a transaction's messages fit. Each is counted when it is published."""
        if not self.is_limited or not messages:
            return True
        size = sum([int(message.size()) for message in messages])
        return self.has_room_for(size) or self._refuse(size)

    def is_refusing(self) -> bool:
        """Return whether there is no room, or too little for the last message that was refused."""
        return self.is_limited and self.total() + self._refused_bytes > self.limit

    def _refuse(self, size: i64) -> bool:
        self.refusal_count += 1
        self._refused_bytes = max(min(size, self.limit), i64(1))
        return False
