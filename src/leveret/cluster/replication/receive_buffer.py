"""Holds back a leader's entries while this node's disk is far behind.

A message that many queues share is small on the link, and large once each queue has stored it.
The link is still read meanwhile, since it also carries the acks for the queues that are led here.
"""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from leveret.cluster.replication.protocol.messages import ReplicationMessage
from leveret.message.message import BodyFile
from leveret.runtime.future import next_turn
from leveret.storage.store import Store

# Takes a queue's id and a message for it, or None if this node had no room for the message.
Receive = Callable[[int, ReplicationMessage | None], None]

_BYTES_MAX = 128 << 20  # Twice what a leader leaves uncommitted.
_OVERHEAD_BYTES = 512
_MESSAGES_PER_TURN = 256
_RETRY_MS = 2


class _Buffered(NamedTuple):
    queue_id: int
    message: ReplicationMessage
    files: list[BodyFile]
    size: int


class ReceiveBuffer:
    """Passes one link's messages on in order, at the pace of the disk."""

    def __init__(self, store: Store, receive: Receive) -> None:
        self._store = store
        self._receive = receive
        self.messages: deque[_Buffered] = deque()
        self._bytes = 0

    def add(
        self, queue_id: int, message: ReplicationMessage, files: list[BodyFile], size: int
    ) -> None:
        """Keep a message and its body files, or report that there is no room for it."""
        size += _OVERHEAD_BYTES
        is_first = not self.messages
        if not is_first and self._bytes + size > _BYTES_MAX:
            self._receive(queue_id, None)
            return
        for file in files:
            self._store.bodies.retain(file)
        self.messages.append(_Buffered(queue_id, message, files, size))
        self._bytes += size
        if is_first:
            self._store.scheduler.spawn(self._drain())

    def clear(self) -> None:
        while self.messages:
            self._remove_first()

    async def _drain(self) -> None:
        count = 0
        while self.messages:
            if self._store.is_far_behind():
                await self._store.scheduler.sleep(_RETRY_MS)
            elif count == _MESSAGES_PER_TURN:
                count = 0
                await next_turn()
            else:
                count += 1
                self._receive(self.messages[0].queue_id, self.messages[0].message)
                self._remove_first()

    def _remove_first(self) -> None:
        first = self.messages.popleft()
        self._bytes -= first.size
        for file in first.files:
            self._store.bodies.release(file)
