"""`x-message-ttl` and `expiration`: a message never expires early, and is not delivered late."""

from tests.cluster.simulation.feature import Feature
from tests.cluster.simulation.history import NEVER, SLACK, require

_COMMIT_SECONDS = 0.1  # A shorter TTL does not run out while a replicated queue commits.


class Ttl(Feature):
    chance = 0.25
    is_on_every_queue = True

    def __init__(self, world, random):
        super().__init__(world, random)
        self._share_with_expiration = random.choice([0, 0.3])

    def configure(self, queue):
        queue.may_discard = True
        if self.random.random() < 0.7:
            queue.arguments["x-message-ttl"] = self.random.choice([0, 20, 200, 700, 1500])

    def prepare(self, message):
        if self.random.random() < self._share_with_expiration:
            message.properties["expiration"] = str(self.random.choice([0, 5, 100, 600]))

    def explains_absence(self, copy):
        is_discarded = "x-dead-letter-exchange" not in copy.queue.arguments
        return is_discarded and copy.ready_from + _ttl_of(copy) < self.world.clock.now

    def explains_death(self, dead_letter):
        expires_from = dead_letter.source.ready_from + _ttl_of(dead_letter.source) - 0.002
        return dead_letter.death_reason == "expired" and expires_from < dead_letter.deliveries[0].at

    def outlives_deletion(self, copy):
        """A queue that expires first dead-letters the messages that expired before it."""
        queue = copy.queue
        return (
            "x-expires" in queue.arguments
            and queue.delete_sent_at == NEVER
            and not copy.deliveries
            and copy.ready_by + _ttl_of(copy) + SLACK < self._idle_until(copy)
        )

    def check(self, queue):
        if "x-delayed-retry-min" in queue.arguments:
            return  # The TTL starts anew after each retry.
        for copy in queue.delivered_copies():
            if not copy.message.delay and not self.history.may_be_doubled(copy):
                expired_by = copy.ready_by + max(_ttl_of(copy), _COMMIT_SECONDS) + SLACK
                for delivery in copy.deliveries:
                    is_late = self._awaited_from(delivery) > expired_by
                    require(not is_late, "{} had expired before {}", copy, delivery)

    def _awaited_from(self, delivery):
        """Return since when a consumer may have waited for a message, which defers its expiry.

        Turns reorder the messages that one commit releases, so any may fill the oldest credit.
        """
        together = [delivery]
        if "x-fair-by" in delivery.copy.queue.arguments:
            together = [
                other
                for subscription in delivery.copy.queue.subscriptions
                for other in subscription.deliveries
                if abs(other.at - delivery.at) < SLACK
            ]
        return min(map(self.history.left_queue_from, together))

    def _idle_until(self, copy):
        """Return a time before which the queue cannot have decided to delete itself."""
        faults = [fault.start for fault in self.history.faults]
        uses = [subscription.left_at for subscription in copy.queue.subscriptions]
        idle_from = max([self.world.started_at, *(at for at in uses if at < min([NEVER, *faults]))])
        return (
            min(idle_from + copy.queue.arguments["x-expires"] / 1000, copy.queue.deleted_at) - 0.2
        )


def _ttl_of(copy):
    own = float(copy.message.properties.get("expiration", NEVER))
    return min(own, copy.queue.arguments.get("x-message-ttl", NEVER)) / 1000
