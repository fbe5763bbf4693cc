"""How a queue's ready messages get to its consumers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Final

from librt.strings import BytesWriter, write_i64_be
from mypy_extensions import i64, u8

from leveret.broker.queue.consumers import Consumer
from leveret.broker.queue.receipt import Receipt
from leveret.message.headers import DELIVERY_LIMIT, EXPIRED
from leveret.message.lookup import with_header
from leveret.message.message import Message
from leveret.runtime.future import NotYetError
from leveret.storage.entry import QueueEntry

if TYPE_CHECKING:
    from leveret.broker.queue.queue import Queue

INLINE_WORK: Final = 4096  # The most that one publish does on the spot.

_PACED_BYTES_PER_MS: Final = 128 << 10  # Lets a socket catch up with large messages.
_DELIVERY_COUNT: Final = b"\x10x-delivery-count"


def get(queue: Queue, taker: Consumer) -> bool:
    """Give the next message to `taker`. False if there is none."""
    queue.restart_idle_timer()
    entry = take(queue)
    if entry is not None:
        _hand_over(queue, entry, taker, True)
    return entry is not None


def take(queue: Queue) -> QueueEntry | None:
    """The next message, without delivering it. It must be settled or put back."""
    queue.require_undamaged()
    if queue.limit is not None and queue.limit.needs_trim():
        raise NotYetError(queue.limit.trimmed())
    if not queue.holds_lease():
        raise NotYetError(queue.backlog.next_progress())
    entry = _take_next(queue)
    if entry is None and queue.ready_count():
        groups = queue.groups
        if groups is None or groups.is_looking or not queue.can_dead_letter(True):
            queue.mark_changed()
            raise NotYetError(queue.backlog.next_progress())
    return entry


def dispatch(queue: Queue, work_max: i64) -> i64:
    work: i64 = 0
    consumers = queue.consumers
    while queue.backlog.ready and work < work_max:
        consumer = consumers.next_with_credit()
        if consumer is None:
            break
        entry = _take_next(queue)
        if entry is None:
            break
        consumers.rotate_past(consumer)
        work += 1 + (i64(entry.size) >> 10)
        _hand_over(queue, entry, consumer, False)
    return work


def dispatch_before_dropping(queue: Queue, receipt: Receipt | None) -> bool:
    """Deliver all that the consumers can take, even beyond the usual share of their sockets.

    Returns whether dropping must wait, because a consumer of a replicated queue could take more.
    """
    work = dispatch(queue, INLINE_WORK)
    while queue.ready() and work < INLINE_WORK:
        consumer = queue.consumers.next_with_spare_bytes()
        if consumer is None:
            return False
        entry = _take_next(queue)
        if entry is None:
            groups = queue.groups
            may_go_later = groups is None or groups.is_looking or not queue.holds_lease()
            return queue.backlog.replicator is not None and queue.ready() > 0 and may_go_later
        work += 1 + (i64(entry.size) >> 10)
        if receipt is not None and entry.size >= _PACED_BYTES_PER_MS:
            receipt.add_pause(queue.scheduler.sleep(i64(entry.size) // _PACED_BYTES_PER_MS))
        _hand_over(queue, entry, consumer, False)
    if queue.backlog.replicator is None or not queue.ready():
        return False
    queue.mark_changed()
    return True


def _take_next(queue: Queue) -> QueueEntry | None:
    """Take the next message, expiring or dead-lettering those that may not be delivered.

    Returns None if there is none, or if it must wait for a read, a commit, the leader's lease or
    earlier dead letters.
    """
    while queue.ready() and queue.can_dead_letter(True) and queue.holds_lease():
        entry = _take_head(queue) if queue.groups is None else queue.groups.take()
        if entry is None:
            break
        if entry.deadline_ms < queue.scheduler.now_ms and _may_expire(queue, entry):
            queue.dead_letter(entry, EXPIRED)
        elif entry.deliveries and queue.is_past_delivery_limit(entry):
            queue.dead_letter(entry, DELIVERY_LIMIT)  # Its last delivery was cut short by a crash.
        else:
            return entry
    return None


def _may_expire(queue: Queue, entry: QueueEntry) -> bool:
    return entry.deadline_ms < queue.expiry_ms() and entry.position >= entry.subqueue.expires_from


def _take_head(queue: Queue) -> QueueEntry | None:
    subqueue = queue.main_subqueue if queue.order is None else queue.order.next_subqueue()
    entry = subqueue.peek()
    if entry is None or entry.position >= subqueue.committed_until:
        return None
    subqueue.take(entry)
    return entry


def _hand_over(queue: Queue, entry: QueueEntry, consumer: Consumer, pulled: bool) -> None:
    subqueue, message = entry.subqueue, entry.message
    assert message is not None
    redelivered = entry.position < subqueue.delivered_until or entry.deliveries > 0
    if entry.position >= subqueue.delivered_until and queue.groups is None:  # Groups skip messages.
        subqueue.delivered_until = entry.position + 1
    if queue.counts_deliveries:
        if _shows_count(queue, entry, pulled):
            message = _with_count(message, i64(entry.deliveries))
        if not consumer.counts_own_deliveries:
            subqueue.count_delivery(entry)
    consumer.deliver(entry, message, redelivered)


def _shows_count(queue: Queue, entry: QueueEntry, pulled: bool) -> bool:
    options = queue.options
    if options.backoff is not None:
        return True
    return (entry.deliveries > 0 or pulled) and (
        options.quorum or options.delivery_limit is not None
    )


def _with_count(message: Message, count: i64) -> Message:
    value = BytesWriter()
    value.append(u8(ord("l")))
    write_i64_be(value, count)
    return with_header(message, _DELIVERY_COUNT, value.getvalue())
