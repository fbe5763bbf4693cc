"""Carries out what one other node asks of the queues that this node owns.

The peer has checked its client's rights, so everything here runs as the local operator.
"""

from collections.abc import Coroutine
from functools import partial
from typing import Any, final

from mypy_extensions import i64

from leveret.broker.broker import Broker
from leveret.broker.definitions.vhost import vhost_of
from leveret.broker.errors import as_refusal, not_found
from leveret.broker.events.actor import Actor, decode_actor
from leveret.broker.queue.queue import Queue
from leveret.broker.session.client import Client
from leveret.broker.session.session import Session
from leveret.cluster.forwarding import frames
from leveret.cluster.forwarding.frame_writer import FrameWriter
from leveret.cluster.forwarding.handlers import PublishFields, Reply, ServerHandler
from leveret.cluster.forwarding.server.consumer_proxy import ConsumerProxy
from leveret.cluster.forwarding.server.publish_receiver import PublishReceiver
from leveret.cluster.forwarding.server.served_queues import ServedQueues
from leveret.cluster.forwarding.server.staged_transaction import StagedTransaction
from leveret.message.message import Message
from leveret.runtime.future import Future


@final
class PeerServer(ServerHandler):
    """The server side of one link. `ServerHandler` describes each frame that it handles."""

    def __init__(self, broker: Broker, queues: ServedQueues, writer: FrameWriter) -> None:
        self._broker = broker
        self._queues = queues
        self._writer = writer
        self.publishes = PublishReceiver(broker, queues, writer)
        self._consumers: dict[int, ConsumerProxy] = {}
        self._transactions: dict[int, StagedTransaction] = {}
        self._requests: dict[int, Future[Reply]] = {}  # Those that are not answered yet.

    def sessions(self) -> list[Session]:
        return [proxy.session for proxy in self._consumers.values()]

    def standby_consumers(self) -> list[int]:
        """Return the ids of the consumers that wait behind a single active consumer."""
        return [
            consumer_id for consumer_id, proxy in self._consumers.items() if proxy.is_on_standby()
        ]

    def on_link_lost(self) -> None:
        """Drop the peer's requests, and requeue all that its clients had not settled."""
        self.publishes.on_link_lost()
        for request in list(self._requests.values()):
            request.cancel()
        self._broker.scheduler.spawn(self._abandon_all())

    def on_publish(
        self, queue_key: i64, batch_id: i64, fields: PublishFields, message: Message | None
    ) -> None:
        self.publishes.receive(queue_key, batch_id, fields, message)

    # Consumers

    def on_consume(
        self, request_id: i64, queue_key: i64, exclusive: bool, has_unacked: bool, arguments: bytes
    ) -> None:
        self._serve(
            request_id, self._consume(request_id, queue_key, exclusive, has_unacked, arguments)
        )

    def on_get(self, request_id: i64, queue_key: i64, consumer_id: i64, getter: bytes) -> None:
        self._serve(request_id, self._get(queue_key, consumer_id, getter))

    def on_credit(self, consumer_id: i64, credit_bytes: i64, prefetch: i64) -> None:
        proxy = self._consumers.get(consumer_id)
        if proxy is not None:
            proxy.add_credit(credit_bytes, prefetch)

    def on_settle(self, consumer_id: i64, first_tag: i64, count: i64, outcome: i64) -> None:
        proxy = self._consumers.get(consumer_id)
        if proxy is not None:
            proxy.settle(first_tag, count, outcome)

    def on_link_credit(self, consumer_id: i64, last_tag: i64) -> None:
        proxy = self._consumers.get(consumer_id)
        if proxy is not None:
            proxy.set_link_credit(last_tag)

    def on_modify(self, consumer_id: i64, tag: i64, outcome: i64, headers: bytes) -> None:
        proxy = self._consumers.get(consumer_id)
        if proxy is not None:
            proxy.modify(tag, outcome, headers)

    def on_drain(self, request_id: i64, consumer_id: i64) -> None:
        self._serve(request_id, self._drain(consumer_id))

    def on_delivery_report(self, consumer_id: i64, delivered_tag: i64) -> None:
        proxy = self._consumers.get(consumer_id)
        if proxy is not None:
            proxy.mark_delivered(delivered_tag)

    def on_pause(self, request_id: i64, consumer_id: i64, delivered_tag: i64) -> None:
        proxy = self._consumers.get(consumer_id)
        last_tag = i64(0) if proxy is None else proxy.pause(delivered_tag)
        frames.write_reply(self._writer.begin(), request_id, Reply(last_tag))

    def on_cancel(self, request_id: i64, consumer_id: i64, delivered_tag: i64) -> None:
        proxy = self._consumers.get(consumer_id)
        self._serve(request_id, _after(None if proxy is None else proxy.cancel(delivered_tag)))

    def on_close(self, request_id: i64, consumer_id: i64, delivered_tag: i64) -> None:
        proxy = self._consumers.pop(consumer_id, None)
        self._serve(request_id, _after(None if proxy is None else proxy.close(delivered_tag)))

    async def _consume(
        self, consumer_id: i64, queue_key: i64, exclusive: bool, has_unacked: bool, arguments: bytes
    ) -> Reply:
        proxy = self._open_consumer(queue_key, consumer_id)
        await proxy.consume(arguments, exclusive=exclusive, has_unacked=has_unacked)
        return Reply()

    async def _get(self, queue_key: i64, consumer_id: i64, getter: bytes) -> Reply:
        await self._open_consumer(queue_key, consumer_id).get(getter)
        return Reply()

    async def _drain(self, consumer_id: i64) -> Reply:
        proxy = self._consumers.get(consumer_id)
        if proxy is None:
            raise not_found("the consumer has ended")
        return Reply(await proxy.drain())

    def _open_consumer(self, queue_key: i64, consumer_id: i64) -> ConsumerProxy:
        """Return a consumer's proxy. It is made before any wait, so that a CLOSE can find it."""
        queue = self._require_queue(queue_key)
        if queue.vhost.is_being_deleted():
            raise not_found("the queue was deleted")
        proxy = self._consumers.get(consumer_id)
        if proxy is None:
            proxy = ConsumerProxy(self._writer, consumer_id, queue, self._operator_in(queue))
            self._consumers[consumer_id] = proxy
        return proxy

    # Transactions

    def on_stage_publish(
        self, transaction_id: i64, queue_key: i64, is_replicated: bool, message: Message | None
    ) -> None:
        self._transaction(transaction_id).publish(queue_key, message, is_replicated=is_replicated)

    def on_stage_settle(
        self, transaction_id: i64, consumer_id: i64, tag: i64, outcome: i64
    ) -> None:
        proxy = self._consumers.get(consumer_id)
        if proxy is not None:
            proxy.mark_delivered(tag)
            self._transaction(transaction_id).settle(proxy.session, tag, outcome)

    def on_commit(self, request_id: i64, transaction_id: i64) -> None:
        self._serve(request_id, self._commit(transaction_id))

    async def _commit(self, transaction_id: i64) -> Reply:
        committed = self._broker.scheduler.spawn(self._transaction(transaction_id).commit())
        committed.then(partial(self._forget_transaction, transaction_id))
        return await _after(committed)

    def _transaction(self, transaction_id: i64) -> StagedTransaction:
        transaction = self._transactions.get(transaction_id)
        if transaction is None:
            transaction = StagedTransaction(self._queues, self._operator_in)
            self._transactions[transaction_id] = transaction
        return transaction

    def _forget_transaction(self, transaction_id: i64) -> None:
        self._transactions.pop(transaction_id, None)

    # Requests about a queue

    def on_count(self, request_id: i64, queue_key: i64) -> None:
        self._serve(request_id, self._count(queue_key))

    def on_purge(self, request_id: i64, queue_key: i64, actor: bytes) -> None:
        self._serve(request_id, self._purge(queue_key, decode_actor(actor)))

    def on_delete(
        self,
        request_id: i64,
        queue_key: i64,
        if_unused: bool,
        if_empty: bool,
        is_replicated: bool,
        actor: bytes,
    ) -> None:
        self._serve(
            request_id,
            self._delete(queue_key, if_unused, if_empty, is_replicated, decode_actor(actor)),
        )

    def on_check_leader(self, request_id: i64, queue_key: i64) -> None:
        self._serve(request_id, self._check_leader(queue_key))

    def on_sync(self, request_id: i64, queue_key: i64, is_replicated: bool) -> None:
        self._serve(request_id, self._sync(queue_key, is_replicated))

    async def _count(self, queue_key: i64) -> Reply:
        while True:
            queue = self._require_queue(queue_key)
            counts = await queue.count()
            if counts is not None:
                await _after(queue.declare_commit)
                return Reply(counts[0], counts[1])

    async def _purge(self, queue_key: i64, actor: Actor) -> Reply:
        while True:
            purged = await self._require_queue(queue_key).purge(actor)
            if purged is not None:
                await _after(purged[1])
                return Reply(purged[0])

    async def _delete(
        self, queue_key: i64, if_unused: bool, if_empty: bool, is_replicated: bool, actor: Actor
    ) -> Reply:
        while True:
            queue = self._queues.find(queue_key)
            if queue is None and not is_replicated and queue_key in self._queues.replicated_ids:
                raise not_found("the queue has changed its leader")
            if (queue is None or queue.deleted) and not is_replicated:
                return Reply()  # Deleting a queue that is gone is no error.
            queue = self._require_queue(queue_key)
            deleted = await queue.delete(actor, if_unused=if_unused, if_empty=if_empty, seal=False)
            if deleted is not None:
                await _after(deleted[1])
                return Reply(deleted[0])

    async def _check_leader(self, queue_key: i64) -> Reply:
        self._require_queue(queue_key)
        return Reply()

    async def _sync(self, queue_key: i64, is_replicated: bool) -> Reply:
        queue = self._queues.find(queue_key)
        if queue is not None:
            return await _after(queue.backlog.committed())
        if queue_key in self._queues.last_commits:
            return await _after(self._queues.last_commits[queue_key])
        if is_replicated or queue_key in self._queues.replicated_ids:
            raise not_found("the queue has changed its leader")
        return await _after(self._broker.record_store.committed())

    # Shared steps

    def _serve(self, request_id: i64, work: Coroutine[Any, Any, Reply]) -> None:
        """Run a request, and answer with its reply or its refusal."""
        request = self._requests[request_id] = self._broker.scheduler.spawn(work)
        request.then(partial(self._answer, request_id))

    def _answer(self, request_id: i64) -> None:
        request = self._requests.pop(request_id)
        if request.error is None:
            frames.write_reply(self._writer.begin(), request_id, request.result())
        else:
            frames.write_refusal(self._writer.begin(), request_id, as_refusal(request.error))

    def _require_queue(self, queue_key: i64) -> Queue:
        queue = self._queues.find(queue_key)
        if queue is None or queue.deleted:
            raise not_found("the queue was deleted")
        return queue

    def _operator_in(self, queue: Queue) -> Client:
        """Return a new client with all rights in a queue's virtual host."""
        return Client(vhost_of(queue), self._broker.users.local_operator)

    async def _abandon_all(self) -> None:
        for transaction in list(self._transactions.values()):
            await transaction.abandon()
        # All stop first, or one consumer would be sent what another gives back.
        for proxy in self._consumers.values():
            proxy.stop_deliveries()
        for proxy in self._consumers.values():
            proxy.abandon()
        self._consumers, self._transactions = {}, {}


async def _after(future: Future | None) -> Reply:
    """Return an empty reply once a future has succeeded, or raise its error as a refusal."""
    if future is not None:
        await future.wait()
        if future.error is not None:
            raise as_refusal(future.error)
    return Reply()
