"""A queue: its lanes, its consumers, and whichever features its arguments turn on.

`intake` brings messages in and `delivery` hands them out. `fittings` turns the features on and off,
`updating` runs them, and `ending` takes a queue out of service.
"""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Final, final

from mypy_extensions import i64

from leveret.broker import fittings
from leveret.broker.binding import Destination
from leveret.broker.consumers import Consumer, Consumers
from leveret.broker.counts import Counts
from leveret.broker.discards import PURGED, QUEUE_DELETED, Discards
from leveret.broker.errors import access_refused, describe, not_found, precondition_failed
from leveret.broker.exchange import Exchange
from leveret.broker.features.courier import Courier
from leveret.broker.features.deduplication import Deduplication
from leveret.broker.features.deferred_drops import DeferredDrops
from leveret.broker.features.exits import RETRY, TO_THE_BACK, Exits
from leveret.broker.features.expiry import Expiry
from leveret.broker.features.groups import Groups
from leveret.broker.features.keep_alive import KeepAlive
from leveret.broker.features.length import LengthLimit
from leveret.broker.features.order import LaneOrder, Priorities
from leveret.broker.features.origins import PARKED_QUEUE
from leveret.broker.features.waiting import Waiting
from leveret.broker.queue_options import REJECT_PUBLISH_DLX, QueueOptions
from leveret.broker.remote import Remote
from leveret.broker.updating import run_features
from leveret.message.headers import DELIVERY_LIMIT, EXPIRED
from leveret.message.message import NO_TTL, Message
from leveret.runtime.pending import NotYetError, Pending
from leveret.runtime.scheduler import NEVER, Timer
from leveret.storage.backlog import Backlog
from leveret.storage.entry import Entry
from leveret.storage.lane import Lane
from leveret.storage.lane_keys import (
    MAIN_LANE,
    OUTBOX_LANE,
)

if TYPE_CHECKING:
    from leveret.broker.client import Client
    from leveret.broker.vhost import VirtualHost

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
        self.owner = owner  # Of an exclusive queue.
        self.auto_delete = auto_delete
        self.arguments = arguments
        self.declared_options = self.options = options  # The latter with its policies.
        self.counts = Counts()
        self.borrowers: list[Pending] = []  # Moves, which hold ready messages until they end.
        self.unacked: i64 = 0
        self.unacked_bytes: i64 = 0
        self.consumer_timeout_ms: i64 = 0
        self.consumers = Consumers(options.single_active_consumer)
        self.backlog = vhost.broker.store.backlog(record_id, self.stored)
        self.lane = self.backlog.lane(MAIN_LANE)
        self.outbox: Lane | None = self.backlog.lanes.get(OUTBOX_LANE)
        self.order: LaneOrder | None = None
        self.scheduler = vhost.broker.scheduler
        self.delayed_exchange: Exchange | None = None  # Whose waiting messages these are.
        self.home: str = vhost.broker.options.node_name
        self.remote: Remote | None = None  # If its home is another node.
        self.is_replicated = False  # Then its home is its leader.
        self.loss: str | None = None  # Why its messages are not on this node, if they should be.
        self.doom: Pending | None = None  # While the cluster agrees on its deletion.
        self.is_sealed = False  # It was found empty for that, and must stay so.
        self.is_closing = False  # It sends on its dead letters for that, and makes no new ones.
        self.takes_all = True  # Nothing may refuse or divert a message.
        self.stopped = False  # By damage.
        self.ttl_ms: i64 = NO_TTL
        self.counts_deliveries = False
        self.limit: LengthLimit | None = None
        self.expiry: Expiry | None = None
        self.waiting: Waiting | None = None
        self.groups: Groups | None = None
        self.deduplication: Deduplication | None = None
        self.courier: Courier | None = None
        self.exits: Exits | None = None
        self.deferred_drops: DeferredDrops | None = None
        self.keep_alive: KeepAlive | None = None
        self.lease: Timer | None = None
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
        fittings.fit_lanes(self)
        self.configure(self.options)
        if self.backlog.ready:  # Recovered messages may have deadlines.
            self.note_ready(0)

    def configure(self, options: QueueOptions) -> None:
        """A new TTL is for the messages that arrive from now on, as in RabbitMQ."""
        self.options = options
        self.consumer_timeout_ms = options.consumer_timeout_ms or 0
        if self._started and self.vhost.broker.peers is not None:
            self.vhost.broker.peers.note_options(self)
        if not self._started or self.remote is not None:
            return
        fittings.fit(self)
        self.renew_lease()
        self.retry_letters()
        if self.backlog.ready or self.waiting is not None:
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
        waiting = self.waiting
        return i64(0) if waiting is None else waiting.count()

    def delayed_bytes(self) -> i64:
        waiting = self.waiting
        return i64(0) if waiting is None else waiting.size()

    def outbox_ready(self) -> i64:
        outbox = self.outbox
        return i64(0) if outbox is None else outbox.ready

    def held_letters(self) -> i64:
        """How many dead letters or due messages await a route or a target."""
        courier = self.courier
        return self.outbox_ready() + (i64(0) if courier is None else courier.count)

    def held_letter_bytes(self) -> i64:
        outbox, courier = self.outbox, self.courier
        size = i64(0) if outbox is None else outbox.ready_bytes
        return size + (i64(0) if courier is None else courier.size)

    def unreleased(self) -> i64:
        """How many messages a delayed exchange holds: not yet due, or on their way to a queue."""
        return self.delayed() + self.held_letters()

    def letters_under_way(self) -> i64:
        """How many messages are held, or are about to be moved."""
        exits = self.exits
        return self.held_letters() + (i64(0) if exits is None else exits.waiting())

    def is_ending(self) -> bool:
        return self.deleted or self.is_closing

    def retries_letters(self) -> bool:
        return self.options.retries_dead_letters and not self.is_ending()

    def retry_letters(self) -> None:
        if self.outbox_ready():
            self.open_exits().retry_now()
        if self.courier is not None:
            self.courier.retry_now()

    def settled_count(self) -> i64:
        """How many are ready, once those that were requeued are back."""
        returning = self.exits is not None and self.exits.returning > 0
        if returning and not self.stopped and not self.vhost.broker.store.space.scarce:
            raise NotYetError(self.backlog.next_progress())
        return self.ready()

    def holds_stuck_letters(self) -> bool:
        if self.courier is not None and self.courier.is_stuck():
            return True
        return self.exits is not None and self.exits.outbox_scan.is_stuck

    def discards(self) -> Discards:
        if self._discards is None:
            self._discards = Discards(self.vhost.discards)
        return self._discards

    def discarded_by_cause(self) -> dict[str, int]:
        """Unlike `discards`, it leaves nothing behind in a queue that has had none."""
        return {} if self._discards is None else self._discards.by_cause

    def keeps(self, message: Message) -> bool:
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

    def passes_on_refused(self) -> bool:
        options = self.options
        return options.overflow == REJECT_PUBLISH_DLX and options.dead_letter_exchange is not None

    def lane_for(self, message: Message) -> Lane:
        """Groups need one lane, since priority must not reorder them."""
        if self.order is None or self.groups is not None:
            return self.lane
        return self.order.lane_for(message)

    def note_ready(self, deadline_ms: i64) -> None:
        self.mark_changed()
        if deadline_ms != NEVER and not self.deleted:
            if self.expiry is None:
                self.expiry = Expiry(self, self.scheduler)
            self.expiry.watch(deadline_ms)

    # Consumers

    def add_consumer(self, consumer: Consumer) -> None:
        self.require_undamaged()
        self.require_fate_known()
        if not self.consumers.admits(consumer.exclusive):
            raise access_refused(f"{self.description()} in exclusive use")
        self.consumers.add(consumer)
        self.renew_lease()

    def remove_consumer(self, consumer: Consumer) -> Pending | None:
        self.consumers.remove(consumer)
        if self.auto_delete and not self.consumers.all and not self.vhost.broker.stopping:
            return self.delete_as_unused()
        self.renew_lease()
        return None

    def delete_as_unused(self) -> Pending | None:
        """Delete an auto-delete queue, unless a message that is not yet due keeps it alive."""
        exits, has_retries = self.exits, self.options.backoff is not None
        if not self.delayed() and not (has_retries and exits is not None and exits.returning > 0):
            return self.vhost.delete_unused_queue(self)
        self.open_keep_alive().is_unused = True
        self.renew_lease()
        return None

    # What becomes of a taken entry

    def settle(self, entry: Entry) -> None:
        entry.lane.settle(entry)
        if self.groups is not None:
            self.groups.note_settled(entry)
        if self.deduplication is not None:
            self.deduplication.note_settled()
        if self.keep_alive is not None:
            self.mark_changed()

    def replace(self, old: Entry, new: Entry, message: Message) -> None:
        """Its message has been given another place in this queue."""
        if self.groups is not None:
            self.groups.note_move(old, new)
        if self.deduplication is not None:
            self.deduplication.note_move(message, old, new)
        old.lane.settle(old)

    def put_back(self, entry: Entry) -> None:
        if self.deleted:
            self.expel(entry, QUEUE_DELETED)
            return
        entry.lane.put_back(entry)
        if self.groups is not None:
            self.groups.note_return(entry)
        self.note_return(entry)

    def note_return(self, entry: Entry) -> None:
        if self.order is not None:
            self.order.note_return(entry.lane)
        self.note_ready(entry.deadline_ms)

    def requeue(self, entry: Entry, asked: bool, failed: bool) -> None:
        """The end of a channel is not `asked`. A nack has not `failed`."""
        reason = None if self.deleted else self.requeue_exit(entry, asked, failed)
        if reason is None:
            self.put_back(entry)
        else:
            self.open_exits().add(entry, reason)

    def requeue_exit(self, entry: Entry, asked: bool, failed: bool) -> str | None:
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

    def is_past_delivery_limit(self, entry: Entry) -> bool:
        limit = self.options.delivery_limit
        return limit is not None and int(entry.deliveries) > limit

    def expel(self, entry: Entry, reason: str) -> None:
        """Dead-letter it, or discard it if the queue has no exchange for that."""
        if self.deleted or not self.moves_on(reason):
            self.settle(entry)
            self.discards().count(QUEUE_DELETED if self.deleted else reason)
        else:
            self.open_exits().add(entry, reason)

    def moves_on(self, reason: str) -> bool:
        return self.options.dead_letter_exchange is not None or reason == DELIVERY_LIMIT

    def can_expel(self, for_consumer: bool = False) -> bool:
        return not self.is_closing and (self.exits is None or self.exits.has_room(for_consumer))

    # Upkeep

    def purge(self) -> Pending | None:
        self.discards().count(PURGED, self.ready() + self.delayed())
        for lane in self.backlog.lanes.values():
            if lane.ready and lane.served:
                lane.purge()
        if self.waiting is not None:
            self.waiting.purge()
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

    def renew_lease(self) -> None:
        expires_ms = self.options.expires_ms
        if self.lease is None:
            return
        if expires_ms is None or self.consumers.all:
            self.lease.cancel()
        else:
            self.lease.set(self.scheduler.now_ms + expires_ms + 1)

    def is_unknown_at_home(self) -> bool:
        """This node may have heard of a new queue before its home has."""
        return self.remote is not None and self.committed is not None and not self.committed.done

    def require_known_at_home(self) -> None:
        if self.committed is not None and self.is_unknown_at_home():
            raise NotYetError(self.committed)

    def require_fate_known(self) -> None:
        if self.doom is not None:
            raise NotYetError(self.doom)

    def holds_lease(self) -> bool:
        """Whether no other copy can be serving the queue. If not, a commit will wake it."""
        shipper = self.backlog.shipper
        return shipper is None or shipper.holds_lease()

    def barrier(self) -> Pending:
        """Return the commit that an answer must wait for, even if nothing has changed."""
        shipper = self.backlog.shipper
        return self.backlog.committed() if shipper is None else shipper.barrier()

    def expiry_ms(self) -> i64:
        """The time before which a message's deadline has passed."""
        now_ms, deferred = self.scheduler.now_ms, self.deferred_drops
        return now_ms if deferred is None else min(now_ms, deferred.since_ms)

    def note_commit(self) -> None:
        self.mark_changed()
        self.backlog.wake_readers()

    def require_undamaged(self) -> None:
        if self.loss is not None:
            raise not_found(f"{self.description()} is down: {self.loss}")
        damage = self.backlog.damage
        if damage is not None:
            raise precondition_failed(
                f"{self.description()} is stopped: {damage}; see 'leveret check --repair'"
            )

    # Features

    def open_exits(self) -> Exits:
        if self.exits is None:
            self.exits = Exits(self)
        return self.exits

    def open_waiting(self) -> Waiting:
        if self.waiting is None:
            self.waiting = Waiting(self)
        return self.waiting

    def open_courier(self) -> Courier:
        if self.courier is None:
            self.courier = Courier(self)
        return self.courier

    def open_keep_alive(self) -> KeepAlive:
        if self.keep_alive is None:
            self.keep_alive = KeepAlive(self)
        return self.keep_alive

    def defer_drops(self) -> None:
        if self.deferred_drops is None:
            self.deferred_drops = DeferredDrops(self)
        self.deferred_drops.defer()

    def open_order(self) -> LaneOrder:
        if self.order is None:
            self.order = Priorities(self.backlog, self.options.priority_max)
        return self.order

    def use(self, backlog: Backlog) -> None:
        self.backlog, self.lane = backlog, backlog.lane(MAIN_LANE)
        self.outbox, self.order, self.stopped = backlog.lanes.get(OUTBOX_LANE), None, False

    def _read_ended(self) -> None:
        self.mark_changed()
        if self.expiry is not None:
            self.expiry.look_again()
        if self.waiting is not None:
            self.waiting.look_again()

    def expire(self) -> None:
        if self.delayed() or self.letters_under_way():
            self.open_keep_alive().has_expired = True
        elif self.expiry is not None and self.moves_on(EXPIRED) and self.expiry.is_behind():
            self.renew_lease()  # Messages that expired before the queue are dead-lettered first.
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
            self.let_go()

    def let_go(self) -> None:
        for consumer in reversed(list(self.consumers.all)):
            self.consumers.remove(consumer)
            consumer.revoke()
        if self.limit is not None:
            self.limit.stop_waiting()
