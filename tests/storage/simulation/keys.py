"""Which de-duplication keys each queue surely knows, and which it surely does not."""

from collections import defaultdict

from tests.storage.simulation.errors import require
from tests.storage.simulation.queues import HOUR_MS


class Keys:
    def __init__(self, history):
        self._history = history
        self._claimants = defaultdict(list)  # By queue and key: the copies that may have given it.
        self._unsure = set()  # Those that may have been duplicates, or undone by a crash.
        self._displaced = set()
        self.used = {}  # By queue and key: the last copy that had it.

    def on_publish(self, copy, now_ms):
        name = copy.origin.name, copy.message.key
        if copy.message.key is None or not copy.origin.deduplicates:
            return
        earlier = self._claimants[name]
        if copy.origin.durable and copy.message.persistent:  # It takes a transient key over.
            self._displaced.update(other for other in earlier if not other.may_survive)
            earlier = [other for other in earlier if other.may_survive]
        if not all(self._has_expired(other, now_ms) for other in earlier):
            copy.may_be_gone = True
            self._unsure.add(copy)
        self._claimants[name].append(copy)
        self.used[name] = copy

    def check_duplicate(self, name):
        """Return whether a key's last copy, which was just processed, was surely a duplicate."""
        *earlier, copy = self._claimants[name]
        if not any(self._still_holds(other) for other in earlier):
            return False
        require(not copy.first_seen, "a duplicate was let in", copy)
        copy.is_duplicate = True
        self._claimants[name].pop()
        return True

    def on_deletion(self, queue):
        """Stop using a deleted queue's keys, since a crash may bring the queue back with them."""
        self.used = {name: copy for name, copy in self.used.items() if name[0] != queue}

    def on_recovery(self, found):
        """Update the keys after a crash. A key survives if and only if its publish did."""
        for copies in self._claimants.values():
            for copy in list(copies):
                if copy in found:
                    self._unsure.discard(copy)
                elif _key_ended_with(copy):
                    copies.remove(copy)
                elif not self._history.is_durable(copy.published):
                    self._unsure.add(copy)

    def _has_expired(self, copy, now_ms):
        origin = copy.origin
        if copy.was_refused:
            return True
        if origin.is_policy_driven:
            return False
        if origin.cache_ttl_ms is not None:
            return self._history.processed_ms(copy.sent) + origin.cache_ttl_ms < now_ms
        has_ended = copy.settled and self._history.processed_ms(copy.settled) <= now_ms
        return has_ended or copy.place != origin.name

    def _still_holds(self, copy):
        if copy in self._unsure or copy.may_be_refused or copy.was_refused:
            return False
        if copy in self._displaced:
            return False
        if copy.origin.cache_ttl_ms is not None:
            return copy.origin.cache_ttl_ms == HOUR_MS
        return not copy.origin.is_policy_driven and copy.is_surely_in_origin()


def _key_ended_with(absent):
    was_never_stored = not absent.may_survive or (absent.must_survive and absent.must_exist())
    origin = absent.origin
    lasts_until_settled = origin.cache_ttl_ms is None and not origin.is_policy_driven
    return was_never_stored or (lasts_until_settled and not absent.may_be_dropped)
