"""Puts off the automatic deletion of a queue or a delayed exchange that has messages to release."""

from __future__ import annotations

from typing import TYPE_CHECKING, final

if TYPE_CHECKING:
    from leveret.broker.queue.queue import Queue


@final
class KeepAlive:
    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self.has_expired = False  # Its `x-expires` has run out.
        self.is_unused = False  # It is auto-delete, and has lost its last consumer or binding.

    def review(self) -> None:
        """Start `x-expires` over, or delete the queue, once nothing keeps it alive."""
        queue = self._queue
        if queue.deleted or queue.delayed():
            return
        if self.has_expired and not queue.moving_count():
            self.has_expired = False
            queue.restart_idle_timer()
        exchange = queue.delayed_exchange
        if queue.consumers.all or (exchange is not None and exchange.bindings):
            self.is_unused = False
        if self.is_unused and not queue.ready() + queue.unacked + queue.moving_count():
            self.is_unused = False
            if exchange is None:
                queue.vhost.delete_unused_queue(queue)
            else:
                queue.vhost.removals.remove(exchange)
        if not self.has_expired and not self.is_unused:
            queue.keep_alive = None
