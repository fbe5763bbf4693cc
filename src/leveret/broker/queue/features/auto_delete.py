"""Deletes a queue that is no longer used: by `x-expires`, or because it is auto-delete.

Messages that are delayed or still on their way out put the deletion off. The same goes for an
auto-delete delayed exchange.
"""

from abc import abstractmethod
from typing import ClassVar, final

from mypy_extensions import i64, trait

from leveret.broker.queue.feature import Feature, FeatureContext
from leveret.broker.queue.options import QueueOptions
from leveret.broker.queue.queue import Queue
from leveret.runtime.scheduler import Timer
from leveret.storage.entry import QueueEntry


@trait
class AutoDeleteContext(FeatureContext):
    """What `AutoDelete` needs of its queue."""

    @abstractmethod
    def handle(self) -> Queue: ...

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

    def __init__(self, context: AutoDeleteContext) -> None:
        self._context = context
        self._queue = context.handle()
        self._idle_timer = Timer(context.scheduler, self._on_idle)
        self._has_expired = False  # The idle timer has fired.
        self._is_unused = False  # It is auto-delete, and has lost its last consumer or binding.

    @staticmethod
    def is_enabled(options: QueueOptions) -> bool:
        return options.expires_ms is not None

    def restart_idle_timer(self) -> None:
        queue = self._queue
        expires_ms = queue.options.expires_ms
        if expires_ms is None or queue.consumers.all:
            self._idle_timer.cancel()
        else:
            self._idle_timer.set(queue.scheduler.now_ms + expires_ms + 1)

    def delete_when_empty(self) -> None:
        """Delete the queue once it holds no message, unless it is used again before that."""
        self._is_unused = True

    def on_settled(self, entry: QueueEntry) -> None:
        if self._has_expired or self._is_unused:
            self._context.mark_changed()

    def after_delivery(self) -> i64:
        """Restart the idle timer, or delete the queue, once no message keeps it alive."""
        queue = self._queue
        if not (self._has_expired or self._is_unused) or queue.deleted or queue.delayed():
            return 0
        moving = queue.backend.moving_count()
        if self._has_expired and not moving:
            self._has_expired = False
            self.restart_idle_timer()
        if self._context.is_in_use():
            self._is_unused = False
        if self._is_unused and not queue.ready() + queue.unacked + moving:
            self._is_unused = False
            queue.vhost.delete_unused_queue(queue)
        return 0

    def stop(self) -> None:
        self._idle_timer.close()

    def _on_idle(self) -> None:
        queue = self._queue
        if queue.delayed() or queue.backend.moving_count():
            self._has_expired = True
        elif self._context.has_overdue_dead_letters():
            self.restart_idle_timer()  # What expired before the queue is dead-lettered first.
        elif not self._context.broker.stopping:
            queue.vhost.expire_queue(queue)
