"""A queue that lives on another node."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Final, final

from mypy_extensions import i64

from leveret.broker.client import Client
from leveret.broker.discards import NODE_DOWN
from leveret.broker.errors import RefusalError, not_found
from leveret.broker.queue import Queue
from leveret.broker.queue_options import DROP_HEAD
from leveret.broker.receipt import Receipt
from leveret.broker.remote import Remote
from leveret.broker.session import Session
from leveret.broker.subscription import Subscription
from leveret.cluster.traffic import frames
from leveret.cluster.traffic.feed import RemoteFeed
from leveret.cluster.traffic.ingress import LINE_CREDIT_BYTES, Batch, Ingress, Question
from leveret.cluster.traffic.sender import cost_of
from leveret.message.message import Message
from leveret.runtime.pending import NotYetError, Pending

if TYPE_CHECKING:
    from leveret.cluster.traffic.traffic import Peer

_QUEUE_CREDIT_BYTES: Final = 4 << 20
_ANSWER_KEPT_MS: Final = 2000  # After this, its asker is taken to have gone.


def take_answer(client: Client, key: object) -> Question | None:
    """The answer to what the client asked before it was told to wait. Raises if that failed."""
    asked: list[Any] = client.asked.get(key, [])
    now_ms = client.vhost.broker.scheduler.now_ms
    for question in [question for question in asked if question.answered.done]:
        asked.remove(question)
        if not asked:
            del client.asked[key]
        if now_ms - question.answered_at_ms <= _ANSWER_KEPT_MS:
            if question.answered.failure is not None:
                raise question.answered.failure
            assert isinstance(question, Question)
            return question
    return None


@final
class Proxy(Remote):
    def __init__(self, queue: Queue, peer: Peer) -> None:
        self._queue = queue
        self._peer = peer
        self._batch: Batch | None = None
        self._cost: i64 = 0  # Of the offers that are not answered.
        self._eased: Pending | None = None
        # The feeds of `get`s, and of consumers that the home has not yet accepted.
        self._pulling: dict[Session, RemoteFeed] = {}
        self._opening: dict[Session, RemoteFeed] = {}

    def is_reachable(self) -> bool:
        return self._peer.ingress is not None

    def require_ingress(self) -> Ingress:
        ingress = self._peer.ingress
        if ingress is None:
            raise not_found(
                f"home node '{self._queue.home}' of {self._queue.description()} is down or"
                " inaccessible"
            )
        return ingress

    def forward(self, message: Message, receipt: Receipt) -> None:
        ingress, queue = self._peer.ingress, self._queue
        if ingress is None:
            receipt.refused = True
            queue.discards().count(NODE_DOWN)
            return
        batch = self._batch
        if batch is None or batch.turn != ingress.sender.turn:
            batch = self._batch = ingress.open_batch(self)
        if receipt.wants_commit:
            receipt.add_commit(batch.committed)
            if self._may_refuse():
                self._batch = None  # So that it has an answer of its own.
        cost = cost_of(message)
        batch.unanswered += 1
        batch.cost += cost
        self._cost += cost
        ingress.cost += cost
        flags = self._flags_of(receipt)
        ingress.sender.send_message(frames.OFFER, queue.id, batch.number, flags, message, None)
        if self._cost > _QUEUE_CREDIT_BYTES:
            if self._eased is None:
                self._eased = Pending()
            receipt.pause = self._eased
        elif ingress.cost > LINE_CREDIT_BYTES:
            receipt.pause = ingress.eased()

    def note_closed(self, batch: Batch, is_answered: bool) -> None:
        if batch is self._batch:
            self._batch = None
        if not is_answered:
            self._queue.discards().count(NODE_DOWN, batch.unanswered)
        self._cost -= batch.cost
        eased = self._eased
        if eased is not None and self._cost <= _QUEUE_CREDIT_BYTES // 2:
            self._eased = None
            eased.resolve()

    def count(self, client: Client) -> tuple[int, int]:
        answer = self._ask(client, (frames.COUNT, self._queue.id), frames.COUNT, 0)
        return answer.first, answer.second

    def purge(self, client: Client) -> int:
        return self._ask(client, (frames.PURGE, self._queue.id), frames.PURGE, 0).first

    def delete(self, client: Client, if_unused: bool, if_empty: bool) -> int:
        conditions = frames.IF_UNUSED * if_unused + frames.IF_EMPTY * if_empty
        return self._ask(client, (frames.DELETE, self._queue.name), frames.DELETE, conditions).first

    def add_consumer(self, subscription: Subscription) -> None:
        session = subscription.session
        feed = self._opening.get(session)
        if feed is None:
            ingress = self.require_ingress()
            question = ingress.ask(
                frames.CONSUME, self._queue.id, int(subscription.exclusive), subscription.arguments
            )
            feed = self._opening[session] = RemoteFeed(self, ingress, session, question.number)
            feed.question = question
        try:
            feed.take_answer()
        except RefusalError:
            feed.close()
            raise
        del self._opening[session]
        self._queue.consumers.add(subscription)
        feed.begin(subscription)

    def remove_consumer(self, subscription: Subscription) -> Pending:
        feed = subscription.feed
        assert isinstance(feed, RemoteFeed)
        self._queue.consumers.remove(subscription)
        return feed.cancel()

    def get(self, puller: Subscription) -> bool:
        feed = self._pulling.get(puller.session)
        if feed is None:
            ingress = self.require_ingress()
            feed = RemoteFeed(self, ingress, puller.session, ingress.new_number())
            self._pulling[puller.session] = feed
        return feed.pull(puller, self._queue.id)

    def forget_feed(self, feed: RemoteFeed) -> None:
        for feeds in (self._pulling, self._opening):
            if feeds.get(feed.session) is feed:
                del feeds[feed.session]

    def update(self, work_max: i64) -> i64:
        work: i64 = 0
        while work < work_max:
            consumer = self._queue.consumers.next_with_room()
            if consumer is None:
                return work
            assert isinstance(consumer, Subscription)
            assert consumer.ring is not None
            assert isinstance(consumer.feed, RemoteFeed)
            consumer.ring.remove(consumer)  # Until it is resumed.
            work += 1 + consumer.feed.pass_on()
        self._queue.mark_changed()
        return work

    def _may_refuse(self) -> bool:
        options = self._queue.options
        is_limited = options.length_max is not None or options.bytes_max is not None
        return is_limited and options.overflow != DROP_HEAD

    def _flags_of(self, receipt: Receipt) -> i64:
        flags: i64 = 0
        if receipt.wants_commit:
            flags |= frames.WANTS_COMMIT
        if receipt.is_move:
            flags |= frames.IS_MOVE
        if receipt.is_owed:
            flags |= frames.IS_OWED
        if receipt.due_ms:
            wait_ms = max(receipt.due_ms - self._queue.scheduler.now_ms, i64(0))
            flags |= frames.HAS_WAIT | (wait_ms << frames.LOW_BITS)
        return flags

    def _ask(self, client: Client, key: object, kind: i64, detail: i64) -> Question:
        answer = take_answer(client, key)
        if answer is not None:
            return answer
        question = self.require_ingress().ask(kind, self._queue.id, detail)
        client.asked.setdefault(key, []).append(question)
        raise NotYetError(question.answered)
