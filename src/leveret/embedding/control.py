"""Lets a test inspect an embedded broker, advance its clock and cause failures."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

from leveret.broker.definitions.vhost import VirtualHost
from leveret.broker.faults import call_guarded
from leveret.broker.inspection.browse import BYTES_MAX, Browse, BrowsedMessage
from leveret.broker.queue.queue import Queue
from leveret.broker.records import PermissionRecord
from leveret.embedding.broker import Broker
from leveret.embedding.clock import advance, wait_until_idle
from leveret.plugin import Message
from leveret.server.node import Node

_ADVANCE_SECONDS_MAX = 100 * 365 * 86_400

_T = TypeVar("_T")


@dataclass(frozen=True)
class QueueState:
    """The numbers of a queue's messages and consumers."""

    ready: int
    unacked: int
    consumers: int
    delayed: int = 0  # Waiting for their time, or for a retry.


@dataclass(frozen=True)
class QueuedMessage:
    """A message that is in a queue."""

    body: bytes
    exchange: str
    routing_key: str
    headers: dict[str, Any]
    properties: dict[str, Any]
    redelivered: bool


class BrokerControl:
    """Controls one virtual host of a broker that runs on its own thread.

    Each call blocks until it has had its effect. It also takes effect after whatever clients have
    sent before it, confirmed or not.
    """

    def __init__(self, broker: Broker, vhost: str | None = None) -> None:
        """Create the virtual host if it is missing, with all rights for the default user."""
        self._instance = broker._running_instance()
        if broker._thread is None:
            raise RuntimeError("BrokerControl needs a Broker that was started by a plain 'with'")
        self._broker = broker
        self._thread = broker._thread
        self.vhost = self._instance.settings.default_vhost if vhost is None else vhost
        self.reaches_beyond_vhost = False  # Whether other tests may find the broker changed.
        self._run_in_broker(self._open_vhost)

    @property
    def url(self) -> str:
        return self._broker.url_for(self.vhost)

    @property
    def http_url(self) -> str:
        self.reaches_beyond_vhost = True
        return self._broker.http_url

    @property
    def ports(self) -> dict[str, int]:
        self.reaches_beyond_vhost = True
        return self._broker.ports

    def queues(self) -> dict[str, QueueState]:
        return self._run_in_broker(
            lambda node: {name: _state(queue) for name, queue in self._vhost(node).queues.items()}
        )

    def queue(self, name: str) -> QueueState:
        return self._run_in_broker(lambda node: _state(self._queue(node, name)))

    def messages(self, queue: str, count: int = 1000) -> list[QueuedMessage]:
        """Return the first ready messages in delivery order, up to 32 MiB. None is consumed."""
        return self._browse(lambda node: self._queue(node, queue), count, delayed=False)

    def delayed(
        self, queue: str = "", *, exchange: str = "", count: int = 1000
    ) -> list[QueuedMessage]:
        """Return the delayed messages of a queue or a delayed exchange, the soonest first."""

        def find_queue(node: Node) -> Queue:
            if not exchange:
                return self._queue(node, queue)
            found = self._vhost(node).exchanges.get(exchange)
            if found is None or found.delay_queue is None:
                raise LookupError(f"there is no delayed exchange {exchange!r}")
            return found.delay_queue

        return self._browse(find_queue, count, delayed=True)

    def advance_clock(self, seconds: float | timedelta) -> None:
        """Advance the clock, and return once all that fell due has happened.

        Heartbeats keep to real time.
        """
        seconds = seconds.total_seconds() if isinstance(seconds, timedelta) else seconds
        if not 0 <= seconds <= _ADVANCE_SECONDS_MAX:
            raise ValueError(f"the clock goes forward by at most 100 years, not by {seconds} s")
        self.reaches_beyond_vhost = True
        self._thread.call(advance(self._instance.node(), math.ceil(seconds * 1000)))

    def drop_connections(self) -> int:
        """Abort the virtual host's connections as a failed network would, and count them."""
        return self._run_in_broker(self._drop_connections)

    def block_publishers(self) -> None:
        """Block publishers in the whole broker, as a memory alarm does."""
        self._run_in_broker(lambda node: node.broker.flow_control.set_low_on_memory(True))

    def unblock_publishers(self) -> None:
        self._run_in_broker(lambda node: node.broker.flow_control.set_low_on_memory(False))

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        """Stop the broker for the block.

        It then returns on the same ports, with its durable data.
        """
        self._thread.call(wait_until_idle(self._instance.node()))
        self._thread.call(self._instance.stop())
        try:
            yield
        finally:
            self._thread.call(self._instance.start())

    def restart(self) -> None:
        with self.stopped():
            pass

    def delete_vhost(self) -> None:
        """Delete the virtual host with all that is in it, and drop its connections."""

        def delete(node: Node) -> None:
            if self.vhost in node.broker.vhosts:
                self._drop_connections(node)
                node.broker.delete_definition(self._vhost(node).record)

        self._run_in_broker(delete)

    def _run_in_broker(self, action: Callable[[Node], _T]) -> _T:
        node = self._instance.node()

        async def run() -> _T:
            await wait_until_idle(node)
            node.host.scheduler.read_clock()
            result = call_guarded(node.host.scheduler, partial(action, node))
            await wait_until_idle(node)
            return result

        return self._thread.call(run())

    def _browse(
        self, find_queue: Callable[[Node], Queue], count: int, *, delayed: bool
    ) -> list[QueuedMessage]:
        browse = self._run_in_broker(
            lambda node: Browse(find_queue(node), 0, count, BYTES_MAX, delayed)
        )
        self._thread.call(self._instance.node().host.wait(browse.done))
        if browse.damage is not None:
            raise browse.damage
        return [_queued(found_message) for found_message in browse.found]

    def _open_vhost(self, node: Node) -> None:
        broker, user = node.broker, self._instance.settings.default_user
        if self.vhost not in broker.vhosts:
            broker.put_definition(broker.new_vhost_record(self.vhost))
            if user in broker.users.by_name:
                broker.put_definition(PermissionRecord(0, user, self.vhost, ".*", ".*", ".*"))

    def _vhost(self, node: Node) -> VirtualHost:
        return node.broker.vhosts[self.vhost]

    def _queue(self, node: Node, name: str) -> Queue:
        queues = self._vhost(node).queues
        if name not in queues:
            raise LookupError(f"there is no queue {name!r}, only {sorted(queues)[:20]}")
        return queues[name]

    def _drop_connections(self, node: Node) -> int:
        endpoints = {
            id(client.endpoint) for client in node.broker.connections.of_vhost(self._vhost(node))
        }
        sockets = [socket for socket in node.sockets.open if id(socket.endpoint) in endpoints]
        for socket in sockets:
            socket.abort()
        return len(sockets)


def _queued(found_message: BrowsedMessage) -> QueuedMessage:
    view, body = Message(found_message.message), found_message.message.body
    return QueuedMessage(
        body,
        view.exchange,
        view.routing_key,
        view.headers,
        view.properties,
        found_message.redelivered,
    )


def _state(queue: Queue) -> QueueState:
    return QueueState(queue.ready(), queue.unacked, len(queue.consumers.all), queue.delayed())
