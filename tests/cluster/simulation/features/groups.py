"""Ordered groups: the messages of a group are delivered in order, and one at a time."""

from itertools import permutations

from tests.cluster.simulation.checks.order import entered_before
from tests.cluster.simulation.feature import Feature
from tests.cluster.simulation.history import require


class Groups(Feature):
    def configure(self, queue):
        queue.arguments["x-message-groups"] = True
        queue.consumer_count = max(queue.consumer_count, 2)

    def prepare(self, message):
        if self.random.random() < 0.9:
            message.headers["x-group-id"] = self.random.choice("xyz")

    def keeps_order(self, first, second):
        return _group_of(first) is not None and _group_of(first) == _group_of(second)

    def check(self, queue):
        history = self.history
        for first, second in permutations(queue.delivered_copies(), 2):
            if not self.keeps_order(first, second):
                continue
            for delivery in second.deliveries:
                self._check_one_at_a_time(first, delivery)
            delivery = second.deliveries[0]
            if delivery.at < first.removed_from() and entered_before(history, first, second):
                came_after = history.left_queue_from(first.deliveries[-1]) > delivery.at
                is_passed = came_after and not history.may_be_doubled(first)
                require(not is_passed, "{} overtook {} of its group", second, first.message)

    def _check_one_at_a_time(self, copy, later):
        history = self.history
        # With auto-ack a group goes on at once, so the delivery may have been the first of the two.
        left_at = history.left_queue_from(later) if later.subscription.auto_ack else later.at
        for held in copy.deliveries:
            if held.at <= left_at and later.at < held.held_until:
                start = min(history.left_queue_from(held), history.left_queue_from(later))
                is_disrupted = history.disruptions_of(copy.queue, start, later.at)
                require(is_disrupted, "{} held its group during {}", copy, later)


def _group_of(copy):
    return copy.message.headers.get("x-group-id")
