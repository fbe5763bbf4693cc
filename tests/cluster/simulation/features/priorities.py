"""`x-max-priority`: a higher priority goes first, and messages keep their order within one."""

from itertools import combinations

from tests.cluster.simulation.checks.order import was_passed_over
from tests.cluster.simulation.feature import Feature
from tests.cluster.simulation.history import require

_PRIORITY_MAX = 2


class Priorities(Feature):
    def configure(self, queue):
        queue.arguments["x-max-priority"] = _PRIORITY_MAX

    def prepare(self, message):
        message.properties["priority"] = self.random.randint(0, _PRIORITY_MAX + 1)

    def keeps_order(self, first, second):
        return _priority_of(first) == _priority_of(second)

    def check(self, queue):
        if queue.arguments.keys() & {"x-message-groups", "x-delayed-retry-min"}:
            return  # These may hold a message back, whatever its priority.
        history = self.history
        for low, high in combinations(queue.delivered_copies(), 2):
            delivery = low.deliveries[0]
            if (
                _priority_of(high) > _priority_of(low)
                and not high.message.delay
                and high.ready_by < history.left_queue_from(delivery)
            ):
                is_passed = was_passed_over(history, high, delivery)
                require(not is_passed, "{} overtook the higher priority of {}", low, high.message)


def _priority_of(copy):
    return min(copy.message.properties.get("priority", 0), _PRIORITY_MAX)
