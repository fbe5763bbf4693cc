"""How a local queue's ready messages get to its consumers."""

from typing import Final

from librt.strings import BytesWriter, write_i64_be
from mypy_extensions import i64, u8

from leveret.broker.queue.consumers import Consumer
from leveret.broker.queue.leadership import delivers_after_commit, holds_leader_lease
from leveret.broker.queue.local.feature_host import FeatureHost
from leveret.broker.queue.publishing import PublishOutcome
from leveret.message.headers import DELIVERY_LIMIT, EXPIRED
from leveret.message.lookup import with_header
from leveret.message.message import DELIVERY_COUNT, Message
from leveret.storage.entry import QueueEntry

WORK_PER_PUBLISH_MAX: Final = 4096  # The most that one publish does on the spot to make room.

_PACED_BYTES_PER_MS: Final = 128 << 10  # Lets a socket catch up with large messages.
_ACQUIRED_COUNT: Final = b"\x10x-acquired-count"  # RabbitMQ 4.3's name for the same number.


def dispatch(local: FeatureHost, work_max: i64) -> i64:
    """Deliver to the consumers that have credit, round-robin. Return the work done."""
    work: i64 = 0
    consumers, is_saturated = local.queue.consumers, False
    while local.backlog.ready and work < work_max:
        consumer = consumers.next_with_credit()
        if consumer is None:
            is_saturated = True
            break
        if local.queue.throttle is not None and local.is_throttled():
            break
        entry = take_next(local)
        if entry is None:
            break
        consumers.rotate_past(consumer)
        work += 1 + (i64(entry.size) >> 10)
        deliver(local, entry, consumer, is_get=False)
    consumers.set_saturated(is_saturated, local.scheduler.now_ms)
    return work


def deliver_before_dropping(local: FeatureHost, outcome: PublishOutcome | None) -> bool:
    """Deliver all that the consumers can take, even beyond the usual share of their sockets.

    Return whether dropping must wait, because a consumer of a replicated queue could take more.
    """
    backlog = local.backlog
    work = dispatch(local, WORK_PER_PUBLISH_MAX)
    while backlog.ready and work < WORK_PER_PUBLISH_MAX:
        consumer = local.queue.consumers.next_with_spare_bytes()
        if consumer is None or local.is_throttled():
            return False
        entry = take_next(local)
        if entry is None:
            selector = local.features.selector
            may_wait = selector is None or selector.is_searching or not holds_leader_lease(backlog)
            return delivers_after_commit(backlog) and backlog.ready > 0 and may_wait
        work += 1 + (i64(entry.size) >> 10)
        pace(local, entry, outcome)
        deliver(local, entry, consumer, is_get=False)
    if not delivers_after_commit(backlog) or not backlog.ready:
        return False
    local.mark_changed()
    return True


def pace(local: FeatureHost, entry: QueueEntry, outcome: PublishOutcome | None) -> None:
    """Pause the publisher of a large message that goes to a consumer whose socket is full."""
    if outcome is not None and entry.size >= _PACED_BYTES_PER_MS:
        outcome.add_pause(local.scheduler.sleep(i64(entry.size) // _PACED_BYTES_PER_MS))


def take_next(local: FeatureHost) -> QueueEntry | None:
    """Take the next message, expiring or dead-lettering those that may not be delivered.

    Return None if there is none, or if it must wait for a read, a commit, the leader's lease or
    earlier dead letters.
    """
    while (
        local.backlog.ready
        and local.has_room_for_moves(for_consumer=True)
        and (local.backlog.replicator is None or holds_leader_lease(local.backlog))
    ):
        if local.features.selector is None:
            entry = _take_head(local)
        else:
            entry = local.features.selector.take_next()
        if entry is None:
            break
        if not dead_letter_if_undeliverable(local, entry):
            return entry
    return None


def dead_letter_if_undeliverable(local: FeatureHost, entry: QueueEntry) -> bool:
    """Return whether a taken message has been dead-lettered, since it may not be delivered."""
    if entry.deadline_ms < local.scheduler.now_ms and _may_expire(local, entry):
        local.dead_letter(entry, EXPIRED)
    elif entry.deliveries and local.is_past_delivery_limit(entry, 0):
        local.dead_letter(entry, DELIVERY_LIMIT)  # A crash has cut its last delivery short.
    else:
        return False
    return True


def deliver(local: FeatureHost, entry: QueueEntry, consumer: Consumer, *, is_get: bool) -> None:
    """Give a taken message to a consumer, with its `redelivered` flag and its delivery count."""
    subqueue, message = entry.subqueue, entry.message
    assert message is not None
    redelivered = entry.position < subqueue.delivered_until or entry.deliveries > 0
    if redelivered and local.loops is not None:
        local.loops.on_redelivered(entry, message)
    # A selector skips messages, which must not count as delivered.
    if entry.position >= subqueue.delivered_until and local.features.selector is None:
        subqueue.delivered_until = entry.position + 1
    options = local.options
    if options.counts_deliveries:
        is_limited = options.quorum or options.delivery_limit is not None
        if options.backoff is not None or (is_limited and (entry.deliveries > 0 or is_get)):
            message = _with_count(message, DELIVERY_COUNT, entry.delivery_count())
        if entry.deliveries > 0 and options.quorum:
            message = _with_count(message, _ACQUIRED_COUNT, entry.delivery_count())
        if not consumer.defers_delivery_count:
            subqueue.count_delivery(entry)
    if redelivered and consumer.has_link_credit:  # AMQP 1.0 counts only the failed deliveries.
        message = _with_count(message, DELIVERY_COUNT, entry.failure_count())
    if local.queue.throttle is not None:
        local.queue.throttle.count(1, 0)
    consumer.deliver(entry, message, redelivered)


def _may_expire(local: FeatureHost, entry: QueueEntry) -> bool:
    is_exempt = entry.position < entry.subqueue.expires_from
    return not is_exempt and entry.deadline_ms < local.drops_deferred_since_ms()


def _take_head(local: FeatureHost) -> QueueEntry | None:
    subqueue = local.main_subqueue if local.order is None else local.order.next_subqueue()
    entry = subqueue.peek()
    if entry is None or entry.position >= subqueue.committed_until:  # Not replicated yet.
        return None
    subqueue.take(entry)
    return entry


def _with_count(message: Message, name: bytes, count: i64) -> Message:
    value = BytesWriter()
    value.append(u8(ord("l")))
    write_i64_be(value, count)
    return with_header(message, name, value.getvalue())
