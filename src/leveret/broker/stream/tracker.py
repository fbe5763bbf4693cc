"""Stores a consumer's offset as it acknowledges messages."""

from collections import OrderedDict
from typing import Final, final

from mypy_extensions import i64

from leveret.broker.errors import RefusalError
from leveret.broker.stream.state import StreamState
from leveret.runtime.future import Future
from leveret.runtime.scheduler import NEVER, STORE, PhaseTask, Timer

_RETRY_MS: Final = 1000


@final
class OffsetTracker:
    """Keeps the stored offset just below the lowest message that is not done with.

    A message is done with once it is skipped, acked, or rejected with no requeue. So whoever
    resumes from the stored offset misses nothing, in whatever order the acks have come.
    """

    def __init__(self, stream: StreamState, name: str, offset: i64) -> None:
        """Begin at `offset`, below which the stored offset must be already."""
        self._stream = stream
        self._name = name
        self._unacked: OrderedDict[int, None] = OrderedDict()
        self._requeued_from: i64 = NEVER
        self._read_until = offset
        self._sent_until = offset  # One above the offset that was last sent to the leader.
        self._storing = Future(done=True)
        self._task = PhaseTask(stream.queue.scheduler, STORE, self._store_unless_storing)
        self._retry = Timer(stream.queue.scheduler, self._task.schedule)
        self._finished: Future | None = None

    def on_delivered(self, offset: i64) -> None:
        self._unacked[offset] = None

    def on_read_until(self, offset: i64) -> None:
        """Note that each message before an offset has been delivered or skipped."""
        if offset > self._read_until:
            self._read_until = offset
            if not self._unacked:
                self._task.schedule()

    def on_settled(self, offset: i64, *, is_requeued: bool) -> None:
        self._unacked.pop(offset, None)
        if is_requeued:
            self._requeued_from = min(self._requeued_from, offset)
        if self._finished is not None and not self._unacked:
            self.store()  # At once, so that the client's next request finds it done.
        self._task.schedule()

    def finish(self) -> Future:
        """Stop, once every delivery is settled and the offset is stored. Return that moment."""
        if self._finished is None:
            self._finished = Future()
            self.store()
            self._task.schedule()
        return self._finished

    def store(self) -> Future:
        """Send the offset to the leader now, if it has changed. Return its commit."""
        until = min(self._read_until, self._requeued_from)
        if self._unacked:
            until = min(until, i64(next(iter(self._unacked))))
        if until != self._sent_until and self._stream.has_leader():
            self._sent_until = until
            self._storing = self._stream.leader.store_offset(self._name, until - 1)
            self._storing.then(self._task.schedule)
        return self._storing

    def _store_unless_storing(self) -> None:
        """Keep one store in flight, so that a busy consumer costs one for each commit."""
        failure = self._storing.error
        is_final = isinstance(failure, RefusalError) and failure.cause == "limit_reached"
        if failure is not None and self._stream.has_leader() and not is_final:
            self._storing, self._sent_until = Future(done=True), -1
            self._retry.set(self._stream.queue.scheduler.now_ms + _RETRY_MS)
            return
        if not self._storing.done or not self.store().done:
            return
        if self._finished is not None and not self._unacked and not self._finished.done:
            self._task.close()
            self._retry.close()
            self._finished.resolve()
