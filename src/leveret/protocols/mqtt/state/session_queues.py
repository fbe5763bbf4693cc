"""Watches the queues of sessions, and reports each one whose serving node may have changed."""

from collections.abc import Callable
from typing import Final, final

from leveret.broker.broker import Broker
from leveret.broker.queue.queue import Queue
from leveret.protocols.mqtt.codec.topics import SESSION_QUEUE_PREFIX

_REVIEWS_PER_TURN: Final = 256


@final
class _QueueSet:
    """A set of queues, with the XOR of their random ids."""

    def __init__(self) -> None:
        self._queues: set[Queue] = set()
        self.checksum = 0

    def update(self, queue: Queue, *, is_member: bool) -> None:
        if is_member != (queue in self._queues):
            self._queues ^= {queue}
            self.checksum ^= int(queue.id)


@final
class SessionQueues:
    """Knows which of the sessions' queues are replicated, and which of those this node serves.

    If the nodes' `served` checksums add up to `replicated`, no session is between two leaders.
    """

    def __init__(self, broker: Broker, review: Callable[[Queue], None]) -> None:
        self._broker = broker
        self._review = review
        self._changed: dict[Queue, None] = {}
        self.replicated = _QueueSet()
        self.served = _QueueSet()

    def start(self) -> None:
        self._broker.registry.placement.watchers.append(self._on_changed)
        for vhost in list(self._broker.vhosts.values()):
            for queue in list(vhost.queues.values()):
                if _is_of_session(queue):
                    self._review_now(queue)

    def _on_changed(self, queue: Queue) -> None:
        if _is_of_session(queue):
            if not self._changed:
                self._broker.scheduler.call_soon(self._review_changed)
            self._changed[queue] = None

    def _review_changed(self) -> None:
        changed, self._changed = self._changed, {}
        for count, queue in enumerate(changed):
            # A session that is lost must end its connection before the next leader delivers to it.
            if count < _REVIEWS_PER_TURN or not queue.is_local():
                self._review_now(queue)
            else:
                self._on_changed(queue)

    def _review_now(self, queue: Queue) -> None:
        if not queue.vhost.is_being_deleted() and not self._broker.stopping:
            self._review(queue)
        is_replicated = queue.is_replicated and not queue.deleted
        self.replicated.update(queue, is_member=is_replicated)
        self.served.update(queue, is_member=is_replicated and queue.is_local())


def _is_of_session(queue: Queue) -> bool:
    return queue.stored and queue.name.startswith(SESSION_QUEUE_PREFIX)
