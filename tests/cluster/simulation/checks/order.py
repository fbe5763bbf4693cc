"""First deliveries follow the order in which the messages entered their queue, by priority."""

from itertools import combinations

from tests.cluster.simulation.history import PARKING_QUEUE, SLACK, Outcome, require


def check(history, queue):
    if queue.name == PARKING_QUEUE:
        return
    for earlier, later in combinations(queue.delivered_copies(), 2):
        if earlier.priority != later.priority:
            continue
        if entered_before(history, later, earlier) and all(
            feature.keeps_order(later, earlier) for feature in queue.features
        ):
            is_passed = was_passed_over(history, later, earlier.deliveries[0])
            require(not is_passed, "{} overtook {}", earlier, later.message)


def entered_before(history, first, second):
    """Return whether the first copy surely became ready before the second."""
    if first.source or second.source:
        one, other = first.source, second.source
        if first.death_reason == second.death_reason == "rejected":
            return _rejected_before(one, other)
        if first.death_reason == second.death_reason == "expired":
            return _expired_before(history, one, other)
        return False
    one, other = first.message, second.message
    if first.queue.may_discard and history.may_be_doubled(first):
        return False  # The queue may have dropped the original, and kept the repeat.
    if one.delay or other.delay:
        is_alike = (
            one.delay and other.delay and one.is_held_by_exchange == other.is_held_by_exchange
        )
        return is_alike and one.confirmed_at + one.delay + SLACK < second.ready_from
    if one.channel is other.channel:
        return one.is_confirmed and one.number < other.number
    return one.confirmed_at < other.sent_at


def was_passed_over(history, copy, delivery):
    """Return whether the copy, first delivered later, was in the queue when that delivery left.

    The copy may instead have been on its way to a consumer that never got it.
    """
    own = copy.deliveries[0]
    if not delivery.subscription.matches(copy.message):
        return False
    if own.subscription is not delivery.subscription and history.left_queue_from(own) < delivery.at:
        return False
    is_exclusive = "x-single-active-consumer" in copy.queue.arguments
    is_troubled = history.has_fault(0, own.at) and delivery.at < history.recovered_at
    for rival in copy.queue.subscriptions:
        if rival is delivery.subscription or rival.started_at > delivery.at:
            continue
        if is_troubled and not rival.has_closed_cleanly:
            return False  # The queue may not know yet that this consumer has gone.
        if rival.ended_at + SLACK > copy.message.sent_at:
            has_given_back = min(rival.left_at, rival.stalled_at) < own.at
            is_bystander = is_exclusive and not (
                rival.is_polling or delivery.subscription.is_polling
            )
            if is_troubled or (has_given_back and not is_bystander):
                return False
    return True


def _rejected_before(first, second):
    """Return whether one channel rejected both, each on its only delivery, in this order."""
    if len(first.deliveries) != 1 or len(second.deliveries) != 1:
        return False
    one, other = first.deliveries[0], second.deliveries[0]
    return (
        one.subscription is other.subscription
        and one.outcome is other.outcome is Outcome.REJECT
        and one.settle_sequence < other.settle_sequence
    )


def _expired_before(history, first, second):
    """Return whether both only waited out the same TTL in one queue, in this order."""
    return (
        first.queue is second.queue
        and not (first.deliveries or second.deliveries)
        and all(other.started_at > history.recovered_at for other in first.queue.subscriptions)
        and first.message.properties == second.message.properties
        and not (first.message.delay or second.message.delay)
        and entered_before(history, first, second)
    )
