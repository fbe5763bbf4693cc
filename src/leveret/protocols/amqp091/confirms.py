"""Sends a channel's publisher confirms, in the order of its publishes and batched per turn."""

from collections import deque
from typing import final

from librt.strings import write_i64_be, write_u32_be
from mypy_extensions import i64, u8, u32

from leveret.broker.queue.publishing import PublishOutcome
from leveret.broker.session.session import Session
from leveret.protocols.amqp091.frames import METHOD, begin_frame, end_frame
from leveret.protocols.amqp091.methods import ACK_ID, NACK_ID
from leveret.protocols.common.output_buffer import OutputBuffer
from leveret.runtime.future import Future
from leveret.runtime.scheduler import STORE, PhaseTask, Scheduler


@final
class _PublishRange:
    """Consecutive publishes that wait for the same commit."""

    def __init__(self, first: i64, commit: Future) -> None:
        self.first = first
        self.last = first
        self.commit = commit


@final
class Confirms:
    """Numbers a channel's publishes, and acks or nacks each one once its outcome is known."""

    def __init__(self, scheduler: Scheduler, output: OutputBuffer, session: Session) -> None:
        self._output = output
        self._session = session
        self._published: i64 = 0  # The last sequence number given out.
        self._answered: i64 = 0  # The last one acked or nacked.
        self._ranges: deque[_PublishRange] = deque()
        self._newest: _PublishRange | None = None
        self._refused: deque[int] = deque()
        self._task = PhaseTask(scheduler, STORE, self.flush)

    def add(self, outcome: PublishOutcome) -> None:
        """Give the latest publish its sequence number, and arrange for its confirm."""
        self._published += 1
        self._session.unconfirmed += 1
        self._session.counts.publish_confirm += 1
        if outcome.refused:
            self._refused.append(self._published)
        commit, newest = outcome.commit, self._newest
        if commit is None or commit.done:
            self._task.schedule()
            if commit is None:
                return
        elif newest is None or newest.commit is not commit:
            commit.then(self._task.schedule)
        elif newest.last + 1 == self._published:
            newest.last += 1
            return
        self._newest = _PublishRange(self._published, commit)
        self._ranges.append(self._newest)

    def flush(self) -> None:
        """Confirm every publish up to the first whose commit is not done."""
        while self._ranges and self._ranges[0].commit.done:
            publishes = self._ranges.popleft()
            if publishes.commit.error is not None:
                self._answer_through(publishes.first - 1)
                self._answer(NACK_ID, publishes.last)
        self._answer_through(self._ranges[0].first - 1 if self._ranges else self._published)

    def stop(self) -> None:
        """Send the confirms that are due, and none later."""
        self.flush()
        self._task.close()

    def _answer_through(self, through: i64) -> None:
        """Ack the publishes up to that sequence number, and nack the refused ones among them."""
        while self._refused and self._refused[0] <= through:
            refused: i64 = self._refused.popleft()
            self._answer(ACK_ID, refused - 1)
            self._answer(NACK_ID, refused)
        self._answer(ACK_ID, through)

    def _answer(self, method_id: i64, through: i64) -> None:
        """Send one ack or nack for all unanswered publishes up to that sequence number."""
        if through > self._answered:
            out = self._output.begin()
            begin_frame(out, METHOD, self._session.number, 13)
            write_u32_be(out, u32(method_id))
            write_i64_be(out, through)
            out.append(u8(1) if through > self._answered + 1 else u8(0))
            end_frame(out)
            self._session.unconfirmed -= through - self._answered
            if method_id == ACK_ID:
                self._session.counts.confirm += through - self._answered
            self._answered = through
