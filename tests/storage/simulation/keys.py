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

    def note_publish(self, copy, now_ms):
        name = copy.origin.name, copy.message.key
        if copy.message.key is None or not copy.origin.deduplicates:
            return
        earlier = self._claimants[name]
        if copy.origin.durable and copy.message.persistent:  # It takes a transient key over.
            self._displaced.update(other for other in earlier if not other.may_survive)
            earlier = [other for other in earlier if other.may_survive]
        if not all(self._has_lapsed(other, now_ms) for other in earlier):
            copy.excused = True
            self._unsure.add(copy)
        self._claimants[name].append(copy)
        self.used[name] = copy

    def judge(self, name):
        """The broker has just acted on the key's last copy. True if that was surely a duplicate."""
        *earlier, copy = self._claimants[name]
        if not any(self._still_holds(other) for other in earlier):
            return False
        require(not copy.first_seen, "a duplicate was let in", copy)
        copy.is_duplicate = True
        self._claimants[name].pop()
        return True

    def note_deletion(self, queue):
        """A crash may bring the queue back with its keys, so none of them is used again."""
        self.used = {name: copy for name, copy in self.used.items() if name[0] != queue}

    def note_recovery(self, found):
        """A key survives if and only if its publish did."""
        for copies in self._claimants.values():
            for copy in list(copies):
                if copy in found:
                    self._unsure.discard(copy)
                elif _took_its_key_along(copy):
                    copies.remove(copy)
                elif not self._history.is_durable(copy.published):
                    self._unsure.add(copy)

    def _has_lapsed(self, copy, now_ms):
        origin = copy.origin
        if copy.was_refused:
            return True
        if origin.is_governed:
            return False
        if origin.cache_ttl_ms is not None:
            return self._history.heard_ms(copy.sent) + origin.cache_ttl_ms < now_ms
        has_ended = copy.settled and self._history.heard_ms(copy.settled) <= now_ms
        return has_ended or copy.place != origin.name

    def _still_holds(self, copy):
        if copy in self._unsure or copy.may_be_refused or copy.was_refused:
            return False
        if copy in self._displaced:
            return False
        if copy.origin.cache_ttl_ms is not None:
            return copy.origin.cache_ttl_ms == HOUR_MS
        return not copy.origin.is_governed and copy.is_surely_at_home()


def _took_its_key_along(absent):
    was_never_stored = not absent.may_survive or (absent.must_survive and absent.is_owed())
    origin = absent.origin
    lasts_until_settled = origin.cache_ttl_ms is None and not origin.is_governed
    return was_never_stored or (lasts_until_settled and not absent.may_be_dropped)
