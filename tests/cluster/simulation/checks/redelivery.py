"""A message comes again only with a cause, and its flag and its delivery count tell the truth."""

from itertools import pairwise

from tests.cluster.simulation.history import NEVER, Disruption, require

_COUNTING_ARGUMENTS = {"x-queue-type", "x-delivery-limit", "x-delayed-retry-min"}


def check(history, queue):
    for copy in queue.delivered_copies():
        # One turn can deliver to a channel, close that, and deliver again, in any order of sockets.
        copy.deliveries.sort(key=lambda delivery: (delivery.at, delivery.subscription.closing_at))
        if not history.may_be_doubled(copy):
            _check_flags(history, copy)
            _check_repeats(history, copy)
            if _COUNTING_ARGUMENTS & queue.arguments.keys():
                _check_counts(history, copy)


def _check_flags(history, copy):
    """Check the flags. A fault can hold up the first delivery until after the second."""
    first, *_ = copy.deliveries
    unflagged = [delivery for delivery in copy.deliveries if not delivery.redelivered]
    require(len(unflagged) <= 1, "{} came twice without the redelivered flag", copy)
    for delivery in unflagged:
        is_first = history.left_queue_from(delivery) <= first.at
        require(is_first, "{} came again without the redelivered flag, in {}", copy, delivery)
    if not unflagged:
        is_explained = _may_seem_delivered(history, copy, first.at)
        require(is_explained, "{} was flagged as redelivered in its first delivery", copy)


def _may_seem_delivered(history, copy, before):
    """Return whether the queue could not be sure, by then, that no client had seen the copy."""
    queue, start = copy.queue, copy.message.sent_at
    # A delayed message that fell due during a disruption is flagged, with all that are before it.
    delayed = [other for other in history.messages if other.delay and queue in other.targets]
    for disruption in history.disruptions:
        if any(disruption.overlaps(other.sent_at, before) for other in delayed):
            return True
        if disruption.queue in (None, queue) and disruption.overlaps(start, before):
            selects = queue.arguments.keys() & {"x-message-groups", "x-fair-by"}
            is_out_of_order = queue.filter_colours or selects
            if disruption.kind is not Disruption.HAND_OVER or is_out_of_order:
                return True
            # The copy may have been on its way to a consumer, or to the target of a move.
            if any(disruption.overlaps(move.start, move.end) for move in queue.moves):
                return True
            if any(disruption.overlaps(s.started_at, s.ended_at) for s in queue.subscriptions):
                return True
    return False


def _check_repeats(history, copy):
    for earlier, later in pairwise(copy.deliveries):
        start = min(history.left_queue_from(earlier), history.left_queue_from(later))
        if not history.disruptions_of(copy.queue, start, later.at):
            is_back = earlier.held_until < later.at
            require(is_back, "{} was still unacknowledged at {}", copy, later)
            is_in_doubt = earlier.subscription.is_transactional
            require(is_in_doubt or not earlier.is_final, "{} came back in {}", copy, later)
    for delivery in copy.deliveries:
        if delivery.is_final and delivery.committed_at < NEVER:
            for later in copy.deliveries:
                is_stale = history.left_queue_from(later) > delivery.committed_at
                require(not is_stale, "{} was settled and committed before {}", copy, later)


def _check_counts(history, copy):
    """Check `x-delivery-count`. A disruption may count an unseen delivery, or miss one."""
    for index, delivery in enumerate(copy.deliveries):
        count = delivery.headers.get("x-delivery-count", 0)
        disruptions = history.disruptions_of(copy.queue, copy.message.sent_at, delivery.at)
        least = 0 if disruptions else index
        others = [other for other in copy.deliveries if other is not delivery]
        seen = sum(history.left_queue_from(other) <= delivery.at for other in others)
        most = seen + len(disruptions) if disruptions else index
        problem = "{} has the delivery count {} after {} deliveries, in {}"
        require(least <= count <= most, problem, copy, count, index, delivery)
