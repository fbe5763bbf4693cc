"""Keeps a replicated queue from dropping what a waiting consumer is about to get.

An unreplicated queue offers a new message to its consumers before a length limit or a TTL of 0
drops one. A replicated queue may deliver the message only once it is committed, so the drop waits
for that too.
"""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, Final, final

from mypy_extensions import i64

from leveret.runtime.future import Future
from leveret.runtime.scheduler import NEVER

if TYPE_CHECKING:
    from leveret.broker.queue.queue import Queue

SHORT_TTL_MS: Final = 100  # A message with a longer TTL expires on time, committed or not.


@final
class DeferredDrops:
    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._commits: deque[tuple[Future, int]] = deque()  # Each with the time it was awaited.
        self.since_ms: i64 = NEVER  # No deadline after this time counts as passed.

    def is_active(self) -> bool:
        return self.since_ms != NEVER

    def defer(self) -> None:
        """Drop nothing until all that the queue has now has been committed and offered."""
        commit, now_ms = self._queue.backlog.committed(), self._queue.scheduler.now_ms
        if not self._commits or self._commits[-1][0] is not commit:
            self._commits.append((commit, now_ms))
        self.since_ms = min(self.since_ms, now_ms)

    def note_offered(self, is_consumer_waiting: bool) -> None:
        """Note that the consumers have been offered every committed message."""
        commits = self._commits
        while commits and (commits[0][0].done or not is_consumer_waiting):
            commits.popleft()
        self.since_ms = commits[0][1] if commits else NEVER
        if self._queue.expiry is not None:
            self._queue.expiry.look_again_if_overdue()
