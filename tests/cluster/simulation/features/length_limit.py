"""`x-max-length`: a queue keeps to its limit, and drops or refuses only when it may be full."""

from tests.cluster.simulation.feature import Feature
from tests.cluster.simulation.history import NEVER, require


class LengthLimit(Feature):
    chance = 0.2

    def configure(self, queue):
        overflow = self.random.choice(["drop-head", "reject-publish", "reject-publish-dlx"])
        queue.arguments |= {"x-max-length": self.random.choice([1, 3, 8]), "x-overflow": overflow}
        queue.may_discard = True

    def explains_absence(self, copy):
        arguments = copy.queue.arguments
        is_discarded = "x-dead-letter-exchange" not in arguments
        may_drop = arguments["x-overflow"] == "drop-head" or copy.message.is_held_by_exchange
        is_dropped = may_drop and arguments["x-overflow"] != "reject-publish"
        return is_discarded and is_dropped and self._may_have_been_full(copy, NEVER)

    def explains_death(self, dead_letter):
        is_full = self._may_have_been_full(dead_letter.source, dead_letter.deliveries[0].at)
        return dead_letter.death_reason == "maxlen" and is_full

    def check(self, queue):
        """Check that the first consumer found no more messages than the limit."""
        if queue.subscriptions:
            start = queue.subscriptions[0].started_at
            kept = [copy for copy in queue.delivered_copies() if copy.ready_by < start]
            is_within = len(kept) <= queue.arguments["x-max-length"]
            is_sure = not any(map(self.history.may_be_doubled, kept))
            require(is_within or not is_sure, "{} kept {} messages", queue, len(kept))

    def _may_have_been_full(self, copy, before):
        """Return whether enough messages can have shared the queue with the copy until then."""
        history, queue = self.history, copy.queue
        others = [
            queue.copy_of(message)
            for message in history.messages
            if queue in message.targets and message.sent_at < before
        ]
        if any(map(history.may_be_doubled, others)):
            return True
        holds_dead_letters = "x-dead-letter-exchange" in queue.arguments
        present = [
            other
            for other in others
            if holds_dead_letters or history.removed_by(other) > copy.message.sent_at
        ]
        return len(present) > queue.arguments["x-max-length"]
