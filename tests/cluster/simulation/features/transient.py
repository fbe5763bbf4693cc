"""Transient messages, which only an unreplicated queue may lose, and only when its node stops."""

from tests.cluster.simulation.feature import Feature


class Transient(Feature):
    is_on_every_queue = True

    async def set_up(self):
        for queue in self.history.queues.values():
            if queue.takes_dead_letters:
                queue.features.append(self)

    def prepare(self, message):
        if self.random.random() < 0.4:
            message.properties["delivery_mode"] = 1

    def explains_absence(self, copy):
        is_transient = copy.message.properties["delivery_mode"] == 1
        return is_transient and self.history.went_down(copy.queue, after=copy.message.sent_at)
