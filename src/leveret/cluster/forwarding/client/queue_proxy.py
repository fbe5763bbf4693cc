"""Stands in for a queue that another node owns, and carries each operation there."""

from collections.abc import Callable
from functools import partial
from typing import Final, final

from librt.strings import BytesWriter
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
from leveret.cluster.forwarding.client.address import QueueAddress, Route
from leveret.cluster.forwarding.client.credit import ClientLimits
from leveret.cluster.forwarding.client.failover import Failover
from leveret.cluster.forwarding.client.peer_client import PeerClient
from leveret.cluster.forwarding.client.publishes import Publishes
from leveret.cluster.forwarding.client.remote_consumer import PeerConsumer
from leveret.cluster.forwarding.handlers import Reply
from leveret.message.message import Message
from leveret.message.table import decode_value, split_table
from leveret.runtime.future import Future, NotYetError
from leveret.storage.bodies import BodyFiles

_COUNT_KEPT_MS: Final = 2000  # An older count is asked for again.


@final
class Asked:
    """A request whose answer a call looks for when it is made again."""

    def __init__(self, queue: Queue, request: Future[Reply]) -> None:
        self._scheduler = queue.scheduler
        self.request = request
        self.generation = queue.main_subqueue.generation
        self.answered = Future()
        self.answered_at_ms: i64 = 0
        request.then(self._on_answered)

    def _on_answered(self) -> None:
        self.answered_at_ms = self._scheduler.now_ms
        self.answered.resolve()


@final
class QueueProxy(RemoteQueue):
    """A remote queue. If it is replicated, its consumers and publishes follow its leader."""

    def __init__(
        self,
        queue: Queue,
        route: Route,
        limits: ClientLimits,
        bodies: BodyFiles,
        delete_leaderless: Callable[[Queue], Future],
    ) -> None:
        self._queue = queue
        self._limits = limits
        self._bodies = bodies
        self._delete_leaderless = delete_leaderless
        self.address = QueueAddress(queue, route)
        self._publishes = Publishes(self.address)
        self._failover: Failover | None = None  # Set if the queue is replicated.
        self._consumers: dict[PeerConsumer, None] = {}
        self._getters: dict[Session, PeerConsumer] = {}  # Those that serve a session's `get`s.
        self._opening: dict[Session, PeerConsumer] = {}

    # Where the queue is

    def is_reachable(self) -> bool:
        return self.address.route.peer is not None or self.address.can_fail_over()

    def require_owner(self) -> PeerClient:
        """Return the link to the queue's owner, or refuse with 404 if that is out of reach."""
        peer = self._find_owner()
        if peer is None:
            queue = self._queue
            raise not_found(
                f"home node '{queue.owner_node}' of {queue.description()} is down or inaccessible"
            ).because("node_down", node=queue.owner_node)
        return peer

    def follow(self, route: Route, epoch: int, *, has_successor: bool) -> None:
        """Use the leader at the end of a route from now on."""
        address = self.address
        if self._failover is None:
            # A queue that has just become replicated is still served where it was.
            leader = address.route.peer if self._consumers else None
            self._failover = Failover(
                address,
                self._publishes,
                self._limits,
                self._bodies,
                leader,
                on_leader_lost=self.on_leader_lost,
                on_leader_found=self._resubscribe,
            )
        address.is_replicated, address.has_successor = True, has_successor
        queue_key = self._queue.id + epoch
        if queue_key != address.queue_key or route is not address.route:
            address.queue_key, address.route = queue_key, route
            self.on_leader_lost()

    def on_leader_lost(self) -> None:
        """Make the consumers wait for the next leader, which redelivers what is unacknowledged."""
        if self._failover is not None:
            self._failover.forget_leader()
        self._queue.main_subqueue.requeue_all()  # Which makes acks of earlier deliveries stale.
        for consumer in list(self._consumers):
            consumer.close()
        for subscription in list(self._queue.consumers.all):
            if isinstance(subscription, Subscription) and _cancels_on_failover(subscription):
                self._revoke(subscription)

    def publish_held_locally(self) -> None:
        """Publish what was held for a leader to the queue itself, which this node now leads."""
        if self._failover is not None:
            self._failover.publish_held_locally()
        self.close()

    def close(self) -> None:
        """Stop following the queue, which is deleted or is served here from now on."""
        failover, self._failover = self._failover, None
        self.address.has_successor = False
        if failover is not None:
            failover.close()

    def _find_owner(self) -> PeerClient | None:
        """Raises `NotYetError` while a leader may soon be found."""
        if self._failover is None or not self.is_reachable():
            return self.address.route.peer
        found = self._failover.wait_for_leader()
        if found is not None:
            raise NotYetError(found)
        return self._failover.leader()

    # Publishes and requests

    def forward(self, message: Message, receipt: Receipt) -> None:
        peer = self.address.route.peer
        if self._failover is not None and self.is_reachable():
            self._failover.publish(message, receipt)
        elif peer is not None:
            self._publishes.publish(peer, message, receipt)
        else:
            receipt.refused = True
            self._queue.discards().count(NODE_DOWN)

    def count(self, client: Client) -> tuple[int, int]:
        reply = self._ask(client, ("count", self._queue.id), frames.write_count)
        return reply.value, reply.consumer_count

    def purge(self, client: Client) -> int:
        return self._ask(client, ("purge", self._queue.id), frames.write_purge).value

    def delete(self, client: Client, if_unused: bool, if_empty: bool) -> int:
        key, queue = ("delete", self._queue.name), self._queue
        is_conditional = if_unused or if_empty
        if self._failover is not None and not is_conditional and self._find_owner() is None:
            asked = Asked(queue, queue.scheduler.spawn(_reply(self._delete_leaderless(queue))))
            client.note_asked(key, asked, asked.answered)
            raise NotYetError(asked.answered)
        write = partial(
            frames.write_delete,
            if_unused=if_unused,
            if_empty=if_empty,
            is_replicated=queue.is_replicated,
        )
        return self._ask(client, key, write).value

    def _try_again_if_moved(self, refusal: RefusalError, is_news: bool) -> None:
        if refusal.code == ReplyCode.NOT_FOUND and self.address.can_fail_over():
            if is_news:
                self.on_leader_lost()
            raise NotYetError(self._queue.scheduler.sleep(1))

    def _ask(
        self,
        client: Client,
        key: tuple[str, object],
        write: Callable[[BytesWriter, int, int], None],
    ) -> Reply:
        asked = client.take_answered(key)
        stale_ms = self._queue.scheduler.now_ms - _COUNT_KEPT_MS
        if isinstance(asked, Asked) and (key[0] != "count" or asked.answered_at_ms >= stale_ms):
            error = asked.request.error
            if isinstance(error, RefusalError):
                is_news = asked.generation == self._queue.main_subqueue.generation
                self._try_again_if_moved(error, is_news)
            return asked.request.result()
        peer = self.require_owner()
        request_id = peer.new_id()
        write(peer.writer.begin(), request_id, self.address.queue_key)
        asked = Asked(self._queue, peer.reply_to(request_id))
        client.note_asked(key, asked, asked.answered)
        raise NotYetError(asked.answered)

    # Consumers

    def add_consumer(self, subscription: Subscription) -> None:
        session = subscription.session
        consumer = self._opening.get(session)
        if consumer is None:
            consumer = self._opening[session] = self._new_consumer(self.require_owner(), session)
            consumer.request_consume(subscription)
        try:
            consumer.take_reply()
        except RefusalError as refusal:
            consumer.close()
            self._try_again_if_moved(refusal, True)
            raise
        del self._opening[session]
        self._queue.consumers.add(subscription)
        consumer.start(subscription)

    def remove_consumer(self, subscription: Subscription) -> Future:
        consumer = subscription.remote_consumer
        self._queue.consumers.remove(subscription)
        return consumer.cancel() if isinstance(consumer, PeerConsumer) else Future(True)

    def get(self, puller: Subscription) -> bool:
        session = puller.session
        consumer = self._getters.get(session)
        if consumer is None:
            consumer = self._getters[session] = self._new_consumer(self.require_owner(), session)
        try:
            return consumer.get(puller)
        except RefusalError as refusal:
            self._try_again_if_moved(refusal, True)
            raise

    def update(self, work_max: i64) -> i64:
        work: i64 = 0
        while work < work_max:
            subscription = self._queue.consumers.next_with_credit()
            if subscription is None:
                return work
            assert isinstance(subscription, Subscription)
            assert subscription.ring is not None
            subscription.ring.remove(subscription)  # Until it is resumed.
            consumer = subscription.remote_consumer
            work += 1
            if isinstance(consumer, PeerConsumer):
                work += consumer.deliver_waiting()
        self._queue.mark_changed()
        return work

    def _new_consumer(self, peer: PeerClient, session: Session) -> PeerConsumer:
        consumer = PeerConsumer(
            peer,
            self.address,
            session,
            self._limits,
            self._bodies,
            on_leader_lost=self.on_leader_lost,
            on_ended=self._forget_consumer,
        )
        self._consumers[consumer] = None
        return consumer

    def _forget_consumer(self, consumer: PeerConsumer) -> None:
        del self._consumers[consumer]
        for by_session in (self._getters, self._opening):
            if by_session.get(consumer.session) is consumer:
                del by_session[consumer.session]

    def _resubscribe(self, leader: PeerClient) -> None:
        """Start this node's consumers of the queue again, at a new leader."""
        for subscription in self._queue.consumers.all:
            assert isinstance(subscription, Subscription)
            if subscription.remote_consumer is None or subscription.remote_consumer.ended:
                consumer = self._new_consumer(leader, subscription.session)
                subscription.remote_consumer = consumer
                request = consumer.request_consume(subscription)
                request.then(partial(self._on_resubscribed, consumer, subscription))

    def _on_resubscribed(self, consumer: PeerConsumer, subscription: Subscription) -> None:
        if consumer.ended:
            return
        try:
            consumer.take_reply()
        except RefusalError as refusal:
            consumer.close()
            if refusal.code == ReplyCode.NOT_FOUND and self.address.can_fail_over():
                self.on_leader_lost()
            elif subscription in self._queue.consumers.all:
                self._revoke(subscription)
        else:
            consumer.start(subscription)

    def _revoke(self, subscription: Subscription) -> None:
        """Cancel a consumer, and tell its client."""
        self._queue.consumers.remove(subscription)
        subscription.revoke()


async def _reply(done: Future) -> Reply:
    await done
    return Reply()


def _cancels_on_failover(subscription: Subscription) -> bool:
    value = split_table(subscription.arguments).get("x-cancel-on-ha-failover")
    return value is not None and decode_value(value) is True
