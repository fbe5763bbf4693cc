"""The findings about what an operator has set: a pause, a delivery rate or a limit on bytes."""

from collections.abc import Iterator
from datetime import UTC, datetime
from math import ceil

from leveret.broker.inspection.findings import Finding, finding
from leveret.broker.queue.queue import Queue


def is_held_back(queue: Queue) -> bool:
    """Return whether a pause or the delivery rate is what keeps messages from consumers."""
    throttle = queue.throttle
    if throttle is None:
        return False
    return throttle.is_paused or (queue.consumer_count() > 0 and throttle.is_holding_back())


def throttle_findings(queue: Queue) -> Iterator[Finding]:
    pause, ready = queue.vhost.context.paused_queues.get(queue.id), queue.ready()
    if pause is not None:
        since = datetime.fromtimestamp(pause.since_ms // 1000, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        yield finding("paused", user=pause.user or "leveretctl", since=since, messages=ready)
    elif is_held_back(queue) and ready and queue.stream is None:
        rate = queue.options.delivery_rate
        shown = f"{rate:f}".rstrip("0").rstrip(".")
        yield finding("rate_limited", rate=shown, messages=ready, seconds=ceil(int(ready) / rate))
    if ready and queue.vhost.stored_bytes.is_refusing():
        yield finding("vhost_full", limit=queue.vhost.stored_bytes.limit)
