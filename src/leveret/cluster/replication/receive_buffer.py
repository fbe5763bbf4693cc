"""Holds back a leader's changes while this node's disk is far behind.

A message that many queues share is small on the link, and large once each queue has stored it.
The link is still read meanwhile, since it also carries the acks for the queues that are led here.
"""

from collections import deque
from collections.abc import Callable

from leveret.cluster.replication.protocol.messages import Message
from leveret.message.message import BodyFile
from leveret.runtime.scheduler import Procedure
from leveret.storage.store import Store

# Given the id of a queue and a message, or None if this node had no room for it.
Receive = Callable[[int, Message | None], None]

_WAITING_BYTES_MAX = 128 << 20  # Twice what a leader leaves uncommitted.
_OVERHEAD_BYTES = 512
_MESSAGES_PER_TURN = 256
_RETRY_MS = 2


class ReceiveBuffer:
    def __init__(self, store: Store, receive: Receive) -> None:
        self._store = store
        self._receive = receive
        self.waiting: deque[tuple[int, Message, list[BodyFile], int]] = deque()
        self._bytes = 0

    def hold(self, queue_id: int, message: Message, files: list[BodyFile], size: int) -> None:
        size += _OVERHEAD_BYTES
        is_first = not self.waiting
        if not is_first and self._bytes + size > _WAITING_BYTES_MAX:
            self._receive(queue_id, None)
            return
        for file in files:
            self._store.bodies.retain(file)
        self.waiting.append((queue_id, message, files, size))
        self._bytes += size
        if is_first:
            self._store.scheduler.spawn(self._pass_on())

    def discard(self) -> None:
        while self.waiting:
            self._drop_first()

    def _pass_on(self) -> Procedure:
        passed = 0
        while self.waiting:
            if self._store.is_far_behind():
                yield self._store.scheduler.sleep(_RETRY_MS)
            elif passed == _MESSAGES_PER_TURN:
                passed = 0
                yield None
            else:
                passed += 1
                self._receive(*self.waiting[0][:2])
                self._drop_first()

    def _drop_first(self) -> None:
        _, _, files, size = self.waiting.popleft()
        self._bytes -= size
        for file in files:
            self._store.bodies.release(file)
