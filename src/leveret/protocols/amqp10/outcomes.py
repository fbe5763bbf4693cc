"""Settles the deliveries of one publishing link, in ranges, each once its queues have it."""

from functools import partial
from typing import final

from mypy_extensions import i64

from leveret.broker.errors import ReplyCode, as_refusal
from leveret.broker.queue.queue import Queue
from leveret.protocols.amqp10.link import LinkSession
from leveret.protocols.amqp10.performatives import Rejected, encode
from leveret.protocols.amqp10.rejections import queue_refusal
from leveret.protocols.amqp10.transfers import ACCEPTED_STATE, write_disposition
from leveret.runtime.future import Future
from leveret.runtime.scheduler import STORE, PhaseTask


@final
class Outcomes:
    """Joins consecutive deliveries with the same state and commit into one disposition a turn."""

    def __init__(self, session: LinkSession) -> None:
        self._connection = session.connection
        self._core = session.core
        self._is_stopped = False
        self.waiting: i64 = 0  # The deliveries whose commits are not done.
        # The range that is being extended. It is empty if `_first` is `_next`.
        self._first: i64 = 0
        self._next: i64 = 0
        self._state = b""
        self._commit: Future | None = None
        self._settles = True
        self._queues: list[Queue] = []  # Of its first message, to name one if the commit fails.
        self._task = PhaseTask(session.connection.broker.scheduler, STORE, self._close_range)

    def add(
        self,
        delivery_id: i64,
        state: bytes,
        settles: bool,
        commit: Future | None,
        queues: list[Queue],
    ) -> None:
        """Give a delivery an encoded state once `commit` has succeeded, or else reject it."""
        if not (
            delivery_id == self._next
            and self._first != self._next
            and state is self._state
            and commit is self._commit
            and settles == self._settles
        ):
            self._close_range()
            self._first, self._state, self._commit = delivery_id, state, commit
            self._settles, self._queues = settles, queues
            self._task.schedule()
        self._next = delivery_id + 1  # Not wrapped, so no range spans the end of the numbers.

    def stop(self) -> None:
        """Send the outcomes that are due, and none later."""
        self._close_range()
        self._task.close()
        self._is_stopped = True
        self._core.unconfirmed -= self.waiting

    def _close_range(self) -> None:
        first, count, commit = self._first, self._next - self._first, self._commit
        if not count or self._is_stopped:
            return
        self._first = self._next
        self._core.counts.publish_confirm += count
        if commit is None:
            self._send(first, count, self._state, self._settles)
        else:
            self.waiting += count
            self._core.unconfirmed += count
            state, settles, queues = self._state, self._settles, self._queues
            commit.then(partial(self._on_commit, first, count, state, settles, commit, queues))

    def _on_commit(
        self,
        first: i64,
        count: i64,
        state: bytes,
        settles: bool,
        commit: Future,
        queues: list[Queue],
    ) -> None:
        if self._is_stopped:
            return
        self.waiting -= count
        self._core.unconfirmed -= count
        if commit.error is not None and state is ACCEPTED_STATE:
            reject = partial(self._reject, first, count, settles, commit.error, queues)
            self._connection.call_contained(reject)
        else:
            self._send(first, count, state, settles)

    def _reject(
        self, first: i64, count: i64, settles: bool, failure: Exception, queues: list[Queue]
    ) -> None:
        is_full = as_refusal(failure).code == ReplyCode.PRECONDITION_FAILED
        error = self._connection.error_for(queue_refusal(queues, is_full))
        self._send(first, count, encode(Rejected(error)), settles)

    def _send(self, first: i64, count: i64, state: bytes, settles: bool) -> None:
        out = self._connection.output.begin()
        write_disposition(out, self._core.number, True, first, first + count - 1, settles, state)
        if state is ACCEPTED_STATE:
            self._core.counts.confirm += count
