"""How a message gets into a queue: past de-duplication and limits, then to wait or to be ready."""

from __future__ import annotations

from typing import TYPE_CHECKING, Final

from mypy_extensions import i32, i64

from leveret.broker.discards import DUPLICATE, REFUSED
from leveret.broker.errors import RefusalError
from leveret.broker.queue.delivery import INLINE_WORK, dispatch_before_dropping
from leveret.broker.queue.due_times import as_delayed, delay_of, due_on_broker_clock
from leveret.broker.queue.features.deferred_drops import SHORT_TTL_MS
from leveret.broker.queue.features.parking_order import PARKED_QUEUE
from leveret.broker.queue.receipt import Receipt
from leveret.message.headers import EXPIRED, MAXLEN
from leveret.message.message import NO_TTL, Message
from leveret.runtime.scheduler import NEVER
from leveret.storage.entry import READY, QueueEntry
from leveret.storage.queue.subqueue import Subqueue
from leveret.storage.subqueue_keys import RETRY_SUBQUEUE

if TYPE_CHECKING:
    from leveret.broker.queue.queue import Queue

# Why a message that the broker moves has nowhere to go.
EXCHANGE_REFUSED: Final = "exchange_refused"
NO_ROUTE: Final = "no_route"
TARGET_FULL: Final = "target_full"
TARGET_DOWN: Final = "target_down"

PARKED_BY: Final = "x-parked-exchange"  # The delayed exchange that could not route a message.


def publish_to_queue(queue: Queue, message: Message, receipt: Receipt) -> None:
    if queue.takes_all:
        enqueue(queue, message, receipt)
    elif queue.remote is not None:
        queue.remote.forward(message, receipt)
    elif not try_publish(queue, message, receipt):
        receipt.refused = True
        queue.discards().count(REFUSED)


def try_publish(queue: Queue, message: Message, receipt: Receipt, insists: bool = False) -> bool:
    """False if the queue has no room, and then the message is still the caller's to account for."""
    if queue.is_sealed and not insists:
        return False
    keys = None if receipt.is_move else queue.deduplication
    digest = b"" if keys is None else keys.digest_of(message)
    if keys is not None and len(digest):
        if keys.is_duplicate(digest, queue.stored and message.persistent):
            queue.discards().count(DUPLICATE)
            # Its original may not be durable yet, or another leader may have settled it.
            if queue.stored and receipt.wants_commit:
                receipt.add_commit(queue.barrier())
            return True
        if not insists and not has_room_for_keys(queue, 1):
            return False
    if not insists and refuses(queue, 1, message.size(), receipt):
        if not queue.dead_letters_refused() or queue.is_closing:
            return False
        receipt.refused = True
        queue.open_dead_letterer().turn_away(message, MAXLEN)
        return True
    entry = enqueue(queue, message, receipt)
    if keys is not None and len(digest):
        keys.remember(digest, entry)
    return True


def enqueue(queue: Queue, message: Message, receipt: Receipt) -> QueueEntry:
    """Whether or not the queue is full."""
    queue.counts.publish += 1
    if (receipt.due_ms or queue.delayed_exchange is not None) and _must_wait(queue, receipt.due_ms):
        entry = _hold(queue, message, receipt)
    else:
        entry = _push(queue, queue.subqueue_for(message), message, 0)
        if entry.deadline_ms != NEVER:
            _expire_unless_taken(queue, entry, receipt)
    if entry.durable and receipt.wants_commit:
        receipt.add_commit(queue.backlog.committed())
    shipper = queue.backlog.replicator
    if shipper is not None and shipper.is_behind():
        receipt.add_pause(shipper.committed())
    limit = queue.limit
    if limit is not None and limit.needs_trim() and not queue.stopped:
        if _make_room(queue, receipt):
            queue.defer_drops()
        else:
            limit.trim(INLINE_WORK)
            if limit.needs_trim():
                receipt.add_pause(limit.trimmed())
    return entry


def enqueue_due(queue: Queue, waited: QueueEntry, message: Message) -> None:
    """Its TTL starts now. A retry goes before the messages that have not been tried."""
    if waited.subqueue.key == RETRY_SUBQUEUE:
        subqueue = queue.open_order().subqueue_for_retried(message)
    else:
        subqueue = queue.subqueue_for(message)
    entry = _push(queue, subqueue, message, waited.deliveries)
    queue.replace(waited, entry, message)
    _expire_unless_taken(queue, entry, None)


def route_due(room: Queue, waited: QueueEntry, message: Message, is_move: bool) -> None:
    """Route what a delayed exchange has held. If any of that fails, the message is parked."""
    exchange, obstacle = room.delayed_exchange, NO_ROUTE
    assert exchange is not None
    try:
        targets = room.vhost.router.route_due(exchange, message)
    except RefusalError:
        targets, obstacle = [], EXCHANGE_REFUSED
    parking, receipt, has_landed = room.vhost.parking, Receipt(is_move), False
    later = [target for target in targets if needs_forwarder(room, target)]
    for target in [target for target in targets if not needs_forwarder(room, target)]:
        has_landed = True
        if not try_publish(target, message, receipt):
            parking.park_refused(room, message, target)
    if later:
        room.open_forwarder().send(message, later, is_move, has_landed)
    elif not targets:
        parking.park(room, message, obstacle)
    room.settle(waited)


def is_atomic_move(source: Queue, target: Queue) -> bool:
    """Whether a message can leave one and enter the other within one journal batch."""
    return not source.is_replicated and not target.is_replicated and target.remote is None


def needs_forwarder(source: Queue, target: Queue) -> bool:
    """Whether a message must wait in its source queue instead of moving at once."""
    courier = source.forwarder
    is_behind_others = courier is not None and courier.has_messages_for(target)
    return is_behind_others or target.is_sealed or not is_atomic_move(source, target)


def refuses(queue: Queue, messages: i64, size: i64, receipt: Receipt | None = None) -> bool:
    limit = queue.limit
    if limit is None or not limit.refuses(messages, size):
        return False
    if _make_room(queue, receipt):
        return limit.refuses_after_commit(messages, size)
    return limit.refuses(messages, size)


def is_full_for(queue: Queue, size: i64) -> bool:
    """Whether one more message would be refused, or would push another out."""
    limit = queue.limit
    if limit is not None and limit.is_passed_by(1, size):
        dispatch_before_dropping(queue, None)
    return limit is not None and limit.is_passed_by(1, size)


def has_room_for_keys(queue: Queue, count: i64) -> bool:
    """Past the limit a publish is refused: to forget a key early would let a duplicate in."""
    broker = queue.vhost.broker
    if broker.deduplication_budget.has_room(count):
        return True
    broker.hint_log.warning(
        "%r refuses new keys: the broker remembers %d already. Raise deduplication_keys_max.",
        queue.description(),
        broker.deduplication_budget.used,
    )
    return False


def _must_wait(queue: Queue, due_ms: i64) -> bool:
    scheduler = queue.scheduler
    if (
        due_on_broker_clock(due_ms, scheduler) > scheduler.now_ms
        or queue.delayed_exchange is not None
    ):
        return True
    return queue.delays is not None and queue.delays.is_behind()  # It must not overtake those.


def _hold(queue: Queue, message: Message, receipt: Receipt) -> QueueEntry:
    waiting, scheduler = queue.open_delays(), queue.scheduler
    subqueue, earliest_ms = waiting.delays, scheduler.now_ms
    if queue.delayed_exchange is not None:
        delay_ms = delay_of(message)
        message, earliest_ms = as_delayed(message, delay_ms), earliest_ms + delay_ms
        if receipt.is_move:  # So that it is not taken for a duplicate when it is routed.
            subqueue = waiting.retries
    due_ms = due_on_broker_clock(receipt.due_ms, scheduler)
    is_scheduled = receipt.due_ms < 0 and due_ms > earliest_ms and subqueue is waiting.delays
    # A leader that runs an earlier release would never deliver from `scheduled`.
    if is_scheduled and not (queue.is_replicated and scheduler.peer_clocks.may_be_outdated()):
        return waiting.hold(waiting.scheduled, message, ~receipt.due_ms, 0)
    return waiting.hold(subqueue, message, max(due_ms, earliest_ms), 0)


def _push(queue: Queue, subqueue: Subqueue, message: Message, deliveries: i32) -> QueueEntry:
    ttl_ms = _ttl_of(queue, message)
    deadline_ms = i64(NEVER) if ttl_ms == NO_TTL else queue.scheduler.now_ms + ttl_ms
    entry = subqueue.push(message, deadline_ms, queue.persists(message), deliveries)
    if queue.groups is not None:
        queue.groups.note_push(entry)
    queue.on_ready(deadline_ms)
    return entry


def _ttl_of(queue: Queue, message: Message) -> i64:
    if message.ttl_ms == NO_TTL or 0 <= queue.ttl_ms < message.ttl_ms:
        return queue.ttl_ms
    return queue.ttl_ms if queue.name == PARKED_QUEUE else message.ttl_ms


def _expire_unless_taken(queue: Queue, entry: QueueEntry, receipt: Receipt | None) -> None:
    """Offer a message with a TTL of 0 to the consumers that are ready now, or else expire it."""
    ttl_ms = entry.deadline_ms - queue.scheduler.now_ms
    if ttl_ms and (ttl_ms > SHORT_TTL_MS or queue.backlog.replicator is None):
        return
    if dispatch_before_dropping(queue, receipt):
        queue.defer_drops()
    elif not ttl_ms and entry.state == READY and not _must_expire_later(queue, entry):
        entry.subqueue.take_out_of_order(entry)
        queue.dead_letter(entry, EXPIRED)


def _must_expire_later(queue: Queue, entry: QueueEntry) -> bool:
    """Whether the queue is closing, or the dead letter would overtake that of an older message.

    A replicated queue has overdue messages while it waits for its lease.
    """
    if (
        queue.is_closing
        or queue.backlog.replicator is None
        or not queue.has_dead_letter_target(EXPIRED)
    ):
        return queue.is_closing
    head = entry.subqueue.peek()
    return head is None or (head is not entry and head.deadline_ms <= entry.deadline_ms)


def _make_room(queue: Queue, receipt: Receipt | None) -> bool:
    """Expire and deliver what can be. Returns whether a consumer waits for a commit."""
    expiry = queue.expiry
    if expiry is not None and expiry.is_overdue() and queue.can_dead_letter() and not queue.stopped:
        expiry.sweep(INLINE_WORK)
        queue.mark_changed()
    return dispatch_before_dropping(queue, receipt)
