"""Tells a consumer that hangs from one that is slow, by comparing it with the queue's others."""

from datetime import UTC, datetime
from statistics import median_low

from leveret.broker.session.origin import origin_of
from leveret.broker.session.subscription import Subscription
from leveret.message.lookup import header
from leveret.message.message import Message
from leveret.message.table import decode_value

_HUNG_MS_MIN = 10_000
_HUNG_MS_WITHOUT_HISTORY = 60_000  # While no consumer has settled a message.
# A hung consumer has waited so many times as long as the others do, and as it ever has itself.
_TIMES_OTHERS_WAIT = 4
_TIMES_OWN_WAIT = 2
_DELIVERIES_CHECKED = 64
_CELERY_ETA = b"\x03eta"
_CELERY_LIBRARY = "py-amqp"


def wait_ms(consumer: Subscription) -> int:
    """Return for how long a consumer has held messages without settling any."""
    return consumer.queue.scheduler.now_ms - consumer.waiting_since_ms if consumer.unacked else 0


def is_within_usual_wait(consumer: Subscription) -> bool:
    """Return whether a consumer is at work, and has taken about this long before."""
    return 0 < wait_ms(consumer) <= _TIMES_OWN_WAIT * consumer.longest_wait_ms


def hung_consumers(consumers: list[Subscription]) -> list[Subscription]:
    """Return the consumers that have settled nothing for far longer than the others, worst first.

    If none of the consumers keeps up, the cause is likely a common one, and none is returned.
    """
    suspects = {
        consumer: None
        for consumer in consumers
        if wait_ms(consumer) >= _HUNG_MS_MIN and not is_within_usual_wait(consumer)
    }
    if not suspects or len(suspects) == len(consumers):
        return []
    usual_ms = _usual_wait_ms([consumer for consumer in consumers if consumer not in suspects])
    if usual_ms is None:  # The others may be idle or on standby, and never have had a message.
        usual_ms = _usual_wait_ms(list(suspects))
    limit_ms = _HUNG_MS_WITHOUT_HISTORY if usual_ms is None else _TIMES_OTHERS_WAIT * usual_ms
    hung = [suspect for suspect in suspects if wait_ms(suspect) >= limit_ms]
    return sorted(hung, key=wait_ms, reverse=True)


def _usual_wait_ms(consumers: list[Subscription]) -> int | None:
    waits = [
        0 if consumer.auto_ack else max(consumer.longest_wait_ms, wait_ms(consumer))
        for consumer in consumers
        if consumer.auto_ack or consumer.longest_wait_ms >= 0
    ]
    return median_low(waits) if waits else None


def holds_only_scheduled_tasks(consumer: Subscription) -> bool:
    """Return whether a consumer is a Celery worker that only waits for its tasks' `eta`.

    A message that is on disk is not read. It counts as such a task if the worker could take more,
    since Celery raises its prefetch for each one.
    """
    unacked, wall_ms = consumer.session.unacked, consumer.queue.scheduler.wall_ms()
    held = [
        entry.message
        for index in range(unacked.start, len(unacked.entries))[:_DELIVERIES_CHECKED]
        if unacked.subscriptions[index] is consumer and (entry := unacked.entries[index])
    ]
    if not all(_is_scheduled(message, wall_ms) for message in held if message is not None):
        return False
    if held and None not in held:
        return True
    origin, prefetch = origin_of(consumer), consumer.prefetch or consumer.session.shared_prefetch
    return origin is not None and origin.product == _CELERY_LIBRARY and consumer.unacked < prefetch


def _is_scheduled(message: Message, wall_ms: int) -> bool:
    value = header(message.properties, _CELERY_ETA)
    if not value.startswith(b"S"):
        return False
    try:
        eta = datetime.fromisoformat(str(decode_value(value)))
    except ValueError:
        return False
    return 1000 * eta.replace(tzinfo=eta.tzinfo or UTC).timestamp() + _HUNG_MS_MIN > wall_ms
