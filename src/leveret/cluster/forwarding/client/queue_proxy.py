"""The backend of a queue that another node owns, which carries each operation there.

An owner that answers 404, or whose link is lost, may have been replaced. The proxy of a replicated
queue then looks for the next leader, and the operation returns None so that it is repeated.
"""

from collections.abc import Callable
from functools import partial
from typing import Final, final

from librt.strings import BytesWriter
from mypy_extensions import i64

from leveret.broker.definitions.topology_events import forget_deleter_if_refused
from leveret.broker.errors import RefusalError, ReplyCode, not_found, precondition_failed
from leveret.broker.events.actor import Actor
from leveret.broker.queue.backend import QueueBackend, Removed
from leveret.broker.queue.consumers import Consumer
from leveret.broker.queue.publishing import TARGET_DOWN, PublishOptions, PublishOutcome
from leveret.broker.queue.queue import Queue
from leveret.broker.queue.queue_events import emit_for_queue, has_outdated_owner
from leveret.broker.session.subscription import BaseSession, Subscription
from leveret.cluster.forwarding import frames
from leveret.cluster.forwarding.client.address import NodeHandle, QueueAddress
from leveret.cluster.forwarding.client.credit import ClientLimits
from leveret.cluster.forwarding.client.failover import Failover
from leveret.cluster.forwarding.client.peer_client import PeerClient
from leveret.cluster.forwarding.client.publish_sender import PublishSender
from leveret.cluster.forwarding.client.remote_consumer import RemoteConsumer
from leveret.cluster.forwarding.handlers import Reply
from leveret.message.message import Message
from leveret.message.table import split_table, value_in
from leveret.runtime.future import Future
from leveret.storage.bodies import BodyFiles
from leveret.storage.queue.backlog import Backlog
from leveret.storage.subqueue_keys import MAIN_SUBQUEUE

_DRAIN_RETRY_MS: Final = 10


@final
class QueueProxy(QueueBackend):
    """A remote queue. If it is replicated, its consumers and publishes follow its leader."""

    def __init__(
        self,
        queue: Queue,
        backlog: Backlog,
        owner: NodeHandle,
        limits: ClientLimits,
        bodies: BodyFiles,
        delete_leaderless: Callable[[Queue], Future],
    ) -> None:
        super().__init__(queue.vhost.dispatcher)
        self._queue = queue
        # This holds no message. It only counts `leader_changes`, to make older acks stale.
        self._subqueue = backlog.subqueue(MAIN_SUBQUEUE)
        self._limits = limits
        self._bodies = bodies
        self._delete_leaderless = delete_leaderless
        self.address = QueueAddress(queue, owner)
        self._sender = PublishSender(self.address)
        self._failover: Failover | None = None  # Set if the queue is replicated.
        self._consumers: dict[RemoteConsumer, None] = {}
        self._getters: dict[BaseSession, RemoteConsumer] = {}  # These serve a session's `get`s.

    # Where the queue is

    def is_local(self) -> bool:
        return False

    def is_reachable(self) -> bool:
        return self.address.owner.peer is not None or self.address.can_fail_over()

    def require_owner(self) -> PeerClient:
        """Return the link to the queue's owner, or refuse with 404 if that is out of reach."""
        peer = self._find_owner()
        if peer is None:
            queue = self._queue
            raise not_found(
                f"home node '{queue.owner_node}' of {queue.description()} is down or inaccessible"
            ).because("node_down", node=queue.owner_node)
        return peer

    def set_leader(self, owner: NodeHandle, epoch: int, *, has_followers: bool) -> None:
        """Send all operations to the leader of that epoch from now on."""
        address = self.address
        if self._failover is None:
            # A queue that has just become replicated is still served where it was.
            leader = address.owner.peer if self._consumers else None
            self._failover = Failover(
                address,
                self._sender,
                self._limits,
                self._bodies,
                leader,
                on_leader_lost=self.on_leader_lost,
                on_leader_found=self._resubscribe,
            )
        address.has_followers = has_followers
        queue_key = self._queue.id + epoch  # No other epoch's leader accepts this key.
        if queue_key != address.queue_key or owner is not address.owner:
            address.queue_key, address.owner = queue_key, owner
            self.on_leader_lost()

    def on_leader_lost(self) -> None:
        """Make the consumers wait for the next leader, which redelivers what is unacknowledged."""
        if self._failover is not None:
            self._failover.forget_leader()
        self._subqueue.requeue_all()  # This makes acks of earlier deliveries stale.
        for consumer in list(self._consumers):
            consumer.leave_old_leader()
        for subscription in forwarded_subscriptions(self._queue):
            if _cancels_on_failover(subscription):
                self._cancel_consumer(subscription)

    def stop_failover(self) -> None:
        """Stop for good. If this node leads the queue now, what was held is published here."""
        failover, self._failover = self._failover, None
        self.address.has_followers = False
        if failover is not None:
            if not self._queue.deleted and self._queue.backend is not self:
                failover.publish_held_locally()
            failover.close()

    def wait_for_owner(self) -> Future | None:
        """Return what to wait for, if the owner has yet to hear of the queue or to be elected."""
        if self._queue.is_unknown_to_owner():
            return self._queue.declare_commit
        if self._failover is None or not self.is_reachable():
            return None
        return self._failover.wait_for_leader()

    def _find_owner(self) -> PeerClient | None:
        if self._failover is None or not self.is_reachable():
            return self.address.owner.peer
        return self._failover.leader()

    # Publishes and requests

    def publish(
        self, message: Message, options: PublishOptions, outcome: PublishOutcome
    ) -> str | None:
        peer = self.address.owner.peer
        if self._failover is not None and self.is_reachable():
            self._failover.publish(message, options, outcome)
        elif peer is not None:
            self._sender.publish(peer, message, options, outcome)
        else:
            return TARGET_DOWN
        return None

    async def count(self) -> tuple[int, int] | None:
        if await self._has_waited_for_owner():
            return None
        reply = await self._reply_to(self._send(frames.write_count))
        return None if reply is None else (reply.value, reply.consumer_count)

    async def purge(self, actor: Actor) -> Removed | None:
        if await self._has_waited_for_owner():
            return None
        request = self._send(partial(frames.write_purge, actor=actor.encode()))
        self._emit_for_outdated_owner("queue.purged", actor, request)
        reply = await self._reply_to(request)
        return None if reply is None else (reply.value, None)

    async def delete(
        self, actor: Actor, *, if_unused: bool, if_empty: bool, seal: bool
    ) -> Removed | None:
        if await self._has_waited_for_owner():
            return None
        is_replicated = self._queue.is_replicated
        if is_replicated and not (if_unused or if_empty) and self._find_owner() is None:
            self._queue.note_deleter(actor)
            deletion = self._delete_leaderless(self._queue)
            forget_deleter_if_refused(self._queue, deletion)
            await deletion
            return 0, None
        write = partial(
            frames.write_delete,
            if_unused=if_unused,
            if_empty=if_empty,
            is_replicated=is_replicated,
            actor=actor.encode(),
        )
        request = self._send(write)
        self._emit_for_outdated_owner("queue.deleted", actor, request)
        # Retry even if no other replica can lead, since a deletion can do without a leader.
        reply = await self._reply_to(request, retry_if_replicated=True)
        return None if reply is None else (reply.value, None)

    def _emit_for_outdated_owner(self, action: str, actor: Actor, request: Future[Reply]) -> None:
        """Emit a request's event if its owner will not, even if the client leaves meanwhile."""
        if has_outdated_owner(self._queue):
            request.then(partial(self._emit_if_done, action, actor, request))

    def _emit_if_done(self, action: str, actor: Actor, request: Future[Reply]) -> None:
        if request.error is None:
            emit_for_queue(action, actor, self._queue, int(request.result().value), {})

    async def _has_waited_for_owner(self) -> bool:
        found = self.wait_for_owner()
        if found is not None:
            await found.wait()
        return found is not None

    def _send(self, write: Callable[[BytesWriter, int, int], None]) -> Future[Reply]:
        """Send the owner a request about the queue. `write` takes its id and the queue's key."""
        peer = self.require_owner()
        request_id = peer.new_id()
        write(peer.writer.begin(), request_id, self.address.queue_key)
        return peer.reply_to(request_id)

    async def _reply_to(
        self,
        request: Future[Reply],
        remote: RemoteConsumer | None = None,
        *,
        retry_if_replicated: bool = False,
    ) -> Reply | None:
        """Return the reply to a request, which may be a consumer's, or raise its refusal.

        Return None if the request must be repeated, since the queue has moved or gone meanwhile.
        """
        queue, leader_changes = self._queue, self._subqueue.leader_changes
        await request.wait()
        is_gone = queue.deleted or queue.backend is not self
        if remote is not None and (remote.ended or is_gone):
            return None
        error = request.error if remote is None else remote.error_of(request)
        if _is_not_found(error):
            if is_gone:
                return None
            if self.address.can_fail_over() or (retry_if_replicated and queue.is_replicated):
                if leader_changes == self._subqueue.leader_changes:  # Or it is handled already.
                    self.on_leader_lost()
                await queue.scheduler.sleep(1)
                return None
        if error is not None:
            raise error
        return request.result()

    # Consumers

    async def subscribe(self, consumer: Consumer) -> Consumer | None:
        assert isinstance(consumer, Subscription)
        if await self._has_waited_for_owner():
            return None
        owner = self.require_owner()
        if self._would_ignore_filter(consumer):
            raise precondition_failed(
                f"{self._queue.description()} cannot apply a filter: its node"
                f" '{self._queue.owner_node}' has yet to be upgraded"
            )
        remote = self._new_consumer(owner, consumer.session)
        reply: Reply | None = None
        try:
            reply = await self._reply_to(remote.request_consume(consumer), remote)
        finally:
            if reply is None:
                remote.close()
        if reply is None:
            return None
        self._queue.consumers.add(consumer)
        remote.start(consumer)
        return consumer

    def unsubscribe(self, consumer: Consumer) -> Future | None:
        assert isinstance(consumer, Subscription)
        remote = consumer.remote_consumer
        self._queue.consumers.remove(consumer)
        return remote.cancel() if isinstance(remote, RemoteConsumer) else Future(done=True)

    async def get(self, consumer: Consumer) -> bool | None:
        assert isinstance(consumer, Subscription)
        session = consumer.session
        remote = self._getters.get(session)
        getter = consumer.description() if remote is None else b""
        if remote is None:
            if await self._has_waited_for_owner():
                return None
            remote = self._getters[session] = self._new_consumer(self.require_owner(), session)
        try:
            if await self._reply_to(remote.request_get(getter), remote) is None:
                return None
            return remote.deliver_fetched(consumer)
        finally:
            remote.end_get()

    async def drain(self, consumer: Consumer) -> int | None:
        assert isinstance(consumer, Subscription)
        if await self._has_waited_for_owner():
            return None
        remote = consumer.remote_consumer
        available = await remote.drain() if isinstance(remote, RemoteConsumer) else None
        if available is None:
            await self._queue.scheduler.sleep(_DRAIN_RETRY_MS)
        return available

    def update(self, work_max: i64) -> i64:
        if self._queue.backend is not self:
            return 0
        work: i64 = 0
        while work < work_max:
            subscription = self._queue.consumers.next_with_credit()
            if subscription is None:
                return work
            assert isinstance(subscription, Subscription)
            assert subscription.active_ring is not None
            subscription.active_ring.remove(subscription)  # Until it is resumed.
            consumer = subscription.remote_consumer
            work += 1
            if isinstance(consumer, RemoteConsumer):
                work += consumer.deliver_waiting()
        self.mark_changed()
        return work

    def _new_consumer(self, peer: PeerClient, session: BaseSession) -> RemoteConsumer:
        consumer = RemoteConsumer(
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

    def _forget_consumer(self, consumer: RemoteConsumer) -> None:
        del self._consumers[consumer]
        if self._getters.get(consumer.session) is consumer:
            del self._getters[consumer.session]

    def _resubscribe(self, leader: PeerClient) -> None:
        """Start this node's consumers of the queue again, at a new leader."""
        for subscription in forwarded_subscriptions(self._queue):
            if self._would_ignore_filter(subscription):
                self._cancel_consumer(subscription)
            elif subscription.remote_consumer is None or subscription.remote_consumer.ended:
                remote = self._new_consumer(leader, subscription.session)
                subscription.remote_consumer = remote
                request = remote.request_consume(subscription)
                request.then(partial(self._on_resubscribed, remote, subscription, request))

    def _on_resubscribed(
        self, remote: RemoteConsumer, subscription: Subscription, request: Future[Reply]
    ) -> None:
        if remote.ended:
            return
        error = remote.error_of(request)
        if error is None:
            remote.start(subscription)
            return
        remote.close()
        if _is_not_found(error) and self.address.can_fail_over():
            self.on_leader_lost()
        elif subscription in self._queue.consumers.all:
            self._cancel_consumer(subscription)

    def _would_ignore_filter(self, subscription: Subscription) -> bool:
        return subscription.filter is not None and has_outdated_owner(self._queue)

    def _cancel_consumer(self, subscription: Subscription) -> None:
        """Cancel a consumer, and tell its client."""
        self._queue.consumers.remove(subscription)
        subscription.cancel_by_broker()


def forwarded_subscriptions(queue: Queue) -> list[Subscription]:
    """Return the consumers that follow a queue's leader. A stream's read where their client is."""
    consumers = queue.consumers.all if queue.stream is None else ()
    return [consumer for consumer in consumers if isinstance(consumer, Subscription)]


def _is_not_found(error: Exception | None) -> bool:
    return isinstance(error, RefusalError) and error.code == ReplyCode.NOT_FOUND


def _cancels_on_failover(subscription: Subscription) -> bool:
    return value_in(split_table(subscription.arguments), "x-cancel-on-ha-failover") is True
