"""What AMQP calls a channel, for any protocol: consumers, and the deliveries they must settle."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Final, final

from mypy_extensions import i64, mypyc_attr

from leveret.broker.arguments import Arguments
from leveret.broker.counts import Counts
from leveret.broker.errors import RefusalError, ReplyCode, precondition_failed
from leveret.broker.queue.backend import RemoteConsumer
from leveret.broker.queue.consumers import UNLIMITED, Throttle, Waitlist
from leveret.broker.session.client import Client
from leveret.broker.session.publisher import Publisher
from leveret.broker.session.queue_operations import readable_queue
from leveret.broker.session.subscription import REQUEUE_ON_CLOSE, Subscription
from leveret.broker.session.transaction import Transaction
from leveret.broker.session.unacked import Settlement, UnackedDeliveries
from leveret.message.message import DIRECT_REPLY_TO, Message
from leveret.runtime.future import Future, do_nothing, next_turn, wait_all

_SETTLEMENTS_PER_TURN: Final = 8192
_CONSUMERS_PER_CLIENT_MAX: Final = 1 << 17
_CONSUMER_ARGUMENT_BYTES_MAX: Final = 2048


@mypyc_attr(allow_interpreted_subclasses=True)
class DeliverySink(ABC):
    """How a session reaches its client. Each protocol has one."""

    @abstractmethod
    def deliver(self, to: Subscription, tag: i64, message: Message, redelivered: bool) -> None:
        """To send `message.file` later, it must hold the file."""

    def spare_buffer_bytes(self) -> i64:
        """How many bytes it can still buffer while its client is not writable."""
        return 0

    @abstractmethod
    def return_unroutable(self, message: Message) -> None: ...

    @abstractmethod
    def on_consumer_cancelled(self, subscription: Subscription) -> None:
        """By the broker, not at the client's request."""

    @abstractmethod
    def fail(self, refusal: RefusalError) -> None:
        """Close the session, for a cause other than its latest request."""


@final
class Session:
    def __init__(self, client: Client, outlet: DeliverySink, number: i64) -> None:
        user = client.user
        if client.endpoint is not None and 0 <= user.record.channels_max <= user.channel_count:
            raise RefusalError(
                ReplyCode.NOT_ALLOWED,
                f"number of channels opened for user '{user.name}' has reached the maximum allowed"
                f" user limit of ({user.record.channels_max})",
            )
        self.client = client
        self.number = number
        self.counts = Counts()
        self.unconfirmed: i64 = 0
        self.sink = outlet
        self._broker = client.vhost.broker
        self.publisher = Publisher(client, outlet, self.counts)
        self.transaction: Transaction | None = None
        self.subscriptions: dict[str, Subscription] = {}
        self.unacked = UnackedDeliveries()
        self.last_tag: i64 = 0
        self.prefetch: i64 = 0  # For each consumer made from now on.
        self.consumer_unacked: i64 = 0
        self.unacked_budget = self._broker.unacked_budget
        self.shared_prefetch: i64 = 0
        self._awaiting_acks = Waitlist()
        self._offering: Future | None = None
        self.throttle: Throttle | None = None  # Of the link to another node.
        self.remote_consumers: dict[RemoteConsumer, None] = {}
        self._feeds_closed: Future | None = None
        self._puller: Subscription | None = None
        self._settling: Future | None = None
        self._closed: Future | None = None
        client.sessions[self] = None
        if client.endpoint is not None:
            user.channel_count += 1
            self._broker.churn.channel_created += 1

    def set_prefetch(self, count: i64, for_live_consumers: bool) -> None:
        self.prefetch = count
        if for_live_consumers:
            for subscription in self.subscriptions.values():
                subscription.prefetch = count
                subscription.resume()
            for feed in self.remote_consumers:
                feed.on_prefetch_changed()

    def set_shared_prefetch(self, count: i64) -> None:
        self.shared_prefetch = count
        for feed in self.remote_consumers:
            feed.on_prefetch_changed()
        self._awaiting_acks.release()

    def shared_credit(self, subscription: Subscription) -> i64:
        throttle = self.throttle
        if throttle is not None and throttle.is_closed:
            throttle.waiting.add(subscription)
            return 0
        room: i64 = UNLIMITED
        if self.shared_prefetch:
            room = self.shared_prefetch - self.consumer_unacked
        if self._holds_too_many():
            self._broker.unacked_budget_waitlist.add(subscription)
        elif room > 0:
            return room
        self._awaiting_acks.add(subscription)
        return 0

    async def subscribe(
        self,
        queue_name: str,
        tag: str = "",
        *,
        auto_ack: bool = False,
        exclusive: bool = False,
        arguments: bytes = b"",
        check: Callable[[], None] = do_nothing,
    ) -> Subscription:
        """Start a consumer. An empty tag asks for a generated one.

        Deliveries start at the next dispatch, so a caller that awaits this can answer first.
        """
        while True:
            check()
            subscription = await self.client.retry(
                lambda: self._new_subscription(queue_name, tag, auto_ack, exclusive, arguments)
            )
            if await subscription.queue.subscribe(subscription) is not None:
                break
        assert subscription.tag is not None
        self.subscriptions[subscription.tag] = subscription
        self.client.consumer_count += 1
        return subscription

    async def get_message(
        self, queue_name: str, *, auto_ack: bool = False, check: Callable[[], None] = do_nothing
    ) -> bool:
        """Deliver one message through the sink. Return False if the queue has none."""
        while True:
            check()
            puller = self._puller_for(queue_name, auto_ack)
            is_delivered = await puller.queue.get(puller)
            if is_delivered is not None:
                break
        if not is_delivered:
            self.counts.get_empty += 1
            puller.queue.counts.get_empty += 1
        return is_delivered

    def _new_subscription(
        self, queue_name: str, tag: str, auto_ack: bool, exclusive: bool, table: bytes
    ) -> Subscription:
        if tag in self.subscriptions:
            raise RefusalError(ReplyCode.NOT_ALLOWED, f"attempt to reuse consumer tag '{tag}'")
        if self.client.consumer_count >= _CONSUMERS_PER_CLIENT_MAX:
            raise precondition_failed(
                f"a connection may have {_CONSUMERS_PER_CLIENT_MAX} consumers"
            )
        if len(table) > _CONSUMER_ARGUMENT_BYTES_MAX:
            raise precondition_failed(
                f"a consumer's arguments may have {_CONSUMER_ARGUMENT_BYTES_MAX} bytes"
            )
        tag = tag or self._broker.generate_name("amq.ctag-")
        if queue_name == DIRECT_REPLY_TO:
            queue, table = self.publisher.open_reply_queue(auto_ack), b""
        else:
            queue = readable_queue(self.client, queue_name)
        arguments = Arguments(table, queue.description())
        priority = arguments.integer("x-priority") or 0
        timeout_ms = arguments.duration_ms("x-consumer-timeout", False) or 0
        subscription = Subscription(self, queue, tag, auto_ack, priority, exclusive, timeout_ms)
        subscription.arguments = table
        return subscription

    def cancel(self, tag: str) -> Future | None:
        """Its deliveries stay outstanding."""
        subscription = self.subscriptions.get(tag)
        if subscription is None:
            return None
        self.remove_subscription(subscription)
        return subscription.queue.unsubscribe(subscription)

    def remove_subscription(self, subscription: Subscription) -> None:
        assert subscription.tag is not None
        del self.subscriptions[subscription.tag]
        self.client.consumer_count -= 1
        self._awaiting_acks.remove(subscription)
        self.client.awaiting_socket.remove(subscription)
        self._broker.unacked_budget_waitlist.remove(subscription)

    def _puller_for(self, queue_name: str, auto_ack: bool) -> Subscription:
        queue = readable_queue(self.client, queue_name)
        if not auto_ack and self._holds_too_many():
            raise precondition_failed(
                f"the broker's limit of {self.unacked_budget.limit} unacknowledged messages"
                " is reached; acknowledge some before getting more"
            )
        puller = self._puller
        if (
            puller is not None
            and puller.remote_consumer is not None
            and puller.remote_consumer.ended
        ):
            puller = None
        if puller is None or puller.queue is not queue or puller.auto_ack != auto_ack:
            puller = self._puller = Subscription(self, queue, None, auto_ack, 0, False, 0)
        return puller

    def settle(self, tag: i64, multiple: bool, outcome: i64) -> Future | None:
        """Tag 0 with `multiple` means all. Settling very many takes several turns."""
        ledger = self.unacked
        if multiple and tag == 0:
            tag, index = self.last_tag, i64(len(ledger.entries)) - 1
        else:
            index = ledger.find(tag)
            if index < 0:
                raise precondition_failed(f"unknown delivery tag {int(tag) % (1 << 64)}")
        first = ledger.start if multiple else index
        if self.transaction is not None:
            self._claim(self.transaction, first, index + 1, outcome)
        elif index - first < _SETTLEMENTS_PER_TURN:
            self._conclude(first, index + 1, outcome)
        else:
            return self.settle_through(tag, outcome)
        return None

    def settle_through(self, tag: i64, outcome: i64) -> Future:
        """Whether or not a transaction is open."""
        self._settling = self._broker.scheduler.spawn(self._conclude_through(tag, outcome))
        return self._settling

    def on_remote_consumer_closing(self, closed: Future) -> None:
        """A feed is being closed. The session's own end waits for that."""
        self._feeds_closed = (
            closed if self._feeds_closed is None else self._feeds_closed.join(closed)
        )

    def begin_transactions(self) -> None:
        if self.transaction is None:
            self.transaction = Transaction(self)

    def resume_consumers(self) -> None:
        """Resume the consumers that waited for deliveries to be settled."""
        if not self.shared_prefetch or self._awaiting_acks.count() < 2:
            self._awaiting_acks.release()
        else:
            self._awaiting_acks.release_oldest(max(self._shared_free(), i64(0)))
            if self._offering is None or self._offering.done:
                self._offering = self._broker.scheduler.spawn(self._offer_unused_room())
        budget = self.unacked_budget
        if budget.has_room(budget.limit >> 4):
            self._broker.unacked_budget_waitlist.release()

    def close(self) -> Future:
        """Done when all that it had not settled is back in its queue."""
        if self._closed is None:
            self._closed = self._broker.scheduler.spawn(self._close())
        return self._closed

    async def _close(self) -> None:
        cancels = [self.cancel(tag) for tag in reversed(list(self.subscriptions))]
        if self.transaction is not None:
            await self.transaction.applying.wait()
            self.transaction.rollback()
        if self._settling is not None:
            await self._settling
        await self._conclude_through(self.last_tag, REQUEUE_ON_CLOSE)
        closes = [feed.close() for feed in list(self.remote_consumers)]
        if not self._broker.stopping:
            # What its client does next, through any node, must find all this done.
            in_effect = [self.client.vhost.registry.in_effect(cancel) for cancel in cancels]
            await wait_all([*closes, *in_effect, self._feeds_closed])
        self.publisher.close()
        self._puller = self.transaction = None
        del self.client.sessions[self]
        self.client.vhost.closed_session_counts.add(self.counts)
        self._broker.closed_session_counts.add(self.counts)
        if self.client.endpoint is not None:
            self.client.user.channel_count -= 1
            self._broker.churn.channel_closed += 1

    def _shared_free(self) -> i64:
        return self.shared_prefetch - self.consumer_unacked

    async def _offer_unused_room(self) -> None:
        """Resume ever more consumers while the shared prefetch has room.

        One that was resumed for that room may have found its queue empty.
        """
        count: i64 = 1
        await next_turn()
        while self._awaiting_acks.count() and self._shared_free() > 0:
            if self._holds_too_many():
                return
            self._awaiting_acks.release_oldest(count)
            count = min(2 * count, i64(_SETTLEMENTS_PER_TURN))
            await next_turn()

    def _holds_too_many(self) -> bool:
        return (
            not self.unacked_budget.has_room(1)
            and self.unacked.count >= self._broker.limits.unacked_share
        )

    async def _conclude_through(self, tag: i64, outcome: i64) -> None:
        ledger = self.unacked
        while ledger.index_after(tag) - ledger.start > _SETTLEMENTS_PER_TURN:
            self._conclude(ledger.start, ledger.start + _SETTLEMENTS_PER_TURN, outcome)
            await next_turn()
        self._conclude(ledger.start, ledger.index_after(tag), outcome)

    def _conclude(self, first: i64, end: i64, outcome: i64) -> None:
        ledger = self.unacked
        for index in range(first, end):
            entry = ledger.remove(index)
            if entry is not None:
                ledger.subscriptions[index].settle(entry, outcome)
        ledger.compact()
        self.resume_consumers()

    def _claim(self, transaction: Transaction, first: i64, end: i64, outcome: i64) -> None:
        ledger = self.unacked
        for index in range(first, end):
            entry = ledger.entries[index]
            if entry is not None:
                transaction.add_settlement(
                    Settlement(ledger.tags[index], entry, ledger.subscriptions[index], outcome)
                )
                ledger.remove(index)
        ledger.compact()
