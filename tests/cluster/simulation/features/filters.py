"""A consumer with a selector gets only what it matches, in order, and the rest stay for others."""

from tests.cluster.simulation.feature import Feature
from tests.cluster.simulation.history import require

_COLOURS = ("red", "green", "blue")


class Filters(Feature):
    def configure(self, queue):
        queue.filter_colours = _COLOURS
        queue.consumer_count = max(queue.consumer_count, 2)

    def prepare(self, message):
        if self.random.random() < 0.9:
            message.headers["colour"] = self.random.choice(_COLOURS)

    def check(self, queue):
        for subscription in queue.subscriptions:
            for delivery in subscription.deliveries:
                self.world.reached["filtered deliveries"] += subscription.colour is not None
                is_wanted = subscription.matches(delivery.copy.message)
                require(is_wanted, "{} does not match the filter of {}", delivery, subscription)
