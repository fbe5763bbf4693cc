"""De-duplication: a queue drops a message if it knows its key, and only then."""

from itertools import permutations

from tests.cluster.simulation.feature import Feature
from tests.cluster.simulation.history import require

_HEADER = "x-deduplication-header"


class Deduplication(Feature):
    chance = 0.2

    def __init__(self, world, random):
        super().__init__(world, random)
        self._keys = []

    def configure(self, queue):
        queue.arguments["x-message-deduplication"] = queue.may_discard = True
        if self.random.random() < 0.5:
            queue.arguments["x-cache-ttl"] = 3_600_000

    def prepare(self, message):
        if not self._keys or self.random.random() < 0.5:
            self._keys.append(f"key{message.number}")
        message.headers[_HEADER] = self.random.choice(self._keys[-3:])

    def explains_absence(self, copy):
        """Return whether another message can have held the key when this one came."""
        message, queue = copy.message, copy.queue
        came_by = self.world.clock.now if message.is_held_by_exchange else message.confirmed_at
        return not copy.deliveries and any(
            other.message.sent_at < came_by
            and (
                "x-cache-ttl" in queue.arguments or self.history.removed_by(other) > message.sent_at
            )
            and self._may_have_entered(other)
            for other in self._others_with_key(copy)
        )

    def check(self, queue):
        kept = [copy for copy in queue.delivered_copies() if _keeps_key(copy)]
        for original, duplicate in permutations(kept, 2):
            if _key_of(original) == _key_of(duplicate):
                is_known = "x-cache-ttl" in queue.arguments or _was_waiting(original, duplicate)
                require(not is_known, "{} has the key of {}", duplicate, original.message)
        if "x-cache-ttl" in queue.arguments:
            for copy in kept:
                count = sum(not delivery.redelivered for delivery in copy.deliveries)
                require(count <= 1, "{} entered twice despite its key", copy)

    def _others_with_key(self, copy):
        queue, key = copy.queue, _key_of(copy)
        return [
            queue.copy_of(message)
            for message in self.history.messages
            if key and message.headers.get(_HEADER) == key
            if message is not copy.message and queue in message.targets
        ]

    def _may_have_entered(self, copy):
        """Return whether the copy was seen, or may have left the queue unseen."""
        others = [feature for feature in copy.queue.features if feature is not self]
        return (
            copy.deliveries
            or copy.dead_letters
            or any(target.lost_all_replicas for target in copy.queue.dead_letter_targets)
            or copy.message.properties["delivery_mode"] == 1
            or any(feature.explains_absence(copy) for feature in others)
        )


def _key_of(copy):
    return copy.message.headers.get(_HEADER)


def _keeps_key(copy):
    """Return whether the copy has a key that outlives a restart."""
    is_stored = copy.queue.is_replicated or copy.message.properties["delivery_mode"] == 2
    # An unreplicated queue delivers before it syncs, so only a confirm proves that a key is stored.
    is_sure = copy.queue.is_replicated or copy.ready_by < float("inf")
    return _key_of(copy) and is_stored and is_sure


def _was_waiting(original, duplicate):
    """Return whether the original was in the queue for as long as the duplicate was on its way."""
    one, other = original.message, duplicate.message
    return (
        not (one.is_held_by_exchange or other.is_held_by_exchange)
        and one.confirmed_at < other.sent_at
        and other.confirmed_at < original.deliveries[0].subscription.started_at
    )
