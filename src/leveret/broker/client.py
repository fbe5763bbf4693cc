"""One connection, whatever its protocol."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Final, final

from mypy_extensions import i64

from leveret.broker.access import User
from leveret.broker.consumers import Waitlist
from leveret.runtime.pending import Pending, do_nothing
from leveret.runtime.scheduler import Procedure

if TYPE_CHECKING:
    from leveret.broker.queue import Queue
    from leveret.broker.session import Session
    from leveret.broker.vhost import VirtualHost

_DELETIONS_PER_TURN: Final = 256


@final
class Client:
    def __init__(self, vhost: VirtualHost, user: User, alarm_changed: Callable[[], None]) -> None:
        self.vhost = vhost
        self.user = user
        self.alarm_changed = alarm_changed
        self.sessions: dict[Session, None] = {}
        self.exclusive_queues: dict[Queue, None] = {}
        self.transaction_bytes: i64 = 0
        self.writable = True  # Whether its socket should be given more deliveries.
        self.awaiting_socket = Waitlist()
        self._closed: Pending | None = None
        vhost.broker.clients[self] = None

    def set_writable(self, writable: bool) -> None:
        self.writable = writable and self._closed is None
        if self.writable:
            self.awaiting_socket.release()

    def close(self) -> Pending:
        """Done when its messages are back in their queues, and its exclusive queues are gone."""
        if self._closed is None:
            self.writable = False
            self._closed = self.vhost.broker.scheduler.spawn(self._close())
        return self._closed

    def _close(self) -> Procedure:
        yield from [session.close() for session in list(self.sessions)]
        for count, queue in enumerate(list(self.exclusive_queues), 1):
            if not queue.deleted:
                self.vhost.delete_queue(queue)
            if count % _DELETIONS_PER_TURN == 0:
                yield None
        del self.vhost.broker.clients[self]
        self.alarm_changed = do_nothing
