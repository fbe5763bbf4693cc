"""The base of a local queue: it holds the subqueues and the features, and connects the two.

A message is ready, delayed or taken. A taken one ends up removed, put back, or moved. This file
makes those changes and calls the features' hooks for them. `LocalQueue` adds the operations.
"""

from typing import TypeVar

from mypy_extensions import i32, i64

from leveret.broker.discards import QUEUE_DELETED
from leveret.broker.queue.backend import QueueBackend, RequeueCause
from leveret.broker.queue.due_times import take_retry_time
from leveret.broker.queue.feature import NO_FEATURES, Feature, FeatureSet
from leveret.broker.queue.features.auto_delete import AutoDelete, AutoDeleteContext
from leveret.broker.queue.features.deferred_drops import DeferredDrops
from leveret.broker.queue.features.delays import DelayContext, Delays
from leveret.broker.queue.features.expiry import Expiry
from leveret.broker.queue.features.filtering import Filtering, FilteringContext
from leveret.broker.queue.features.groups import GroupContext
from leveret.broker.queue.features.history import NO_CONSUMER, History, outcome_of_death
from leveret.broker.queue.features.length_limit import LengthLimit, LimitContext
from leveret.broker.queue.features.registry import order_of
from leveret.broker.queue.features.tenants.fair_delivery import FairDelivery
from leveret.broker.queue.lifecycle import RUNNING, is_draining_to_delete
from leveret.broker.queue.local.order import PriorityOrder, SubqueueOrder
from leveret.broker.queue.loops import LoopWatch
from leveret.broker.queue.moves.dead_letterer import (
    RETRY,
    TO_THE_BACK,
    TO_THE_FRONT,
    TO_THE_HISTORY,
    DeadLetterContext,
    DeadLetterer,
)
from leveret.broker.queue.moves.mover import Mover
from leveret.broker.queue.queue import Queue
from leveret.message.headers import DELIVERY_LIMIT, REJECTED
from leveret.message.message import DELIVER_AT, NO_PRIORITY, NO_TTL, Message
from leveret.message.table import split_table
from leveret.runtime.scheduler import NEVER
from leveret.storage.entry import QueueEntry
from leveret.storage.queue.backlog import Backlog
from leveret.storage.queue.subqueue import Subqueue
from leveret.storage.subqueue_keys import MAIN_SUBQUEUE

_F = TypeVar("_F", bound=Feature)


class FeatureHost(
    QueueBackend,
    AutoDeleteContext,
    DeadLetterContext,
    DelayContext,
    FilteringContext,
    GroupContext,
    LimitContext,
):
    """Calls a queue's features at their hooks. Each sees it only through one of the contexts."""

    def __init__(self, queue: Queue, backlog: Backlog) -> None:
        super().__init__(queue.vhost.dispatcher)
        self.queue = queue
        self.vhost = queue.vhost
        self.broker = queue.vhost.context
        self.scheduler = queue.scheduler
        self.backlog = backlog
        self.options = queue.options
        self.ttl_ms: i64 = NO_TTL
        self.main_subqueue = backlog.subqueue(MAIN_SUBQUEUE)
        self.order: SubqueueOrder | None = None  # With None, the main subqueue is the only one.
        # Until a message names a priority, a quorum queue needs only its main subqueue.
        self._awaits_priority = queue.options.has_quorum_priorities
        self.features = NO_FEATURES
        self.has_features = False  # Testing this costs a message less than an empty loop does.
        # The members of `features` that the queue asks for more than their hooks.
        self.dead_letterer: DeadLetterer | None = None
        self.mover: Mover | None = None
        self.delays: Delays | None = None
        self.deferred_drops: DeferredDrops | None = None
        self.expiry: Expiry | None = None
        self.filtering: Filtering | None = None
        self.history: History | None = None
        self.limit: LengthLimit | None = None
        self.auto_delete: AutoDelete | None = None
        self.loops: LoopWatch | None = None

    # Features

    def add_feature(self, feature: _F) -> _F:
        self._set_features(sorted([*self.features.all, feature], key=order_of))
        return feature

    def remove_features(self, removed: list[Feature]) -> None:
        self._set_features([feature for feature in self.features.all if feature not in removed])
        for feature in removed:
            feature.stop()

    def open_dead_letterer(self) -> DeadLetterer:
        return self.dead_letterer or self.add_feature(DeadLetterer(self))

    def open_mover(self) -> Mover:
        return self.mover or self.add_feature(Mover(self))

    def open_delays(self) -> Delays:
        return self.delays or self.add_feature(Delays(self))

    def open_loop_watch(self) -> LoopWatch:
        if self.loops is None:
            self.loops = LoopWatch()
        return self.loops

    def open_order(self) -> SubqueueOrder:
        if self.order is None:
            self.order = PriorityOrder(self.backlog, self.options.priorities())
        return self.order

    def _set_features(self, members: list[Feature]) -> None:
        features = self.features = FeatureSet(members) if members else NO_FEATURES
        self.has_features = len(members) > 0
        self.dead_letterer = features.find(DeadLetterer)
        self.mover = features.find(Mover)
        self.delays = features.find(Delays)
        self.deferred_drops = features.find(DeferredDrops)
        self.expiry = features.find(Expiry)
        self.filtering = features.find(Filtering)
        self.history = features.find(History)
        self.limit = features.find(LengthLimit)
        self.auto_delete = features.find(AutoDelete)

    # Ready messages

    def subqueue_for(self, message: Message) -> Subqueue:
        if self._awaits_priority:
            if message.priority == NO_PRIORITY or not self._can_use_quorum_priorities():
                return self.main_subqueue
            self._awaits_priority = False
            self.open_order()
        # Priority must not reorder the messages of a group.
        if self.order is None or self.options.has_groups:
            return self.main_subqueue
        return self.order.subqueue_for(message)

    def _can_use_quorum_priorities(self) -> bool:
        # A leader on release 0.1 would serve only the main subqueue. An imported MQTT session
        # may have a quorum queue, and knows its messages by their positions in that subqueue.
        return not self.is_mqtt_session() and not self.scheduler.peer_clocks.may_be_outdated()

    def is_mqtt_session(self) -> bool:
        return self.queue.name.startswith("mqtt-subscription-")

    def push(self, subqueue: Subqueue, message: Message, deliveries: i32) -> QueueEntry:
        """Make a message ready at the end of a subqueue. Its TTL starts now."""
        ttl_ms = self.ttl_ms if message.ttl_ms == NO_TTL else self.ttl_with(message.ttl_ms)
        deadline_ms = i64(NEVER) if ttl_ms == NO_TTL else self.scheduler.now_ms + ttl_ms
        entry = subqueue.push(
            message, deadline_ms, durable=self.queue.persists(message), deliveries=deliveries
        )
        if self.has_features:
            for feature in self.features.on_enqueued:
                feature.on_enqueued(entry)
        self.on_ready(deadline_ms)
        return entry

    def ttl_with(self, message_ttl_ms: i64) -> i64:
        """Return the TTL of a message that has one of its own."""
        return self.ttl_ms if 0 <= self.ttl_ms < message_ttl_ms else message_ttl_ms

    def on_ready(self, deadline_ms: i64) -> None:
        self.mark_changed()
        if deadline_ms != NEVER and not self.queue.deleted:
            expiry = self.expiry
            if expiry is None:
                expiry = self.add_feature(Expiry(self))
            expiry.watch(deadline_ms)

    # Taken messages

    def remove(self, entry: QueueEntry) -> None:
        entry.subqueue.remove(entry)
        if self.has_features:
            for feature in self.features.on_removed:
                feature.on_removed(entry)
        if self.loops is not None:
            self.loops.on_removed(entry)
            if self.loops.is_idle(self.scheduler.now_ms):
                self.loops = None

    def remove_as(self, entry: QueueEntry, outcome: i64, consumer: bytes = b"") -> None:
        history = self.history
        if history is not None and history.wants(entry):
            message = entry.message
            if message is None:
                history.defer(entry, outcome, consumer)
                self.open_dead_letterer().add(entry, TO_THE_HISTORY)
                return
            history.add(entry, message, outcome, consumer)
        self.remove(entry)

    def remove_read(self, entry: QueueEntry, message: Message, reason: str) -> None:
        history = self.history
        if history is not None:
            if reason == TO_THE_HISTORY:
                history.add_deferred(entry, message)
            elif history.wants(entry):
                history.add(entry, message, outcome_of_death(reason), NO_CONSUMER)
        self.remove(entry)

    async def until_removed(self) -> None:
        last = None if self.history is None else self.history.last_deferred()
        while last is not None and self.history is not None and self.history.is_deferred(last):
            if self.backlog.damage is not None:
                return
            await self.backlog.next_progress()

    def note_consumer(self, entry: QueueEntry, consumer: bytes) -> None:
        if self.history is not None:
            self.history.note_consumer(entry, consumer)

    def put_back(self, entry: QueueEntry) -> None:
        entry.subqueue.put_back(entry)
        for feature in self.features.on_returned:
            feature.on_returned(entry)
        self._on_requeued(entry)

    def reject(self, entry: QueueEntry) -> None:
        self.dead_letter(entry, REJECTED)

    def requeue(self, entry: QueueEntry, cause: RequeueCause) -> None:
        reason = self.requeue_move_reason(entry, cause)
        self.count_requeue(entry, cause)
        if reason is None:
            subqueue = entry.subqueue
            if entry.position < subqueue.delivered_until:  # Or a filter has skipped others for it.
                subqueue.requeued_until = max(subqueue.requeued_until, entry.position + 1)
            self.put_back(entry)
        else:
            self.open_dead_letterer().add(entry, reason)

    def modify(self, entry: QueueEntry, cause: RequeueCause | None, headers: bytes) -> None:
        reason = REJECTED
        if cause is not None:
            is_delayed = DELIVER_AT[1:].decode() in split_table(headers)
            reason = self.requeue_move_reason(entry, cause) or TO_THE_FRONT
            if is_delayed and reason != DELIVERY_LIMIT:
                reason = RETRY
            self.count_requeue(entry, cause)
        if reason == REJECTED and not self.options.has_dead_letter_target(reason):
            self.reject(entry)
        else:
            self.open_dead_letterer().add_modified(entry, reason, headers)

    def count_failure(self, entry: QueueEntry) -> None:
        # Release 0.1 would read a stored failure as millions of deliveries.
        if self.options.failure_limit is None and not self.scheduler.peer_clocks.may_be_outdated():
            entry.subqueue.count_failure(entry)

    def requeue_move_reason(self, entry: QueueEntry, cause: RequeueCause) -> str | None:
        """Return why a requeue would move a message, or None if it would put it back."""
        options = self.options
        is_limited_failure = self._is_limited_failure(cause)
        if self.is_past_delivery_limit(entry, 1 if is_limited_failure else 0):
            return DELIVERY_LIMIT
        backoff = options.backoff
        if backoff is not None and backoff.applies(failed=cause is not RequeueCause.NACK):
            return RETRY
        # A message that no limit would stop must not hold up those behind it for ever.
        if options.quorum and options.delivery_limit is None and not is_limited_failure:
            keeps_order = self.features.selector is not None or options.single_active_consumer
            if cause is not RequeueCause.SESSION_CLOSED and not keeps_order:
                return TO_THE_BACK
        return None

    def count_requeue(self, entry: QueueEntry, cause: RequeueCause) -> None:
        """Record a client's requeue. Call this after `requeue_move_reason`, and before any move."""
        self.open_loop_watch().on_requeued(entry, self.scheduler.now_ms)
        # The queue began to count after the delivery. Only the count flags a message that moves.
        is_uncounted = self.options.counts_deliveries and not entry.deliveries
        if is_uncounted and not (entry.is_stale() or entry.subqueue.dropped):
            entry.subqueue.count_delivery(entry)
        if self._is_limited_failure(cause):
            entry.subqueue.count_failure(entry)

    def is_past_delivery_limit(self, entry: QueueEntry, uncounted_failures: int) -> bool:
        limit = self.options.delivery_limit
        if limit is not None:
            return int(entry.delivery_count()) > limit
        limit = self.options.failure_limit
        return limit is not None and int(entry.failure_count()) + uncounted_failures > limit

    def _is_limited_failure(self, cause: RequeueCause) -> bool:
        """Return whether a requeue counts toward the default delivery limit."""
        if self.options.failure_limit is None or cause is RequeueCause.NACK:
            return False
        # Release 0.1 would read a stored failure as millions of deliveries.
        return not self.scheduler.peer_clocks.may_be_outdated()

    def dead_letter(self, entry: QueueEntry, reason: str) -> None:
        if self.queue.deleted or not self.options.has_dead_letter_target(reason):
            if self.history is None:
                self.remove(entry)
            else:
                self.remove_as(entry, outcome_of_death(reason))
            self.count_discard(QUEUE_DELETED if self.queue.deleted else reason)
        else:
            self.open_dead_letterer().add(entry, reason)

    def can_dead_letter(self) -> bool:
        return self.has_room_for_moves(for_consumer=False)

    def has_room_for_moves(self, *, for_consumer: bool) -> bool:
        if self.queue.state is not RUNNING and is_draining_to_delete(self.queue.state):
            return False
        return self.dead_letterer is None or self.dead_letterer.has_room(for_consumer=for_consumer)

    def enqueue_again(self, entry: QueueEntry, message: Message, reason: str) -> None:
        if reason == RETRY:
            backoff = self.options.backoff
            wait_ms = i64(0) if backoff is None else backoff.wait_ms(entry.delivery_count())
            message, wait_ms = take_retry_time(message, wait_ms, self.scheduler)
            # If a policy has only just asked for retries, its delivery has not been counted.
            deliveries = max(entry.deliveries, i32(1))
            new = self.open_delays().add_retry(message, self.scheduler.now_ms + wait_ms, deliveries)
        else:
            message.scan()  # A message that was read back from disk has not been scanned.
            subqueue, durable = self.subqueue_for(message), self.queue.persists(message)
            if reason == TO_THE_FRONT:
                subqueue = self.open_order().subqueue_for_due_retry(message)
                subqueue.delivered_until = subqueue.next_position + 1
            new = subqueue.push(
                message, entry.deadline_ms, durable=durable, deliveries=entry.deliveries
            )
            self._on_requeued(new)
        self.replace(entry, new, message)

    def replace(self, old: QueueEntry, new: QueueEntry, message: Message) -> None:
        """Remove the old entry of a message that has been given a new one in this queue."""
        for feature in self.features.all:
            feature.on_moved(old, new, message)
        if self.loops is not None:
            self.loops.on_moved(old, new)
        old.subqueue.remove(old)

    def _on_requeued(self, entry: QueueEntry) -> None:
        if self.order is not None:
            self.order.on_returned(entry.subqueue.key)
        self.on_ready(entry.deadline_ms)

    # Counts

    def delayed(self) -> i64:
        delays = self.delays
        return i64(0) if delays is None else delays.count()

    def delayed_bytes(self) -> i64:
        delays = self.delays
        return i64(0) if delays is None else delays.size()

    def requeuing_count(self) -> i64:
        """Return how many requeued messages will be back as soon as they have been read."""
        dead_letterer = self.dead_letterer
        return i64(0) if dead_letterer is None else dead_letterer.requeuing

    def outgoing_count(self) -> i64:
        mover = self.mover
        return i64(0) if mover is None else mover.count()

    def outgoing_bytes(self) -> i64:
        mover = self.mover
        return i64(0) if mover is None else mover.size()

    def has_stuck_outgoing(self) -> bool:
        return self.mover is not None and self.mover.is_stuck()

    def moving_count(self) -> i64:
        dead_letterer = self.dead_letterer
        return self.outgoing_count() + (
            i64(0) if dead_letterer is None else dead_letterer.pending()
        )

    def holds_more_than(self, count: i64, size: i64) -> bool:
        held = self.backlog.ready + self.delayed()
        held_bytes = self.backlog.ready_bytes + self.delayed_bytes()
        dead_letterer, mover = self.dead_letterer, self.mover
        if dead_letterer is not None:  # A requeue takes a turn.
            held += dead_letterer.requeuing
            held_bytes += dead_letterer.requeuing_bytes
        if mover is not None and mover.is_stuck():  # Or they could grow without end.
            held += mover.count()
            held_bytes += mover.size()
        return held > count or held_bytes > size

    def must_trim_to(self, count: i64, size: i64) -> bool:
        if self.backlog.ready + self.delayed() > count:
            return True
        return self.backlog.ready_bytes + self.delayed_bytes() > size

    # The rest of the features' contexts

    def description(self) -> str:
        return self.queue.description()

    def queue_name(self) -> str:
        return self.queue.name

    def persists(self, message: Message) -> bool:
        return self.queue.persists(message)

    def count_discard(self, cause: str) -> None:
        self.queue.discards().count(cause)

    def is_draining_to_delete(self) -> bool:
        return is_draining_to_delete(self.queue.state)

    def is_deleting_or_deleted(self) -> bool:
        return self.queue.deleted or self.is_draining_to_delete()

    def moves_atomically_to(self, target: Queue) -> bool:
        return self.queue.moves_atomically_to(target)

    def has_pending_messages(self) -> bool:
        return self.delayed() > 0 or self.moving_count() > 0

    def is_empty(self) -> bool:
        return not (self.backlog.ready or self.queue.unacked or self.has_pending_messages())

    def delete_automatically(self, *, has_expired: bool) -> None:
        if has_expired and self.queue.is_paused():
            self.restart_idle_timer()
        elif has_expired:
            self.vhost.expire_queue(self.queue)
        elif not self.queue.deleted:
            self.vhost.delete_unused_queue(self.queue)

    def is_in_use(self) -> bool:
        return len(self.queue.consumers.all) > 0

    def consumer_credit(self, wanted: i64) -> i64:
        throttle = self.queue.throttle
        return self.queue.consumers.credit(wanted if throttle is None else throttle.room(wanted))

    def is_throttled(self) -> bool:
        """Return whether a pause or the rate forbids a delivery. An update follows its end."""
        if self.queue.throttle is None:
            return False
        return not self.queue.throttle.admits(self.mark_changed)

    def delivers_next_publish(self) -> bool:
        is_choosy = self.options.has_groups or self.queue.consumers.filters is not None
        return not self.backlog.ready and not is_choosy

    def first_due_retries(self) -> Subqueue | None:
        return None if self.order is None else self.order.first_due_retries()

    def take_to_drop(self) -> QueueEntry | None:
        """Take the message to drop next. Delayed messages go only when none is ready."""
        selector = self.features.selector
        if not self.backlog.ready and self.delays is not None:
            subqueue = self.delays.subqueue_to_trim()
        elif selector is not None and isinstance(selector, FairDelivery):
            return selector.take_to_drop()
        else:
            subqueue = self.main_subqueue if self.order is None else self.order.subqueue_to_trim()
        entry = subqueue.peek()
        if entry is not None:
            subqueue.take(entry)
        return entry

    def defer_drops(self) -> None:
        (self.deferred_drops or self.add_feature(DeferredDrops(self))).defer()

    def drops_deferred_since_ms(self) -> i64:
        deferred_drops = self.deferred_drops
        return i64(NEVER) if deferred_drops is None else deferred_drops.since_ms

    def on_drops_resumed(self) -> None:
        if self.expiry is not None:
            self.expiry.sweep_if_overdue()

    def restart_idle_timer(self) -> None:
        if self.auto_delete is not None:
            self.auto_delete.restart_idle_timer()
