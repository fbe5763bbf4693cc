"""`x-fair-by`: each tenant's messages keep their order, and tenants take turns."""

from itertools import pairwise

from tests.cluster.simulation.checks.order import was_passed_over
from tests.cluster.simulation.feature import Feature
from tests.cluster.simulation.history import require


class Tenants(Feature):
    def __init__(self, world, random):
        super().__init__(world, random)
        world.storage_limits |= {"tenant_record_messages": random.choice([2, 6])}

    def configure(self, queue):
        queue.arguments["x-fair-by"] = "tenant"

    def prepare(self, message):
        tenant = self.random.choice(["flood"] * 5 + ["small", "other", None])
        if tenant is not None:
            message.headers["tenant"] = tenant

    def keeps_order(self, first, second):
        return _tenant_of(first) == _tenant_of(second)

    def check(self, queue):
        if queue.may_discard or queue.moves or "x-message-groups" in queue.arguments:
            return  # A tenant may spend its turn on a message that no consumer gets.
        for subscription in queue.subscriptions:
            if subscription.colour is None:
                for first, second in pairwise(subscription.deliveries):
                    if _line_of(first.copy) == _line_of(second.copy):
                        self._check_nobody_waited(queue, first, second)

    def _check_nobody_waited(self, queue, first, second):
        """Check two turns in a row against each tenant that had a message ready before both."""
        history, start = self.history, self.history.left_queue_from(first)
        if history.disruptions_of(queue, 0, second.at):
            return  # A new leader begins the turns anew.
        copies = [copy for copy in queue.delivered_copies() if copy.priority == first.copy.priority]
        served = {
            _tenant_of(copy)
            for copy in copies
            for delivery in copy.deliveries
            if delivery.at >= start and history.left_queue_from(delivery) <= second.at
        }
        self.world.reached["two turns in a row"] += 1
        for copy in copies:
            is_waiting = copy.ready_by < start and second.at < copy.deliveries[0].at
            if is_waiting and not copy.message.delay and _tenant_of(copy) not in served:
                is_passed = all(was_passed_over(history, copy, each) for each in (first, second))
                require(not is_passed, "{} had a second turn before {}", second, copy)


def _tenant_of(copy):
    return copy.message.headers.get("tenant")


def _line_of(copy):
    return copy.priority, _tenant_of(copy)
