"""`x-single-active-consumer`: the next consumer starts only once the last holds nothing."""

from itertools import combinations

from tests.cluster.simulation.feature import Feature
from tests.cluster.simulation.history import require


class SingleActiveConsumer(Feature):
    def configure(self, queue):
        queue.arguments["x-single-active-consumer"] = True
        queue.consumer_count = self.random.choice([2, 3])
        queue.has_consumer_priorities = self.random.random() < 0.5

    def check(self, queue):
        history = self.history
        pushed = [
            delivery
            for delivery in history.deliveries
            if delivery.copy.queue is queue and not delivery.subscription.is_polling
        ]
        for held, later in combinations(pushed, 2):
            if held.subscription is not later.subscription and held.held_until > later.at:
                start = min(history.left_queue_from(held), history.left_queue_from(later))
                is_disrupted = history.disruptions_of(queue, start, later.at)
                problem = "{} had two active consumers: {} still held {} at {}"
                require(is_disrupted, problem, queue, held.subscription, held.copy.message, later)
