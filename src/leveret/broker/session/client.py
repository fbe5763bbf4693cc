"""A user at work in a virtual host: a connection of any protocol, or a request to the HTTP API."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Final, TypeVar, final

from mypy_extensions import i64

from leveret.broker.access.permissions import READ, TopicPermission
from leveret.broker.access.users import User
from leveret.broker.definitions.declarations import locked_queue_error
from leveret.broker.endpoint import Endpoint
from leveret.broker.errors import RefusalError, ReplyCode, access_refused, describe
from leveret.broker.faults import stop_if_fatal
from leveret.broker.queue.consumers import Waitlist
from leveret.broker.queue.queue import Queue, QueueOwner
from leveret.broker.routing.exchange import Exchange
from leveret.runtime.future import Future, NotYetError, do_nothing, next_turn, wait_all

if TYPE_CHECKING:
    from leveret.broker.definitions.vhost import VirtualHost
    from leveret.broker.session.session import Session

_T = TypeVar("_T")
_DELETIONS_PER_TURN: Final = 256


def _ignore_reason(reason: str) -> None:
    pass


@final
class Client(QueueOwner):
    def __init__(self, vhost: VirtualHost, user: User) -> None:
        super().__init__()
        if not user.can_access_vhost(vhost.name):
            raise RefusalError(
                ReplyCode.NOT_ALLOWED,
                f"access to vhost '{vhost.name}' refused for user '{user.name}'",
            ).because("outside_vhost", name=vhost.name)
        if vhost.context.pause_reason is not None and not user.is_local_operator:
            raise RefusalError(ReplyCode.CONNECTION_FORCED, vhost.context.pause_reason)
        vhost.require_open()
        self.vhost = vhost
        self.user = user
        self.endpoint: Endpoint | None = None  # Only a connection has one.
        self.client_id: str | None = None  # For topic permissions, if its protocol has one.
        self._own_topic_permission: TopicPermission | None = None
        self.on_alarm: Callable[[], None] = do_nothing
        self._on_shut_down: Callable[[str], None] = _ignore_reason
        self._on_closed: Callable[[], None] = do_nothing
        self.has_published = False
        self.sessions: dict[Session, None] = {}
        self.transaction_bytes: i64 = 0
        self.consumer_count = 0
        self.writable = True  # Whether its socket should be given more deliveries.
        self.awaiting_socket = Waitlist()
        self.remote_buffered_bytes: i64 = 0  # Deliveries from other nodes that wait here for it.
        self._is_broken = False
        self._closed: Future | None = None

    def attach(
        self,
        endpoint: Endpoint,
        on_alarm: Callable[[], None],
        on_shut_down: Callable[[str], None],
        on_closed: Callable[[], None],
    ) -> None:
        """Make this client a connection. Only `Connections.add` calls this."""
        self.endpoint, self.on_alarm = endpoint, on_alarm
        self._on_shut_down, self._on_closed = on_shut_down, on_closed

    def queue(self, name: str) -> Queue:
        """Return the queue of that name, unless it is exclusive to another connection."""
        queue = self.vhost.queue(name)
        if queue.exclusive_owner not in (None, self) and not self.user.is_local_operator:
            raise locked_queue_error(queue)
        return queue

    def require_permission(self, right: str, kind: str, name: str) -> None:
        """Refuse unless the user has that right to the queue or exchange of that name."""
        self.vhost.require_open()
        if not name and kind == "exchange":
            name = "amq.default"
        if not self.user.has_permission(right, self.vhost.name, name):
            subject = describe(kind, name, self.vhost.name)
            refusal = access_refused(f"access to {subject} refused for user '{self.user.name}'")
            raise refusal.because("access_refused", right=right, kind=kind, name=name)

    def topic_permission(self, exchange: Exchange) -> TopicPermission | None:
        """With none, every routing key is allowed."""
        if exchange.routing_type != "topic":
            return None
        permission = self.user.topic_permissions.get((self.vhost.name, exchange.name))
        if permission is None or self.client_id is None:
            return permission
        own = self._own_topic_permission
        if own is None or own.record is not permission.record:
            own = self._own_topic_permission = permission.for_client(self.client_id)
        return own

    def require_topic_permission(self, right: str, exchange: Exchange, key: str) -> None:
        permission = self.topic_permission(exchange)
        if permission is not None and not permission.allows(right, key):
            raise access_refused(
                f"access to topic '{key}' in {exchange.description} refused for user"
                f" '{self.user.name}'"
            ).because("access_refused", right=right, kind="topic", name=key)

    def recheck_consumers(self) -> None:
        """End the sessions that consume what the user may no longer read."""
        for session in list(self.sessions):
            try:
                for subscription in session.subscriptions.values():
                    if subscription.queue.name not in self.vhost.reply_queues:
                        self.require_permission(READ, "queue", subscription.queue.name)
            except RefusalError as refusal:
                self.call_protocol(partial(session.sink.fail, refusal))

    async def retry(self, call: Callable[[], _T]) -> _T:
        """Make a call again for as long as it raises `NotYetError`."""
        while True:
            try:
                return call()
            except NotYetError as delay:
                pending = delay.pending
            await (next_turn() if pending.done else pending.wait())

    def is_open(self) -> bool:
        return self._closed is None

    def set_writable(self, writable: bool) -> None:
        self.writable = writable and self._closed is None and not self._is_broken
        if self.writable:
            self.awaiting_socket.release()

    def call_protocol(self, call: Callable[[], object]) -> None:
        """Call into its protocol, which may be a plugin's, from within a turn."""
        try:
            call()
        except BaseException as error:
            self.on_protocol_error(error)

    def on_protocol_error(self, error: BaseException) -> None:
        """End this client, since its protocol has raised. A fatal error is raised again."""
        if stop_if_fatal(self.vhost.context.scheduler, error):
            raise error
        self.writable = False
        if not self._is_broken:
            self._is_broken = True
            broker = self.vhost.context
            frames = "".join(traceback.format_tb(error.__traceback__))
            broker.connection_log.warning(
                "A fault in its protocol ended a client of %r. Traceback:\n%s%s",
                self.user.name,
                frames,
                type(error).__name__,
            )
            broker.scheduler.spawn(self._end_broken())

    def shut_down(self, reason: str) -> None:
        """Have its protocol close the connection, and tell the peer why."""
        self.call_protocol(partial(self._on_shut_down, reason))

    def close(self) -> Future:
        """Done when its messages are back in their queues, and its exclusive queues are gone."""
        if self._closed is None:
            self.writable = False
            self._closed = self.vhost.context.scheduler.spawn(self._close())
        return self._closed

    async def _end_broken(self) -> None:
        await next_turn()  # A queue may be in the middle of delivering to it.
        self.shut_down("a fault in its protocol; see the broker's log")
        await self.close()
        await next_turn()  # For its last words to leave.
        if self.endpoint is not None and self.endpoint.abort is not None:
            self.endpoint.abort()

    async def _close(self) -> None:
        await wait_all([session.close() for session in list(self.sessions)])
        deletions: list[Future | None] = []
        for count, queue in enumerate(list(self.exclusive_queues), 1):
            if not queue.deleted:
                deletions.append(self.vhost.delete_queue(queue))
            if count % _DELETIONS_PER_TURN == 0:
                await next_turn()
        if not self.vhost.context.stopping:  # In a cluster, every node must have heard.
            await wait_all(deletions)
        self.on_alarm, self._on_shut_down = do_nothing, _ignore_reason
        on_closed, self._on_closed = self._on_closed, do_nothing
        on_closed()
