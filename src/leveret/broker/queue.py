"""A queue: its lanes, its consumers, and whichever features its arguments turn on."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Final, final

from mypy_extensions import i64

from leveret.broker.binding import Destination
from leveret.broker.consumers import Consumer, Consumers
from leveret.broker.counts import Counts
from leveret.broker.discards import PURGED, QUEUE_DELETED, REFUSED, Discards
from leveret.broker.errors import access_refused, describe, precondition_failed
from leveret.broker.features.exits import TO_THE_BACK, Exits
from leveret.broker.features.expiry import Expiry
from leveret.broker.features.length import LengthLimit
from leveret.broker.features.order import MAIN_LANE, OUTBOX_LANE, LaneOrder, Priorities
from leveret.broker.features.origins import PARKED_QUEUE, Origins
from leveret.broker.queue_options import DROP_HEAD, REJECT_PUBLISH_DLX, QueueOptions
from leveret.broker.receipt import Receipt
from leveret.message.headers import DELIVERY_LIMIT, EXPIRED, MAXLEN, with_headers
from leveret.message.message import NO_TTL, Message
from leveret.message.table import encode_value
from leveret.runtime.pending import NotYetError, Pending
from leveret.runtime.scheduler import NEVER, Timer
from leveret.storage.entry import READY, Entry
from leveret.storage.lane import Lane

if TYPE_CHECKING:
    from leveret.broker.client import Client
    from leveret.broker.vhost import VirtualHost

_INLINE_WORK: Final = 4096
_PACED_BYTES_PER_MS: Final = 128 << 10  # Lets a socket catch up with large messages.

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
        self._scheduler = vhost.broker.scheduler
        self._changed = False
        self._stopped = False
        self._ttl_ms: i64 = NO_TTL
        self._counts_deliveries = False
        self._limit: LengthLimit | None = None
        self._expiry: Expiry | None = None
        self._exits: Exits | None = None
        self._lease: Timer | None = None
        self._discards: Discards | None = None

    def start(self) -> None:
        self.backlog.on_progress = self._read_ended
        if self.name == PARKED_QUEUE:
            self.order = Origins(self.backlog)
        elif self.options.priority_max:
            self.order = Priorities(self.backlog, self.options.priority_max)
        self.configure(self.options)
        if self.outbox is not None:
            self._open_exits()
        if self.backlog.ready:  # Recovered messages may have deadlines.
            self.note_ready(0)

    def configure(self, options: QueueOptions) -> None:
        """A new TTL is for the messages that arrive from now on, as in RabbitMQ."""
        self.options = options
        self._ttl_ms = NO_TTL if options.message_ttl_ms is None else options.message_ttl_ms
        self._counts_deliveries = options.quorum or options.delivery_limit is not None
        self.consumer_timeout_ms = options.consumer_timeout_ms or 0
        bytes_max, overflow = options.bytes_max, options.overflow
        if self.name == PARKED_QUEUE:
            overflow = DROP_HEAD
            if bytes_max is None:
                bytes_max = self.vhost.broker.limits.parked_bytes_max
        if self._limit is not None:
            self._limit.stop_waiting()
            self._limit = None
        if options.length_max is not None or bytes_max is not None:
            self._limit = LengthLimit(self, options.length_max, bytes_max, overflow)
        if options.expires_ms is not None and self._lease is None:
            self._lease = Timer(self._scheduler, self._lease_ended)
        self.renew_lease()
        if self.backlog.ready:
            self.mark_changed()

    def description(self) -> str:
        return describe("queue", self.name, self.vhost.name)

    def ready(self) -> i64:
        return self.backlog.ready - self.outbox_ready()

    def ready_bytes(self) -> i64:
        outbox = self.outbox
        return self.backlog.ready_bytes - (0 if outbox is None else outbox.ready_bytes)

    def outbox_ready(self) -> i64:
        outbox = self.outbox
        return 0 if outbox is None else outbox.ready

    def holds_stuck_letters(self) -> bool:
        return self._exits is not None and self._exits.stuck

    def discards(self) -> Discards:
        if self._discards is None:
            self._discards = Discards(self.vhost.discards)
        return self._discards

    def discarded_by_cause(self) -> dict[str, int]:
        """Unlike `discards`, it leaves nothing behind in a queue that has had none."""
        return {} if self._discards is None else self._discards.by_cause

    def keeps(self, message: Message) -> bool:
        """Whether this queue's copy of the message outlives a restart."""
        return self.stored and (message.persistent or self.options.quorum)

    def parks(self) -> bool:
        return self.options.parks and self.name != PARKED_QUEUE

    # Messages coming in

    def refuses(self, messages: i64, size: i64, receipt: Receipt | None = None) -> bool:
        limit = self._limit
        if limit is None or not limit.refuses(messages, size):
            return False
        self._expire_if_overdue()
        self._dispatch_before_dropping(receipt)
        return limit.refuses(messages, size)

    def is_full_for(self, size: i64) -> bool:
        """Whether one more message would be refused, or would push another out."""
        limit = self._limit
        if limit is not None and limit.is_passed_by(1, size):
            self._dispatch_before_dropping(None)
        return limit is not None and limit.is_passed_by(1, size)

    def may_refuse(self) -> bool:
        return self._limit is not None and not self._limit.drops_head

    def passes_on_refused(self) -> bool:
        options = self.options
        return options.overflow == REJECT_PUBLISH_DLX and options.dead_letter_exchange is not None

    def offer(self, message: Message, receipt: Receipt) -> None:
        if self._limit is None or not self.refuses(1, message.size(), receipt):
            self.enqueue(message, receipt)
            return
        receipt.refused = True
        if self.passes_on_refused():
            self._open_exits().turn_away(message, MAXLEN)
        else:
            self.discards().count(REFUSED)

    def enqueue(self, message: Message, receipt: Receipt) -> None:
        ttl_ms = message.ttl_ms
        if ttl_ms == NO_TTL or 0 <= self._ttl_ms < ttl_ms:
            ttl_ms = self._ttl_ms
        deadline_ms = i64(NEVER) if ttl_ms == NO_TTL else self._scheduler.now_ms + ttl_ms
        lane = self.lane if self.order is None else self.order.lane_for(message)
        durable = self.keeps(message)
        self.counts.publish += 1
        entry = lane.push(message, deadline_ms, durable, 0)
        if durable and receipt.wants_commit:
            receipt.commit = self.backlog.committed()
        self.note_ready(deadline_ms)
        if ttl_ms == 0:
            self._dispatch_before_dropping(receipt)
            if entry.state == READY:
                lane.withdraw(entry)
                self.expel(entry, EXPIRED)
        limit = self._limit
        if limit is not None and limit.needs_trim() and not self._stopped:
            self._expire_if_overdue()
            self._dispatch_before_dropping(receipt)
            limit.trim(_INLINE_WORK)
            if limit.needs_trim():
                receipt.pause = limit.trimmed()

    def note_ready(self, deadline_ms: i64) -> None:
        self.mark_changed()
        if deadline_ms != NEVER and not self.deleted:
            if self._expiry is None:
                self._expiry = Expiry(self, self._scheduler)
            self._expiry.watch(deadline_ms)

    # Messages going out

    def add_consumer(self, consumer: Consumer) -> None:
        self.require_undamaged()
        if not self.consumers.admits(consumer.exclusive):
            raise access_refused(f"{self.description()} in exclusive use")
        self.consumers.add(consumer)
        self.renew_lease()

    def remove_consumer(self, consumer: Consumer) -> Pending | None:
        self.consumers.remove(consumer)
        if self.auto_delete and not self.consumers.all and not self.vhost.broker.stopping:
            return self.vhost.delete_queue(self)
        self.renew_lease()
        return None

    def get(self, taker: Consumer) -> bool:
        """Give the next message to `taker`. False if there is none."""
        self.renew_lease()
        entry = self.take()
        if entry is not None:
            self._hand_over(entry, taker, True)
        return entry is not None

    def take(self) -> Entry | None:
        """The next message, without delivering it. It must be settled or put back."""
        self.require_undamaged()
        if self._limit is not None and self._limit.needs_trim():
            raise NotYetError(self._limit.trimmed())
        entry = self._take_next()
        if entry is None and self.settled_count():
            self.mark_changed()
            raise NotYetError(self.backlog.next_progress())
        return entry

    def settled_count(self) -> i64:
        """How many are ready, once those that were requeued are back."""
        returning = self._exits is not None and self._exits.returning > 0
        if returning and not self._stopped and not self.vhost.broker.store.space.scarce:
            raise NotYetError(self.backlog.next_progress())
        return self.ready()

    def put_back(self, entry: Entry) -> None:
        if self.deleted:
            self.expel(entry, QUEUE_DELETED)
            return
        entry.lane.put_back(entry)
        self.note_return(entry)

    def note_return(self, entry: Entry) -> None:
        if self.order is not None:
            self.order.note_return(entry.lane)
        self.note_ready(entry.deadline_ms)

    def requeue(self, entry: Entry, asked: bool) -> None:
        """`asked` tells a nack from the end of a channel."""
        reason = None if self.deleted else self.requeue_exit(entry, asked)
        if reason is None:
            self.put_back(entry)
        else:
            self._open_exits().add(entry, reason)

    def requeue_exit(self, entry: Entry, asked: bool) -> str | None:
        """Why a requeue would move the message, if it would."""
        limit = self.options.delivery_limit
        if limit is not None:
            return DELIVERY_LIMIT if int(entry.deliveries) > limit else None
        return TO_THE_BACK if asked and self.options.quorum else None

    def expel(self, entry: Entry, reason: str) -> None:
        """Dead-letter a taken entry, or discard it if the queue has no exchange for that."""
        if self.deleted:
            entry.lane.settle(entry)
            self.discards().count(QUEUE_DELETED)
        elif self.moves_on(reason):
            self._open_exits().add(entry, reason)
        else:
            entry.lane.settle(entry)
            self.discards().count(reason)

    def moves_on(self, reason: str) -> bool:
        return self.options.dead_letter_exchange is not None or reason == DELIVERY_LIMIT

    def move_now(self, entry: Entry, message: Message, reason: str) -> None:
        self._open_exits().move(entry, message, reason)

    def can_expel(self, for_consumer: bool = False) -> bool:
        return self._exits is None or self._exits.has_room(for_consumer)

    def purge(self) -> Pending | None:
        self.discards().count(PURGED, self.ready())
        for lane in self.backlog.lanes.values():
            if lane.ready and lane is not self.outbox:
                lane.purge()
        self.backlog.damage = None
        self._stopped = False
        self.mark_changed()
        return self.backlog.committed() if self.stored else None

    # Upkeep

    def mark_changed(self) -> None:
        if not self._changed:
            self._changed = True
            self.vhost.broker.dispatcher.add(self)

    def update(self, work_max: i64) -> i64:
        """Do what changes have made due: moves, expiry, trimming, deliveries. Returns the work."""
        self._changed = False
        if self.backlog.damage is not None:
            self._stop_if_damaged()
            return 0
        work: i64 = 0
        exits, expiry, limit = self._exits, self._expiry, self._limit
        if exits is not None:
            work += exits.run(work_max)
        if expiry is not None and expiry.due and self.can_expel():
            work += expiry.sweep(1 + work_max // 2)
        if limit is not None:
            work += limit.trim(work_max)
        if not self.deleted and (limit is None or not limit.needs_trim()):
            work += self._dispatch(work_max)
        if work >= work_max:
            self.mark_changed()
        if exits is not None and work:
            self.backlog.wake_readers()
        return work

    def renew_lease(self) -> None:
        expires_ms = self.options.expires_ms
        if self._lease is None:
            return
        if expires_ms is None or self.consumers.all:
            self._lease.cancel()
        else:
            self._lease.set(self._scheduler.now_ms + expires_ms + 1)

    def end(self) -> None:
        """It has been deleted. Only the dead letters that it has already made still move."""
        self._let_go()
        if self._lease is not None:
            self._lease.retire()
        if self._expiry is not None:
            self._expiry.stop()
        self._lease = self._expiry = self._limit = None
        if self._exits is not None:
            self._exits.retry_now()

    def has_letters_to_send(self) -> bool:
        exits = self._exits
        has_any = exits is not None and exits.waiting() + self.outbox_ready() > 0
        return has_any and self.backlog.damage is None

    def drop(self) -> None:
        lost = self.backlog.ready
        if self._exits is not None:
            lost += self._exits.waiting()
            self._exits.stop()
            self._exits = None
        self.discards().count(QUEUE_DELETED, lost)
        self.backlog.drop()

    def _dispatch(self, work_max: i64) -> i64:
        work: i64 = 0
        consumers = self.consumers
        while self.backlog.ready and work < work_max:
            consumer = consumers.next_with_room()
            if consumer is None:
                break
            entry = self._take_next()
            if entry is None:
                break
            consumers.end_turn(consumer)
            work += 1 + (i64(entry.size) >> 10)
            self._hand_over(entry, consumer, False)
        return work

    def _dispatch_before_dropping(self, receipt: Receipt | None) -> None:
        """A consumer that only waits for its socket is given more than its usual share."""
        work = self._dispatch(_INLINE_WORK)
        while self.ready() and work < _INLINE_WORK:
            consumer = self.consumers.next_with_slack()
            entry = None if consumer is None else self._take_next()
            if consumer is None or entry is None:
                return
            work += 1 + (i64(entry.size) >> 10)
            if receipt is not None and entry.size >= _PACED_BYTES_PER_MS:
                receipt.pause = self._scheduler.sleep(i64(entry.size) // _PACED_BYTES_PER_MS)
            self._hand_over(entry, consumer, False)

    def _take_next(self) -> Entry | None:
        """None if nothing is ready, or if it must first be read or make way."""
        while self.ready() and self.can_expel(True):
            lane = self.lane if self.order is None else self.order.next_lane()
            entry = lane.peek()
            if entry is None:
                break
            lane.take(entry)
            if entry.deadline_ms < self._scheduler.now_ms:
                self.expel(entry, EXPIRED)
            elif self._counts_deliveries and self.requeue_exit(entry, False) is not None:
                self.expel(entry, DELIVERY_LIMIT)  # Its last delivery was cut short by a crash.
            else:
                return entry
        return None

    def _hand_over(self, entry: Entry, consumer: Consumer, pulled: bool) -> None:
        lane, message = entry.lane, entry.message
        assert message is not None
        redelivered = entry.position < lane.delivered_until
        if not redelivered:
            lane.delivered_until = entry.position + 1
        if self._counts_deliveries:
            earlier = int(entry.deliveries)
            redelivered = redelivered or earlier > 0
            if earlier or pulled:
                message = with_headers(message, {"x-delivery-count": encode_value(earlier)})
            lane.count_delivery(entry)
        consumer.deliver(entry, message, redelivered)

    def _expire_if_overdue(self) -> None:
        expiry = self._expiry
        if expiry is not None and expiry.is_overdue() and self.can_expel() and not self._stopped:
            expiry.sweep(_INLINE_WORK)
            self.mark_changed()

    def _open_exits(self) -> Exits:
        if self._exits is None:
            self._exits = Exits(self)
        return self._exits

    def _read_ended(self) -> None:
        self.mark_changed()
        if self._expiry is not None:
            self._expiry.look_again()

    def _lease_ended(self) -> None:
        if not self.vhost.broker.stopping:
            self.vhost.delete_queue(self)

    def require_undamaged(self) -> None:
        damage = self.backlog.damage
        if damage is not None:
            raise precondition_failed(
                f"{self.description()} is stopped: {damage}; see 'leveret check --repair'"
            )

    def _stop_if_damaged(self) -> None:
        if not self.deleted and not self._stopped:
            self._stopped = True
            _log.error(
                "%r has stopped delivering: %s. Stop the broker and run 'leveret check --repair'.",
                self.description(),
                self.backlog.damage,
            )
            self._let_go()

    def _let_go(self) -> None:
        for consumer in reversed(list(self.consumers.all)):
            self.consumers.remove(consumer)
            consumer.revoke()
        if self._limit is not None:
            self._limit.stop_waiting()
