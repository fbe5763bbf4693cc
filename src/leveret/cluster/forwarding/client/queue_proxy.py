"""A queue that lives on another node."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Final, final

from mypy_extensions import i64

from leveret.broker.discards import NODE_DOWN
from leveret.broker.errors import RefusalError, ReplyCode, not_found
from leveret.broker.queue.queue import Queue
from leveret.broker.queue.receipt import Receipt
from leveret.broker.queue.remote import RemoteQueue
from leveret.broker.session.client import Client
from leveret.broker.session.session import Session
from leveret.broker.session.subscription import Subscription
from leveret.cluster.forwarding import frames
from leveret.cluster.forwarding.client.failover import Failover
from leveret.cluster.forwarding.client.peer_client import PeerClient, Question
from leveret.cluster.forwarding.client.publishes import Offers
from leveret.cluster.forwarding.client.remote_consumer import PeerConsumer
from leveret.message.message import Message
from leveret.message.table import decode_value, split_table
from leveret.runtime.future import Future, NotYetError

if TYPE_CHECKING:
    from leveret.cluster.forwarding.forwarding import Route

_COUNT_KEPT_MS: Final = 2000  # An older count is asked for again.


@final
class QueueProxy(RemoteQueue):
    def __init__(self, queue: Queue, route: Route) -> None:
        self._queue = queue
        self.route = route
        self.key: i64 = queue.id
        self.failover: Failover | None = None  # If it is replicated.
        self.feeds: dict[PeerConsumer, None] = {}
        self.offers = Offers(queue)
        # The feeds of `get`s, and of consumers that the home has not yet accepted.
        self._pulling: dict[Session, PeerConsumer] = {}
        self._opening: dict[Session, PeerConsumer] = {}

    def is_reachable(self) -> bool:
        return self.route.ingress is not None or self.fails_over()

    def fails_over(self) -> bool:
        """Whether another node may take the place of a home that is lost."""
        return (
            self.failover is not None and self.failover.is_worth_waiting and not self._queue.deleted
        )

    def require_ingress(self) -> PeerClient:
        ingress = self._find_ingress()
        if ingress is None:
            raise not_found(
                f"home node '{self._queue.owner_node}' of {self._queue.description()} is down or"
                " inaccessible"
            ).because("node_down", node=self._queue.owner_node)
        return ingress

    def forward(self, message: Message, receipt: Receipt) -> None:
        ingress = self.route.ingress
        if self.failover is not None and self.is_reachable():
            self.failover.forward(message, receipt)
            return
        if ingress is None:
            receipt.refused = True
            self._queue.discards().count(NODE_DOWN)
            return
        self.offers.forward(ingress, self.key, message, receipt)

    def detach(self) -> None:
        """Its leader is lost. What was delivered will be again, and consumers wait for the next."""
        if self.failover is not None:
            self.failover.note_detached()
        self._queue.main_subqueue.requeue_all()
        for feed in list(self.feeds):
            feed.close()
        for consumer in list(self._queue.consumers.all):
            if isinstance(consumer, Subscription) and ends_at_failover(consumer):
                self._queue.consumers.remove(consumer)
                consumer.revoke()

    def subscribe_again(self, ingress: PeerClient) -> None:
        for consumer in self._queue.consumers.all:
            assert isinstance(consumer, Subscription)
            if consumer.remote_consumer is None or consumer.remote_consumer.ended:
                feed = consumer.remote_consumer = self._ask_to_consume(ingress, consumer)
                assert feed.question is not None
                feed.question.answered.then(partial(self._resume, feed, consumer))

    def count(self, client: Client) -> tuple[int, int]:
        answer = self._ask(client, (frames.COUNT, self._queue.id), frames.COUNT, 0)
        return answer.first, answer.second

    def purge(self, client: Client) -> int:
        return self._ask(client, (frames.PURGE, self._queue.id), frames.PURGE, 0).first

    def delete(self, client: Client, if_unused: bool, if_empty: bool) -> int:
        conditions = frames.IF_UNUSED * if_unused + frames.IF_EMPTY * if_empty
        key, failover = (frames.DELETE, self._queue.name), self.failover
        if failover is not None and not conditions and self._find_ingress() is None:
            question = failover.delete_without_leader()
            client.note_asked(key, question, question.answered)
            raise NotYetError(question.answered)
        conditions += frames.IS_REPLICATED * self._queue.is_replicated
        return self._ask(client, key, frames.DELETE, conditions).first

    def add_consumer(self, subscription: Subscription) -> None:
        session = subscription.session
        feed = self._opening.get(session)
        if feed is None:
            feed = self._ask_to_consume(self.require_ingress(), subscription)
            self._opening[session] = feed
        try:
            feed.take_answer()
        except RefusalError as refusal:
            feed.close()
            self._try_again_if_moved(refusal, True)
            raise
        del self._opening[session]
        self._queue.consumers.add(subscription)
        feed.begin(subscription)

    def remove_consumer(self, subscription: Subscription) -> Future:
        feed = subscription.remote_consumer
        self._queue.consumers.remove(subscription)
        return feed.cancel() if isinstance(feed, PeerConsumer) else Future(True)

    def get(self, puller: Subscription) -> bool:
        feed = self._pulling.get(puller.session)
        if feed is None:
            ingress = self.require_ingress()
            feed = PeerConsumer(self, ingress, puller.session, ingress.new_number())
            self._pulling[puller.session] = feed
        try:
            return feed.pull(puller)
        except RefusalError as refusal:
            self._try_again_if_moved(refusal, True)
            raise

    def forget_feed(self, feed: PeerConsumer) -> None:
        del self.feeds[feed]
        for feeds in (self._pulling, self._opening):
            if feeds.get(feed.session) is feed:
                del feeds[feed.session]

    def update(self, work_max: i64) -> i64:
        work: i64 = 0
        while work < work_max:
            consumer = self._queue.consumers.next_with_credit()
            if consumer is None:
                return work
            assert isinstance(consumer, Subscription)
            assert consumer.ring is not None
            feed = consumer.remote_consumer
            consumer.ring.remove(consumer)  # Until it is resumed.
            work += 1 + (feed.pass_on() if isinstance(feed, PeerConsumer) else i64(0))
        self._queue.mark_changed()
        return work

    def _find_ingress(self) -> PeerClient | None:
        """Raises `NotYetError` while a leader may soon be found."""
        if self.failover is not None and self.is_reachable():
            return self.failover.require_leader()
        return self.route.ingress

    def _ask_to_consume(self, ingress: PeerClient, consumer: Subscription) -> PeerConsumer:
        flags = frames.IS_EXCLUSIVE if consumer.exclusive else 0
        if consumer.unacked:
            flags |= frames.IS_AT_WORK
        question = ingress.ask(frames.CONSUME, self.key, flags, consumer.arguments)
        feed = PeerConsumer(self, ingress, consumer.session, question.number)
        feed.question = question
        return feed

    def _resume(self, feed: PeerConsumer, consumer: Subscription) -> None:
        if feed.ended:
            return
        try:
            feed.take_answer()
        except RefusalError as refusal:
            feed.close()
            if refusal.code == ReplyCode.NOT_FOUND and self.fails_over():
                self.detach()
            elif consumer in self._queue.consumers.all:
                self._queue.consumers.remove(consumer)
                consumer.revoke()
        else:
            feed.begin(consumer)

    def _try_again_if_moved(self, refusal: RefusalError, is_news: bool) -> None:
        if refusal.code == ReplyCode.NOT_FOUND and self.fails_over():
            if is_news:
                self.detach()
            raise NotYetError(self._queue.scheduler.sleep(1))

    def _ask(self, client: Client, key: object, kind: i64, detail: i64) -> Question:
        answer = client.take_answered(key)
        stale_ms = self._queue.scheduler.now_ms - _COUNT_KEPT_MS
        if isinstance(answer, Question) and (
            kind != frames.COUNT or answer.answered_at_ms >= stale_ms
        ):
            failure = answer.answered.error
            if isinstance(failure, RefusalError):
                self._try_again_if_moved(
                    failure, answer.era == i64(self._queue.main_subqueue.generation)
                )
                raise failure
            return answer
        question = self.require_ingress().ask(kind, self.key, detail)
        question.era = i64(self._queue.main_subqueue.generation)
        client.note_asked(key, question, question.answered)
        raise NotYetError(question.answered)


def ends_at_failover(consumer: Subscription) -> bool:
    value = split_table(consumer.arguments).get("x-cancel-on-ha-failover")
    return value is not None and decode_value(value) is True
