"""`x-expires` and auto-delete: a queue is deleted only while nobody uses it."""

from tests.cluster.simulation.clients.consumer import Consumer
from tests.cluster.simulation.feature import Feature


class UnusedQueues(Feature):
    def configure(self, queue):
        if queue.kind != "quorum" and self.random.random() < 0.4:
            queue.auto_delete = True
            queue.consumer_count = max(queue.consumer_count, 1)
        else:
            queue.arguments["x-expires"] = self.random.choice([500, 1000, 2000])

    async def run(self):
        """Keep some of the queues in use throughout."""
        for queue in self.queues:
            if self.random.random() < 0.4:
                node = self.random.choice(list(self.world.nodes.values()))
                self.world.spawn(Consumer(self.world, f"{queue.name}/keeper", node, queue).drain())

    def explains_deletion(self, queue):
        idle_from = queue.deleted_at - queue.arguments.get("x-expires", 0) / 1000
        return not any(
            subscription.accepted_at < queue.deleted_at
            and self._counted_until(subscription) > max(idle_from, subscription.accepted_at)
            for subscription in queue.subscriptions
        )

    def _counted_until(self, subscription):
        """Return until when the queue had to count a consumer. One on a failed node is gone."""
        faults = [
            fault.start
            for fault in self.history.faults
            if subscription.node in fault.nodes and fault.end > subscription.started_at
        ]
        return min([subscription.left_at, *faults])
