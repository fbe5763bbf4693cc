"""Deletes a queue that is no longer used: by `x-expires`, or because it is auto-delete.

Messages that are delayed or still on their way out put the deletion off. The same goes for an
auto-delete delayed exchange.
"""

from abc import abstractmethod
from typing import ClassVar, final

from mypy_extensions import i64, trait

from leveret.broker.queue.feature import Feature, FeatureContext
from leveret.broker.queue.options import QueueOptions
from leveret.runtime.scheduler import Timer
from leveret.storage.entry import QueueEntry


@trait
class AutoDeleteContext(FeatureContext):
    """What `AutoDelete` needs of its queue."""

    @abstractmethod
    def has_pending_messages(self) -> bool:
        """Return whether a message is delayed, or is on its way to another position or queue."""

    @abstractmethod
    def is_empty(self) -> bool:
        """Return whether the queue has no message at all, not even an unacknowledged one."""

    @abstractmethod
    def delete_automatically(self, *, has_expired: bool) -> None:
        """Delete the queue by `x-expires` or else by auto-delete."""

    @abstractmethod
    def is_in_use(self) -> bool:
        """Return whether the queue has a consumer, or its delayed exchange a binding."""

    @abstractmethod
    def has_overdue_dead_letters(self) -> bool:
        """Return whether an expired message may still have to be dead-lettered."""


@final
class AutoDelete(Feature):
    """The idle timer of `x-expires`, and any automatic deletion that has been put off."""

    IS_ON_DEMAND: ClassVar[bool] = True

    def __init__(self, queue: AutoDeleteContext) -> None:
        self._queue = queue
        self._idle_timer = Timer(queue.scheduler, self._on_idle)
        self._has_expired = False  # The idle timer has fired.
        self._is_unused = False  # It is auto-delete, and has lost its last consumer or binding.

    @staticmethod
    def is_enabled(options: QueueOptions) -> bool:
        return options.expires_ms is not None

    def restart_idle_timer(self) -> None:
        queue = self._queue
        expires_ms = queue.options.expires_ms
        if expires_ms is None or queue.is_in_use():
            self._idle_timer.cancel()
        else:
            self._idle_timer.set(queue.scheduler.now_ms + expires_ms + 1)

    def delete_when_empty(self) -> None:
        """Delete the queue once it holds no message, unless it is used again before that."""
        self._is_unused = True

    def on_removed(self, entry: QueueEntry) -> None:
        if self._has_expired or self._is_unused:
            self._queue.mark_changed()

    def after_delivery(self) -> i64:
        """Restart the idle timer, or delete the queue, once no message keeps it alive."""
        queue = self._queue
        if self._has_expired and not queue.has_pending_messages():
            self._has_expired = False
            self.restart_idle_timer()
        if self._is_unused and queue.is_in_use():
            self._is_unused = False
        if self._is_unused and queue.is_empty():
            self._is_unused = False
            queue.delete_automatically(has_expired=False)
        return 0

    def stop(self) -> None:
        self._idle_timer.close()
        self._has_expired = self._is_unused = False  # The update that is under way may go on.

    def _on_idle(self) -> None:
        queue = self._queue
        if queue.has_pending_messages():
            self._has_expired = True
        elif queue.has_overdue_dead_letters():
            self.restart_idle_timer()  # What expired before the queue is dead-lettered first.
        elif not queue.broker.stopping:
            queue.delete_automatically(has_expired=True)
