"""How a local queue delivers while some of its consumers have filters.

Consumers take turns as usual. One with a filter gets the first ready message that it matches, and
leaves the rotation while there is none. The other messages keep their places.
"""

from mypy_extensions import i64

from leveret.broker.errors import precondition_failed
from leveret.broker.queue.consumers import FILTERS_MAX, Consumer
from leveret.broker.queue.features.filter_search import BLOCKED, EXHAUSTED
from leveret.broker.queue.features.filtering import Filtering
from leveret.broker.queue.leadership import delivers_after_commit, holds_leader_lease
from leveret.broker.queue.local import delivery
from leveret.broker.queue.local.feature_host import FeatureHost
from leveret.broker.queue.local.order import PriorityOrder
from leveret.broker.queue.publishing import PublishOutcome
from leveret.storage.entry import TAKEN, QueueEntry


def require_filterable(local: FeatureHost, consumer: Consumer) -> None:
    """Refuse a consumer whose filter the queue cannot apply."""
    problem, consumers = _obstacle(local), local.queue.consumers
    is_known = consumer.filter is not None and consumer.filter.key in (consumers.filters or {})
    if consumers.filter_count() >= FILTERS_MAX and not is_known:
        problem = f"its consumers have {FILTERS_MAX} different filters already"
    if problem is not None:
        raise precondition_failed(f"{local.description()} cannot apply a filter: {problem}")


def dispatch(local: FeatureHost, work_max: i64) -> i64:
    """Deliver to the consumers that have credit, round-robin. Return the work done."""
    run = _Dispatch(local)
    run.serve_consumers_with_credit(work_max)
    run.finish()
    return run.work


def deliver_before_dropping(local: FeatureHost, outcome: PublishOutcome | None) -> bool:
    """Do what `delivery.deliver_before_dropping` does, for consumers with filters."""
    run = _Dispatch(local)
    run.serve_consumers_with_credit(delivery.WORK_PER_PUBLISH_MAX)
    run.serve_stalled_consumers(delivery.WORK_PER_PUBLISH_MAX, outcome)
    run.finish()
    may_take_more = len(run.blocked) > 0
    if run.work >= delivery.WORK_PER_PUBLISH_MAX:
        may_take_more = True
        local.mark_changed()
    return may_take_more and local.backlog.ready > 0 and delivers_after_commit(local.backlog)


def has_no_match(local: FeatureHost, consumer: Consumer) -> bool:
    """Return whether a consumer's filter is known to match none of the ready messages."""
    return local.filtering is not None and local.filtering.is_waiting(consumer)


def _obstacle(local: FeatureHost) -> str | None:
    if local.options.has_groups:
        return "it has ordered groups, whose messages may not overtake each other"
    if local.order is not None and not isinstance(local.order, PriorityOrder):
        return "it is the parking queue"
    return None


class _Dispatch:
    """One round of deliveries."""

    def __init__(self, local: FeatureHost) -> None:
        self._local = local
        self._consumers = local.queue.consumers
        if _obstacle(local) is not None:  # A policy has turned groups on.
            self._cancel_filtered_consumers()
        self._filtering = local.filtering or local.add_feature(Filtering(local, self._consumers))
        self.work: i64 = self._filtering.catch_up()
        self.blocked: list[Consumer] = []  # They wait for a read, a commit or the leader's lease.

    def serve_consumers_with_credit(self, work_max: i64) -> None:
        local, consumers = self._local, self._consumers
        is_saturated = False
        while local.backlog.ready and self.work < work_max:
            consumer = consumers.next_with_credit()
            if consumer is None:
                is_saturated = not self.blocked and not self._filtering.has_waiting()
                break
            if local.is_throttled():
                break
            consumers.rotate_past(consumer)
            self._serve(consumer, None)
        consumers.set_saturated(is_saturated, local.scheduler.now_ms)

    def serve_stalled_consumers(self, work_max: i64, outcome: PublishOutcome | None) -> None:
        while self._local.backlog.ready and self.work < work_max:
            consumer = self._consumers.next_with_spare_bytes()
            if consumer is None or self._local.is_throttled():
                break
            self._serve(consumer, outcome)

    def finish(self) -> None:
        for consumer in self.blocked:
            self._consumers.rejoin(consumer)

    def _serve(self, consumer: Consumer, outcome: PublishOutcome | None) -> None:
        local = self._local
        if consumer.filter is None:
            entry = delivery.take_next(local)
            if entry is None:
                self._block(consumer)
                return
        else:
            entry = self._take_match(consumer)
            if entry is None:
                return
        self.work += 1 + (i64(entry.size) >> 10)
        delivery.pace(local, entry, outcome)
        if consumer.filter is None:
            delivery.deliver(local, entry, consumer, is_get=False)
        else:
            self._deliver_out_of_order(entry, consumer)

    def _take_match(self, consumer: Consumer) -> QueueEntry | None:
        local = self._local
        if not local.has_room_for_moves(for_consumer=True) or not holds_leader_lease(local.backlog):
            self._block(consumer)
            return None
        assert consumer.filter is not None
        search, order = self._filtering.search_for(consumer.filter), local.order
        subqueues = order.in_order() if isinstance(order, PriorityOrder) else [local.main_subqueue]
        entry = search.take(subqueues)
        self.work += search.work
        if entry is not None:
            if delivery.dead_letter_if_undeliverable(local, entry):
                self.work += 1
                return None
        elif search.state == EXHAUSTED:
            self._filtering.wait_for_match(consumer)
        elif search.state == BLOCKED:
            self._block(consumer)
        return entry

    def _deliver_out_of_order(self, entry: QueueEntry, consumer: Consumer) -> None:
        """Deliver without flagging the skipped messages as redelivered.

        So only its own count can flag this one, even in a queue that counts no other deliveries.
        """
        local, subqueue = self._local, entry.subqueue
        delivered_until = subqueue.delivered_until
        is_counted = local.options.counts_deliveries or consumer.defers_delivery_count
        delivery.deliver(local, entry, consumer, is_get=False)
        subqueue.delivered_until = delivered_until
        if not is_counted and entry.state == TAKEN:
            subqueue.count_delivery(entry)

    def _block(self, consumer: Consumer) -> None:
        self._consumers.suspend(consumer)
        self.blocked.append(consumer)

    def _cancel_filtered_consumers(self) -> None:
        for consumer in reversed(list(self._consumers.all)):
            if consumer.filter is not None:
                self._consumers.remove(consumer)
                consumer.cancel_by_broker()
