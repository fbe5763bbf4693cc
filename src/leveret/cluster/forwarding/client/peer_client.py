"""What this node has under way at one other: offers, questions and feeds."""

from __future__ import annotations

from typing import TYPE_CHECKING, Final, final

from mypy_extensions import i64

from leveret.broker.errors import RefusalError, ReplyCode
from leveret.cluster.forwarding import frames
from leveret.cluster.forwarding.frame_writer import FrameWriter
from leveret.message.message import Message
from leveret.message.table import MalformedError, to_text
from leveret.runtime.future import Future
from leveret.runtime.scheduler import NEVER, STORE, PhaseTask

if TYPE_CHECKING:
    from leveret.cluster.forwarding.client.publishes import Offers
    from leveret.cluster.forwarding.client.remote_consumer import PeerConsumer
    from leveret.cluster.forwarding.forwarding import Forwarding

QUEUE_CREDIT_BYTES: Final = 4 << 20
LINK_CREDIT_BYTES: Final = 32 << 20
# Many queues may have held the same messages for a leader, and each sends them anew.
_RESENT_BYTES_MAX: Final = 8 << 20


@final
class Question:
    def __init__(self, number: i64) -> None:
        self.number = number
        self.answered = Future()
        self.answered_at_ms: i64 = 0
        self.era: i64 = 0  # Of the queue that it is about, when it was asked.
        self.first: i64 = 0
        self.second: i64 = 0


@final
class Batch:
    """Offers to one queue, which are confirmed or refused together."""

    def __init__(self, number: i64, offers: Offers, key: i64, turn: i64) -> None:
        self.number = number
        self.offers = offers
        self.key = key  # By which the home knows the queue.
        self.turn = turn
        self.unanswered: i64 = 0
        self.accepted: i64 = 0
        self.cost: i64 = 0
        self.resent_bytes: i64 = 0
        self.failure: RefusalError | None = None
        self.committed = Future()


@final
class PeerClient:
    def __init__(self, traffic: Forwarding, node: str, sender: FrameWriter) -> None:
        self.traffic = traffic
        self.node = node
        self.sender = sender
        self.is_up = True
        clocks = traffic.broker.scheduler.peer_clocks
        self.takes_wall_times = not clocks.is_outdated(node)
        self._clock_ahead_ms = clocks.ahead_ms(node)
        self.peer_revision: i64 = 0
        self.cost: i64 = 0  # Of the offers that are not answered.
        self.feeds: dict[int, PeerConsumer] = {}
        self._recent_feed: PeerConsumer | None = None
        self._numbers: i64 = 0
        self._questions: dict[int, Question] = {}
        self._batches: dict[int, Batch] = {}
        self._eased: Future | None = None
        self._resent_bytes: i64 = 0
        self.room_to_resend = Future(True)
        self._unreported: list[PeerConsumer] = []
        self._reporting = PhaseTask(traffic.broker.scheduler, STORE, self._report)

    def new_number(self) -> i64:
        self._numbers += 1
        return self._numbers

    def ask(self, kind: i64, b: i64, c: i64, tail: bytes = b"") -> Question:
        question = Question(self.new_number())
        if self.is_up:
            self._questions[question.number] = question
            self.sender.send(kind, question.number, b, c, tail)
        else:
            self._conclude(question, self.loss())
        return question

    def open_batch(self, offers: Offers, key: i64) -> Batch:
        batch = Batch(self.new_number(), offers, key, self.sender.turn)
        self._batches[batch.number] = batch
        return batch

    def eased(self) -> Future:
        """Done when the link has credit again."""
        if self._eased is None:
            self._eased = Future()
        return self._eased

    def note_resent(self, batch: Batch, size: i64) -> None:
        batch.resent_bytes = size
        self._resent_bytes += size
        if self._resent_bytes > _RESENT_BYTES_MAX and self.room_to_resend.done:
            self.room_to_resend = Future()

    def loss(self) -> RefusalError:
        return RefusalError(ReplyCode.NOT_FOUND, f"the link to node '{self.node}' was lost")

    def deliver(self, number: i64, deadline_ms: i64, packed: i64, message: Message | None) -> None:
        feed = self._recent_feed
        if feed is None or feed.number != number:
            feed = self._recent_feed = self.feeds.get(number)
        if feed is not None:
            feed.remaining = packed >> 1
            if deadline_ms != NEVER:
                deadline_ms -= self._clock_ahead_ms
            feed.arrive(message, deadline_ms, packed & 1 != 0)

    def report_later(self, feed: PeerConsumer) -> None:
        """Have the feed tell its home, at the end of this turn, what its client was given."""
        self._unreported.append(feed)
        self._reporting.schedule()
        self.sender.output.begin()  # So that the link is written before the client's socket.

    def forget_feed(self, feed: PeerConsumer) -> None:
        self.feeds.pop(feed.number, None)
        self._recent_feed = None

    def receive(self, kind: i64, a: i64, b: i64, c: i64, tail: bytes) -> None:
        if kind == frames.REVOKE:
            if a in self.feeds:
                self.feeds[a].revoke()
        elif kind == frames.DELIVERED:
            self.traffic.delivered.note(a, b, c)
        elif kind == frames.ANSWER and a in self._batches:
            batch = self._batches[a]
            batch.unanswered -= b
            if c:
                batch.failure = RefusalError(ReplyCode(c), to_text(tail))
            else:
                batch.accepted += b
            if not batch.unanswered:
                self._close(batch)
        elif kind == frames.REPLY and a in self._questions:
            question = self._questions.pop(a)
            question.first, question.second = b, c
            self._conclude(question, None)
        elif kind == frames.REFUSAL and a in self._questions:
            self._conclude(self._questions.pop(a), RefusalError(ReplyCode(b), to_text(tail)))
        else:
            raise MalformedError(f"it sent an unexpected frame of kind {kind}")

    def end(self) -> None:
        """What was not answered may or may not have happened, and counts as failed."""
        self.is_up = False
        self._reporting.close()
        self._unreported = []
        for feed in list(self.feeds.values()):
            feed.lose()
        for batch in list(self._batches.values()):
            batch.failure = self.loss()
            self._close(batch)
        questions, self._questions = self._questions, {}
        for question in questions.values():
            self._conclude(question, self.loss())

    def _report(self) -> None:
        feeds, self._unreported = self._unreported, []
        for feed in feeds:
            feed.report_passed()

    def _conclude(self, question: Question, failure: RefusalError | None) -> None:
        question.answered_at_ms = self.traffic.broker.scheduler.now_ms
        question.answered.fail(failure)

    def _close(self, batch: Batch) -> None:
        del self._batches[batch.number]
        self.cost -= batch.cost
        self._resent_bytes -= batch.resent_bytes
        batch.offers.note_closed(batch, self.is_up)
        batch.committed.fail(batch.failure)
        if batch.resent_bytes and self._resent_bytes <= _RESENT_BYTES_MAX // 2:
            self.room_to_resend.resolve()
        eased = self._eased
        if eased is not None and self.cost <= LINK_CREDIT_BYTES // 2:
            self._eased = None
            eased.resolve()
