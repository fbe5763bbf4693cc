"""Gives a queue the features that its options and its stored subqueues call for, and no others."""

from __future__ import annotations

from typing import TYPE_CHECKING

from leveret.broker.queue.features.deduplication import Deduplication, forget_stored_keys
from leveret.broker.queue.features.groups import Groups
from leveret.broker.queue.features.length_limit import LengthLimit
from leveret.broker.queue.features.parking_order import PARKED_QUEUE, ParkingOrder
from leveret.broker.queue.options import DROP_HEAD
from leveret.message.message import NO_TTL
from leveret.runtime.scheduler import Timer
from leveret.storage.subqueue_keys import (
    DELAYED_SUBQUEUES,
    TARGET_NAMES_SUBQUEUE,
    can_pack_location,
    is_due_retry,
    is_target_subqueue,
)

if TYPE_CHECKING:
    from leveret.broker.queue.queue import Queue


def fit_subqueues(queue: Queue) -> None:
    subqueues = queue.backlog.subqueues
    if queue.name == PARKED_QUEUE:
        queue.order = ParkingOrder(queue.backlog)
    elif queue.options.priority_max or any(is_due_retry(key) for key in subqueues):
        queue.open_order()
    if any(key in subqueues for key in DELAYED_SUBQUEUES):
        queue.open_delays().look_again()
    if TARGET_NAMES_SUBQUEUE in subqueues or any(is_target_subqueue(key) for key in subqueues):
        queue.open_forwarder()


def fit(queue: Queue) -> None:
    options = queue.options
    queue.ttl_ms = NO_TTL if options.message_ttl_ms is None else options.message_ttl_ms
    _fit_limit(queue)
    fit_keys(queue)
    queue.takes_all = queue.limit is None and queue.deduplication is None and not queue.is_sealed
    queue.counts_deliveries = options.counts_deliveries
    if options.expires_ms is not None and queue.idle_timer is None:
        queue.idle_timer = Timer(queue.scheduler, queue.expire)


def strip(queue: Queue) -> None:
    if queue.idle_timer is not None:
        queue.idle_timer.close()
    if queue.limit is not None:
        queue.limit.stop_waiting()
    for feature in (
        queue.expiry,
        queue.dead_letterer,
        queue.delays,
        queue.forwarder,
        queue.groups,
        queue.deduplication,
    ):
        if feature is not None:
            feature.stop()
    queue.idle_timer = queue.limit = queue.expiry = queue.dead_letterer = None
    queue.delays = queue.forwarder = queue.groups = queue.deduplication = None
    queue.deferred_drops = queue.keep_alive = None


def _fit_limit(queue: Queue) -> None:
    options = queue.options
    bytes_max, overflow = options.bytes_max, options.overflow
    if queue.name == PARKED_QUEUE:
        overflow = DROP_HEAD
        if bytes_max is None:
            bytes_max = queue.vhost.broker.limits.parked_bytes_max
    if queue.limit is not None:
        queue.limit.stop_waiting()
        queue.limit = None
    if options.is_limited() or queue.name == PARKED_QUEUE:
        queue.limit = LengthLimit(queue, options.length_max, bytes_max, overflow)


def fit_keys(queue: Queue) -> None:
    """Groups and de-duplication, which the broker's own queues go without."""
    options = queue.options
    is_own = queue.name == PARKED_QUEUE or not all(
        can_pack_location(key) for key in queue.backlog.subqueues
    )
    is_allowed = not is_own and not queue.deleted
    if options.has_groups and is_allowed:
        queue.groups = queue.groups or Groups(queue)
    elif queue.groups is not None:
        queue.groups.stop()
        queue.groups = None
    if options.deduplicates and is_allowed:
        queue.deduplication = queue.deduplication or Deduplication(queue)
        queue.deduplication.configure(options.deduplicates_by_id, options.cache_ttl_ms or 0)
        return
    if queue.deduplication is not None:
        queue.deduplication.stop()
        queue.deduplication = None
    if not queue.deleted:
        forget_stored_keys(queue.backlog)
