"""A queue: its subqueues, its consumers, and whichever features its arguments turn on.

`intake` brings messages in and `delivery` hands them out. `fittings` turns the features on and off,
`updating` runs them, and `ending` takes a queue out of service.
"""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Final, final

from mypy_extensions import i64

from leveret.broker.binding import Destination
from leveret.broker.counts import Counts
from leveret.broker.discards import PURGED, QUEUE_DELETED, Discards
from leveret.broker.errors import access_refused, describe, not_found, precondition_failed
from leveret.broker.queue import fittings
from leveret.broker.queue.consumers import Consumer, Consumers
from leveret.broker.queue.features.dead_letterer import RETRY, TO_THE_BACK, DeadLetterer
from leveret.broker.queue.features.deduplication import Deduplication
from leveret.broker.queue.features.deferred_drops import DeferredDrops
from leveret.broker.queue.features.delays import Delays
from leveret.broker.queue.features.expiry import Expiry
from leveret.broker.queue.features.forwarder import Forwarder
from leveret.broker.queue.features.groups import Groups
from leveret.broker.queue.features.keep_alive import KeepAlive
from leveret.broker.queue.features.length_limit import LengthLimit
from leveret.broker.queue.features.order import PriorityOrder, SubqueueOrder
from leveret.broker.queue.features.parking_order import PARKED_QUEUE
from leveret.broker.queue.options import REJECT_PUBLISH_DLX, QueueOptions
from leveret.broker.queue.remote import RemoteQueue
from leveret.broker.queue.updating import run_features
from leveret.broker.routing.exchange import Exchange
from leveret.message.headers import DELIVERY_LIMIT, EXPIRED
from leveret.message.message import NO_TTL, Message
from leveret.runtime.future import Future, NotYetError
from leveret.runtime.scheduler import NEVER, Timer
from leveret.storage.entry import QueueEntry
from leveret.storage.queue.backlog import Backlog
from leveret.storage.queue.subqueue import Subqueue
from leveret.storage.subqueue_keys import MAIN_SUBQUEUE, OUTBOX_SUBQUEUE

if TYPE_CHECKING:
    from leveret.broker.definitions.vhost import VirtualHost
    from leveret.broker.session.client import Client

_log: Final = logging.getLogger("leveret.queue")


@final
class Queue(Destination):
    def __init__(
        self,
        record_id: i64,
        vhost: VirtualHost,
        name: str,
        durable: bool,
        owner: Client | None,
        auto_delete: bool,
        arguments: bytes,
        options: QueueOptions,
    ) -> None:
        super().__init__(record_id, name, durable and owner is None)
        self.vhost = vhost
        self.durable = durable
        self.exclusive_owner = owner  # Of an exclusive queue.
        self.auto_delete = auto_delete
        self.arguments = arguments
        self.declared_options = self.options = options  # The latter with its policies.
        self.counts = Counts()
        self.active_moves: list[Future] = []  # Moves, which hold ready messages until they end.
        self.unacked: i64 = 0
        self.unacked_bytes: i64 = 0
        self.consumer_timeout_ms: i64 = 0
        self.consumers = Consumers(options.single_active_consumer)
        self.backlog = vhost.broker.store.backlog(record_id, self.stored)
        self.main_subqueue = self.backlog.subqueue(MAIN_SUBQUEUE)
        self.outbox: Subqueue | None = self.backlog.subqueues.get(OUTBOX_SUBQUEUE)
        self.order: SubqueueOrder | None = None
        self.scheduler = vhost.broker.scheduler
        self.delayed_exchange: Exchange | None = None  # Whose waiting messages these are.
        self.owner_node: str = vhost.broker.options.node_name
        self.remote: RemoteQueue | None = None  # If its home is another node.
        self.is_replicated = False  # Then its home is its leader.
        self.down_reason: str | None = (
            None  # Why its messages are not on this node, if they should be.
        )
        self.pending_delete: Future | None = None  # While the cluster agrees on its deletion.
        self.is_sealed = False  # It was found empty for that, and must stay so.
        self.is_closing = False  # It sends on its dead letters for that, and makes no new ones.
        self.takes_all = True  # Nothing may refuse or divert a message.
        self.stopped = False  # By damage.
        self.ttl_ms: i64 = NO_TTL
        self.counts_deliveries = False
        self.limit: LengthLimit | None = None
        self.expiry: Expiry | None = None
        self.delays: Delays | None = None
        self.groups: Groups | None = None
        self.deduplication: Deduplication | None = None
        self.forwarder: Forwarder | None = None
        self.dead_letterer: DeadLetterer | None = None
        self.deferred_drops: DeferredDrops | None = None
        self.keep_alive: KeepAlive | None = None
        self.idle_timer: Timer | None = None
        self._discards: Discards | None = None
        self._started = False
        self.is_changed = False

    def start(self) -> None:
        """Once it has its policies, so that none of what they keep is let go."""
        self._started = True
        if self.vhost.broker.peers is not None:
            self.vhost.broker.peers.adopt(self)
        if self.remote is None:
            self.open(self.backlog)

    def open(self, backlog: Backlog) -> None:
        """Live here, with these messages. It must have no consumer."""
        self.use(backlog)
        self.remote, self.consumers = None, Consumers(self.options.single_active_consumer)
        self.backlog.on_progress = self._read_ended
        fittings.fit_subqueues(self)
        self.configure(self.options)
        if self.backlog.ready:  # Recovered messages may have deadlines.
            self.on_ready(0)

    def configure(self, options: QueueOptions) -> None:
        """A new TTL is for the messages that arrive from now on, as in RabbitMQ."""
        self.options = options
        self.consumer_timeout_ms = options.consumer_timeout_ms or 0
        if self._started and self.vhost.broker.peers is not None:
            self.vhost.broker.peers.on_options_changed(self)
        if not self._started or self.remote is not None:
            return
        fittings.fit(self)
        self.restart_idle_timer()
        self.retry_outgoing()
        if self.backlog.ready or self.delays is not None:
            self.mark_changed()

    def description(self) -> str:
        if self.delayed_exchange is not None:
            return self.delayed_exchange.description
        return describe("queue", self.name, self.vhost.name)

    def ready(self) -> i64:
        return self.backlog.ready

    def ready_bytes(self) -> i64:
        return self.backlog.ready_bytes

    def delayed(self) -> i64:
        """How many wait for their due time or their retry."""
        waiting = self.delays
        return i64(0) if waiting is None else waiting.count()

    def delayed_bytes(self) -> i64:
        waiting = self.delays
        return i64(0) if waiting is None else waiting.size()

    def outbox_ready(self) -> i64:
        outbox = self.outbox
        return i64(0) if outbox is None else outbox.ready

    def outgoing_count(self) -> i64:
        """How many dead letters or due messages await a route or a target."""
        courier = self.forwarder
        return self.outbox_ready() + (i64(0) if courier is None else courier.count)

    def outgoing_bytes(self) -> i64:
        outbox, courier = self.outbox, self.forwarder
        size = i64(0) if outbox is None else outbox.ready_bytes
        return size + (i64(0) if courier is None else courier.size)

    def unreleased(self) -> i64:
        """How many messages a delayed exchange holds: not yet due, or on their way to a queue."""
        return self.delayed() + self.outgoing_count()

    def moving_count(self) -> i64:
        """How many messages are held, or are about to be moved."""
        exits = self.dead_letterer
        return self.outgoing_count() + (i64(0) if exits is None else exits.waiting())

    def is_ending(self) -> bool:
        return self.deleted or self.is_closing

    def is_at_least_once(self) -> bool:
        return self.options.dead_letters_at_least_once and not self.is_ending()

    def retry_outgoing(self) -> None:
        if self.outbox_ready():
            self.open_dead_letterer().retry_now()
        if self.forwarder is not None:
            self.forwarder.retry_now()

    def ready_count(self) -> i64:
        """How many are ready, once those that were requeued are back."""
        returning = self.dead_letterer is not None and self.dead_letterer.returning > 0
        if returning and not self.stopped and not self.vhost.broker.store.space.is_critical:
            raise NotYetError(self.backlog.next_progress())
        return self.ready()

    def has_stuck_outgoing(self) -> bool:
        if self.forwarder is not None and self.forwarder.is_stuck():
            return True
        return self.dead_letterer is not None and self.dead_letterer.outbox_scan.is_stuck

    def discards(self) -> Discards:
        if self._discards is None:
            self._discards = Discards(self.vhost.discards)
        return self._discards

    def discarded_by_cause(self) -> dict[str, int]:
        """Unlike `discards`, it leaves nothing behind in a queue that has had none."""
        return {} if self._discards is None else self._discards.by_cause

    def persists(self, message: Message) -> bool:
        """Whether this queue's copy of the message outlives a restart."""
        return self.stored and (
            message.persistent
            or self.options.quorum
            or self.is_replicated
            or self.delayed_exchange is not None
        )

    def parks(self) -> bool:
        return self.options.parks and self.name != PARKED_QUEUE

    def may_refuse(self) -> bool:
        return self.limit is not None and not self.limit.drops_head

    def dead_letters_refused(self) -> bool:
        options = self.options
        return options.overflow == REJECT_PUBLISH_DLX and options.dead_letter_exchange is not None

    def subqueue_for(self, message: Message) -> Subqueue:
        """Groups need one subqueue, since priority must not reorder them."""
        if self.order is None or self.groups is not None:
            return self.main_subqueue
        return self.order.subqueue_for(message)

    def on_ready(self, deadline_ms: i64) -> None:
        self.mark_changed()
        if deadline_ms != NEVER and not self.deleted:
            if self.expiry is None:
                self.expiry = Expiry(self, self.scheduler)
            self.expiry.watch(deadline_ms)

    # Consumers

    def add_consumer(self, consumer: Consumer) -> None:
        self.require_undamaged()
        self.require_no_pending_delete()
        if not self.consumers.admits(consumer.exclusive):
            raise access_refused(f"{self.description()} in exclusive use")
        self.consumers.add(consumer)
        self.restart_idle_timer()

    def remove_consumer(self, consumer: Consumer) -> Future | None:
        self.consumers.remove(consumer)
        if self.auto_delete and not self.consumers.all and not self.vhost.broker.stopping:
            return self.delete_as_unused()
        self.restart_idle_timer()
        return None

    def delete_as_unused(self) -> Future | None:
        """Delete an auto-delete queue, unless a message that is not yet due keeps it alive."""
        exits, has_retries = self.dead_letterer, self.options.backoff is not None
        if not self.delayed() and not (has_retries and exits is not None and exits.returning > 0):
            return self.vhost.delete_unused_queue(self)
        self.open_keep_alive().is_unused = True
        self.restart_idle_timer()
        return None

    # What becomes of a taken entry

    def settle(self, entry: QueueEntry) -> None:
        entry.subqueue.settle(entry)
        if self.groups is not None:
            self.groups.note_settled(entry)
        if self.deduplication is not None:
            self.deduplication.note_settled()
        if self.keep_alive is not None:
            self.mark_changed()

    def replace(self, old: QueueEntry, new: QueueEntry, message: Message) -> None:
        """Its message has been given another place in this queue."""
        if self.groups is not None:
            self.groups.note_move(old, new)
        if self.deduplication is not None:
            self.deduplication.note_move(message, old, new)
        old.subqueue.settle(old)

    def put_back(self, entry: QueueEntry) -> None:
        if self.deleted:
            self.dead_letter(entry, QUEUE_DELETED)
            return
        entry.subqueue.put_back(entry)
        if self.groups is not None:
            self.groups.note_return(entry)
        self.on_returned(entry)

    def on_returned(self, entry: QueueEntry) -> None:
        if self.order is not None:
            self.order.on_returned(self.backlog.subqueue(entry.subqueue.key))
        self.on_ready(entry.deadline_ms)

    def requeue(self, entry: QueueEntry, asked: bool, failed: bool) -> None:
        """The end of a channel is not `asked`. A nack has not `failed`."""
        reason = None if self.deleted else self.requeue_move_reason(entry, asked, failed)
        if reason is None:
            self.put_back(entry)
        else:
            self.open_dead_letterer().add(entry, reason)

    def requeue_move_reason(self, entry: QueueEntry, asked: bool, failed: bool) -> str | None:
        """Why a requeue would move the message, if it would."""
        options = self.options
        if self.is_past_delivery_limit(entry):
            return DELIVERY_LIMIT
        if options.backoff is not None and options.backoff.applies(failed):
            return None if self.name == PARKED_QUEUE else RETRY
        keeps_order = self.groups is not None or options.single_active_consumer
        if asked and options.quorum and options.delivery_limit is None and not keeps_order:
            return TO_THE_BACK
        return None

    def is_past_delivery_limit(self, entry: QueueEntry) -> bool:
        limit = self.options.delivery_limit
        return limit is not None and int(entry.deliveries) > limit

    def dead_letter(self, entry: QueueEntry, reason: str) -> None:
        """Dead-letter it, or discard it if the queue has no exchange for that."""
        if self.deleted or not self.has_dead_letter_target(reason):
            self.settle(entry)
            self.discards().count(QUEUE_DELETED if self.deleted else reason)
        else:
            self.open_dead_letterer().add(entry, reason)

    def has_dead_letter_target(self, reason: str) -> bool:
        return self.options.dead_letter_exchange is not None or reason == DELIVERY_LIMIT

    def can_dead_letter(self, for_consumer: bool = False) -> bool:
        return not self.is_closing and (
            self.dead_letterer is None or self.dead_letterer.has_room(for_consumer)
        )

    # Upkeep

    def purge(self) -> Future | None:
        self.discards().count(PURGED, self.ready() + self.delayed())
        for subqueue in self.backlog.subqueues.values():
            if subqueue.ready and subqueue.is_deliverable:
                subqueue.purge()
        if self.delays is not None:
            self.delays.purge()
        if self.groups is not None:
            self.groups.note_purge()
        if self.deduplication is not None:
            self.deduplication.note_settled()
        self.backlog.damage = None
        self.stopped = False
        self.mark_changed()
        return self.barrier() if self.stored else None

    def mark_changed(self) -> None:
        if not self.is_changed:
            self.is_changed = True
            self.vhost.broker.dispatcher.add(self)

    def update(self, work_max: i64) -> i64:
        """Do what changes have made due: moves, expiry, trimming, deliveries. Returns the work."""
        self.is_changed = False
        if self.remote is not None:
            return self.remote.update(work_max)
        if self.backlog.damage is not None:
            self._stop_if_damaged()
            return 0
        return run_features(self, work_max)

    def restart_idle_timer(self) -> None:
        expires_ms = self.options.expires_ms
        if self.idle_timer is None:
            return
        if expires_ms is None or self.consumers.all:
            self.idle_timer.cancel()
        else:
            self.idle_timer.set(self.scheduler.now_ms + expires_ms + 1)

    def is_unknown_to_owner(self) -> bool:
        """This node may have heard of a new queue before its home has."""
        return self.remote is not None and self.committed is not None and not self.committed.done

    def require_known_to_owner(self) -> None:
        if self.committed is not None and self.is_unknown_to_owner():
            raise NotYetError(self.committed)

    def require_no_pending_delete(self) -> None:
        if self.pending_delete is not None:
            raise NotYetError(self.pending_delete)

    def holds_lease(self) -> bool:
        """Whether no other copy can be serving the queue. If not, a commit will wake it."""
        shipper = self.backlog.replicator
        return shipper is None or shipper.holds_lease()

    def barrier(self) -> Future:
        """Return the commit that an answer must wait for, even if nothing has changed."""
        shipper = self.backlog.replicator
        return self.backlog.committed() if shipper is None else shipper.barrier()

    def expiry_ms(self) -> i64:
        """The time before which a message's deadline has passed."""
        now_ms, deferred = self.scheduler.now_ms, self.deferred_drops
        return now_ms if deferred is None else min(now_ms, deferred.since_ms)

    def on_commit(self) -> None:
        self.mark_changed()
        self.backlog.wake_readers()

    def require_undamaged(self) -> None:
        if self.down_reason is not None:
            raise not_found(f"{self.description()} is down: {self.down_reason}")
        damage = self.backlog.damage
        if damage is not None:
            raise precondition_failed(
                f"{self.description()} is stopped: {damage}; see 'leveret check --repair'"
            )

    # Features

    def open_dead_letterer(self) -> DeadLetterer:
        if self.dead_letterer is None:
            self.dead_letterer = DeadLetterer(self)
        return self.dead_letterer

    def open_delays(self) -> Delays:
        if self.delays is None:
            self.delays = Delays(self)
        return self.delays

    def open_forwarder(self) -> Forwarder:
        if self.forwarder is None:
            self.forwarder = Forwarder(self)
        return self.forwarder

    def open_keep_alive(self) -> KeepAlive:
        if self.keep_alive is None:
            self.keep_alive = KeepAlive(self)
        return self.keep_alive

    def defer_drops(self) -> None:
        if self.deferred_drops is None:
            self.deferred_drops = DeferredDrops(self)
        self.deferred_drops.defer()

    def open_order(self) -> SubqueueOrder:
        if self.order is None:
            self.order = PriorityOrder(self.backlog, self.options.priority_max)
        return self.order

    def use(self, backlog: Backlog) -> None:
        self.backlog, self.main_subqueue = backlog, backlog.subqueue(MAIN_SUBQUEUE)
        self.outbox, self.order, self.stopped = backlog.subqueues.get(OUTBOX_SUBQUEUE), None, False

    def _read_ended(self) -> None:
        self.mark_changed()
        if self.expiry is not None:
            self.expiry.look_again()
        if self.delays is not None:
            self.delays.look_again()

    def expire(self) -> None:
        if self.delayed() or self.moving_count():
            self.open_keep_alive().has_expired = True
        elif (
            self.expiry is not None
            and self.has_dead_letter_target(EXPIRED)
            and self.expiry.is_behind()
        ):
            self.restart_idle_timer()  # Messages that expired before the queue are dead-lettered first.
        elif not self.vhost.broker.stopping:
            self.vhost.expire_queue(self)

    def _stop_if_damaged(self) -> None:
        if not self.deleted and not self.stopped:
            self.stopped = True
            _log.error(
                "%r has stopped delivering: %s. Stop the broker and run 'leveret check --repair'.",
                self.description(),
                self.backlog.damage,
            )
            self.cancel_consumers()

    def cancel_consumers(self) -> None:
        for consumer in reversed(list(self.consumers.all)):
            self.consumers.remove(consumer)
            consumer.revoke()
        if self.limit is not None:
            self.limit.stop_waiting()
