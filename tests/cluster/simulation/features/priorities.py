"""A higher priority goes first, by `x-max-priority` or by a quorum queue's own priorities."""

from itertools import combinations

from tests.cluster.simulation.checks.order import was_passed_over
from tests.cluster.simulation.feature import Feature
from tests.cluster.simulation.history import require

_PRIORITY_MAX = 2


class Priorities(Feature):
    def configure(self, queue):
        if queue.kind != "quorum" or self.random.random() < 0.3:
            queue.arguments["x-max-priority"] = _PRIORITY_MAX

    def prepare(self, message):
        priority = self.random.choice([None, 0, 1, 2, 4, 40])
        if priority is not None:
            message.properties["priority"] = priority

    def check(self, queue):
        if queue.arguments.keys() & {"x-message-groups", "x-delayed-retry-min"}:
            return  # These may hold a message back, whatever its priority.
        history = self.history
        for low, high in combinations(queue.delivered_copies(), 2):
            delivery = low.deliveries[0]
            if queue.has_quorum_priorities and delivery.redelivered:
                continue  # It may have been requeued for a client that never saw it.
            if (
                high.priority > low.priority
                and not high.message.delay
                and high.ready_by < history.left_queue_from(delivery)
            ):
                is_passed = was_passed_over(history, high, delivery)
                require(not is_passed, "{} overtook the higher priority of {}", low, high.message)
