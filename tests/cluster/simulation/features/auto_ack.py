"""Consumers that do not acknowledge, and so lose what was on its way to them when they fail."""

from tests.cluster.simulation.feature import Feature


class AutoAck(Feature):
    chance = 0.08

    def configure(self, queue):
        queue.allows_auto_ack = True

    def explains_absence(self, copy):
        return any(
            subscription.auto_ack
            and not subscription.has_closed_cleanly
            and subscription.ended_at > copy.message.sent_at
            for subscription in copy.queue.subscriptions
        )
