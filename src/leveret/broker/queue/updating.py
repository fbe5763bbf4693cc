"""Brings a queue of this node up to date, by running its features in their order."""

from __future__ import annotations

from typing import TYPE_CHECKING

from mypy_extensions import i64

from leveret.broker.queue.delivery import dispatch, dispatch_before_dropping

if TYPE_CHECKING:
    from leveret.broker.queue.queue import Queue


def run_features(queue: Queue, work_max: i64) -> i64:
    """Move, release, expire, trim and deliver what is due. Returns the work done."""
    work: i64 = 0
    exits, expiry, limit, groups = queue.dead_letterer, queue.expiry, queue.limit, queue.groups
    if exits is not None:
        work += exits.run(work_max)
    if queue.forwarder is not None:
        work += queue.forwarder.run(work_max)
    if groups is not None:
        groups.find_holds()
    if queue.delays is not None and not queue.deleted and (groups is None or groups.knows_holds()):
        work += queue.delays.run(work_max)
    is_deferring = _review_deferred_drops(queue)
    if expiry is not None and expiry.due and queue.can_dead_letter() and queue.holds_lease():
        work += expiry.sweep(1 + work_max // 2)
    if limit is not None:
        limit.forget_consumer_room()
        work += limit.trim(i64(0) if is_deferring else work_max)
    if not queue.deleted and (limit is None or not limit.needs_trim()):
        work += dispatch(queue, work_max)
    if groups is not None:
        work += groups.take_work()
    if work >= work_max:
        queue.mark_changed()
    if work and (exits is not None or groups is not None or queue.forwarder is not None):
        queue.backlog.wake_readers()
    if queue.keep_alive is not None:
        queue.keep_alive.review()
    return work


def _review_deferred_drops(queue: Queue) -> bool:
    """Deliver what has been committed, and return whether dropping must still wait."""
    deferred = queue.deferred_drops
    if deferred is None or not deferred.is_active():
        return False
    is_awaited = dispatch_before_dropping(queue, None)
    # A queue that is marked as changed may have committed messages left for its next update.
    if not is_awaited or (queue.holds_lease() and not queue.is_changed):
        deferred.note_offered(is_awaited)
    return deferred.is_active()
