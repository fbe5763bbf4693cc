"""`x-delivery-limit`: a message is dead-lettered past its limit, and never before."""

from tests.cluster.simulation.feature import Feature
from tests.cluster.simulation.history import NEVER, Disruption, require


class DeliveryLimit(Feature):
    chance = 0.2

    def configure(self, queue):
        queue.arguments["x-delivery-limit"] = self.random.choice([0, 1, 2])

    def explains_death(self, dead_letter):
        copy, died_by = dead_letter.source, dead_letter.deliveries[0].at
        if dead_letter.death_reason != "delivery_limit":
            return False
        disruptions = self.history.disruptions_of(copy.queue, copy.message.sent_at, died_by)
        unseen = len(disruptions) - disruptions.count(Disruption.HAND_OVER)
        # A hand-over never takes a message past its limit, so some client must have failed.
        has_failed = any(
            delivery.held_until < died_by
            and not (delivery.is_final and not delivery.subscription.is_transactional)
            for delivery in copy.deliveries
        )
        is_past = len(copy.deliveries) + unseen > copy.queue.arguments["x-delivery-limit"]
        return is_past and (has_failed or unseen > 0)

    def check(self, queue):
        limit = queue.arguments["x-delivery-limit"]
        for copy in queue.delivered_copies():
            counts = [delivery.headers.get("x-delivery-count", 0) for delivery in copy.deliveries]
            require(max(counts) <= limit, "{} was delivered past its limit", copy)
            if not self.history.disruptions_of(queue, copy.message.sent_at, NEVER):
                is_within = len(counts) <= limit + 1 or self.history.may_be_doubled(copy)
                require(is_within, "{} was delivered past its limit", copy)
