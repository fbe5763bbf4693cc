"""What a queue should do, in lists: no disk, no batching and nothing shared with the broker."""

from collections import Counter
from dataclasses import dataclass, replace
from itertools import count
from math import inf

# Where dead letters are sent.
NOWHERE = "nowhere"  # The queue has no dead-letter exchange.
TO_A_QUEUE = "to a queue"
TO_ITSELF = "to itself"
TO_A_FULL_QUEUE = "to a full queue"
TO_NO_QUEUE = "to no queue"
TO_NO_EXCHANGE = "to no exchange"
TO_A_LATE_EXCHANGE = "to a late exchange"  # At least once: they are held until it is declared.

_OBSTACLES = {
    NOWHERE: "delivery_limit",
    TO_ITSELF: "cycle",
    TO_A_FULL_QUEUE: "target_full",
    TO_NO_QUEUE: "no_route",
    TO_NO_EXCHANGE: "exchange_missing",
}


@dataclass(frozen=True)
class Options:
    quorum: bool = False
    priority_max: int | None = None
    ttl_ms: int | None = None
    length_max: int | None = None
    bytes_max: int | None = None
    overflow: str = "drop-head"
    delivery_limit: int | None = None
    dead_letters: str = NOWHERE
    parks: bool = True
    keeps_history: bool = False

    @property
    def has_quorum_priorities(self):
        return self.quorum and self.priority_max is None


@dataclass
class Item:
    id: int
    size: int
    persistent: bool
    priority: int | None
    ttl_ms: int | None
    place: tuple = ()  # Ready items leave in this order.
    goes_first: bool = False  # It was requeued, in a queue with a quorum queue's priorities.
    deadline_ms: float = inf
    deliveries: int = 0
    deaths: tuple = ()  # Their reasons, oldest first.
    parked_reason: str | None = None


class PlainQueue:
    def __init__(self, options):
        self.options = options
        self.dead_letters = options.dead_letters
        self.now_ms = 0
        self.prefetch = None  # Of the one consumer, if there is one.
        self.auto_ack = False
        self.divisor = None  # If the consumer has a filter: of the ids that it matches.
        self.is_paused = False
        self.has_rate = False  # It is so low that it allows one delivery, and no second.
        self._rate_allows = inf
        self.delivered = []  # To the consumer, and not yet compared.
        self._consumer_tags = set()
        self._tags = count(1)
        self._arrivals = count()
        self._reached = {}  # By priority, the last arrival that was delivered without a filter.
        # Every published item is in one of these.
        self.ready = []
        self.unacked = {}
        self.held = []
        self.dead = []
        self.parked = []
        self.acked = 0
        self.discards = Counter()
        self.lost_as_transient = 0
        self.history = Counter()  # Of the id, size, outcome and deliveries of each that has left.

    def publish(self, item):
        """Add an item, and return False if it is refused."""
        if self._refuses(item):
            if self.options.overflow == "reject-publish-dlx" and self.dead_letters != NOWHERE:
                self._dead_letter(item, "maxlen")  # It never was in the queue.
            else:
                self.discards["refused"] += 1
            return False
        ttl_ms = min(_or_infinite(item.ttl_ms), _or_infinite(self.options.ttl_ms))
        item.deadline_ms = self.now_ms + ttl_ms
        self._append(item)
        self._dispatch()
        if ttl_ms == 0 and item in self.ready:
            self.ready.remove(item)
            self._die(item, "expired")
        self._trim()
        return True

    def get(self, auto_ack, divisor=None):
        """Return the tag and the item as it was before this delivery, or None."""
        while self._rate_allows and not self.is_paused and (item := self._first_match(divisor)):
            self.ready.remove(item)
            if not self._is_exhausted(item):
                if divisor is None:
                    self._mark_reached(item)
                return self._hand_over(item, auto_ack)
            self._die(item, "delivery_limit")  # A stopping broker took it back, and moved nothing.
        return None

    def consume(self, prefetch, auto_ack, divisor=None):
        self.prefetch, self.auto_ack = inf if auto_ack else prefetch or inf, auto_ack
        self.divisor = divisor
        self._consumer_tags = set()
        self._dispatch()

    def set_paused(self, is_paused):
        self.is_paused = is_paused
        self._dispatch()

    def set_rate(self, has_rate):
        self.has_rate, self._rate_allows = has_rate, 1 if has_rate else inf
        self._dispatch()

    def cancel(self):
        self.prefetch = None

    def settle(self, tags, outcome):
        for item in [self.unacked.pop(tag) for tag in tags]:
            if outcome == "ack":
                self.acked += 1
                self._record(item, "acked")
            elif outcome == "reject":
                self._die(item, "rejected")
            elif self._is_exhausted(item):
                self._die(item, "delivery_limit")
            elif self.moves_to_the_back(outcome):
                self._append(item)
            else:
                is_reached = item.place[1] <= self._reached.get(item.place[0], -1)
                item.goes_first = self.options.has_quorum_priorities and is_reached
                self._insert(item)
        self.advance(0)

    def close_channel(self):
        self.cancel()
        self.settle(list(self.unacked), "abandon")
        self._tags = count(1)

    def purge(self):
        self.discards["purged"] += len(self.ready)
        for item in self.ready:
            self._record(item, "purged")
        self.ready = []

    def take_out(self, items, outcome):
        for item in items:
            self.ready.remove(item)
            self._record(item, outcome)

    def advance(self, duration_ms):
        self.now_ms += duration_ms
        for item in [item for item in self.ready if self.is_overdue(item)]:
            self.ready.remove(item)
            self._die(item, "expired")
        self._trim()
        self._dispatch()

    def declare_late_exchange(self):
        self.dead_letters = TO_A_QUEUE
        self.dead += self.held
        self.held = []

    def restart(self, downtime_ms):
        items, self.ready = [*self.ready, *self.unacked.values()], []
        for item in items:
            item.goes_first = False
            self._insert(item)
        self.unacked, self.prefetch, self._tags = {}, None, count(1)
        for items in [self.dead] + [self.ready, self.held, self.parked] * (not self.options.quorum):
            self.lost_as_transient += sum(not item.persistent for item in items)
            items[:] = [item for item in items if item.persistent]
        self._rate_allows = int(not self.ready) if self.has_rate else inf
        self.advance(downtime_ms)

    def is_overdue(self, item):
        return item.deadline_ms < self.now_ms

    def moves_to_the_back(self, outcome):
        if outcome == "reject":
            return self.dead_letters == TO_ITSELF
        return outcome == "requeue" and self.options.quorum and self.options.delivery_limit is None

    def would_trim(self, added):
        return self.options.overflow == "drop-head" and self._exceed_limits(self.ready + added)

    def _first_match(self, divisor):
        if divisor is None:
            return next(iter(self.ready), None)
        matches = [item for item in self.ready if item.id % divisor == 0]
        return min(matches, key=lambda item: item.place, default=None)

    def _mark_reached(self, item):
        priority, arrival = item.place
        self._reached[priority] = max(self._reached.get(priority, -1), arrival)

    def _refuses(self, item):
        waiting = [*self.ready, *self.held, item]
        return self.options.overflow != "drop-head" and self._exceed_limits(waiting)

    def _exceed_limits(self, items):
        too_many = len(items) > _or_infinite(self.options.length_max)
        return too_many or sum(item.size for item in items) > _or_infinite(self.options.bytes_max)

    def _is_exhausted(self, item):
        return item.deliveries > _or_infinite(self.options.delivery_limit)

    def _append(self, item):
        if self.options.has_quorum_priorities:
            priority = 4 if item.priority is None else item.priority
        else:
            priority = min(item.priority or 0, self.options.priority_max or 0)
        item.place, item.goes_first = (-priority, next(self._arrivals)), False
        self._insert(item)

    def _insert(self, item):
        self.ready.append(item)
        self.ready.sort(key=lambda each: (not each.goes_first, each.place))

    def _trim(self):
        while self.would_trim([]):
            self._die(self.ready.pop(0), "maxlen")

    def _dispatch(self):
        while len(self._consumer_tags & self.unacked.keys()) < (self.prefetch or 0):
            delivery = self.get(self.auto_ack, self.divisor)
            if delivery is None:
                return
            self._consumer_tags.add(delivery[0])
            self.delivered.append(delivery)

    def _hand_over(self, item, auto_ack):
        tag = next(self._tags)
        self._rate_allows -= 1
        if auto_ack:
            self.acked += 1
            self._record(replace(item, deliveries=item.deliveries + 1), "acked")
        else:
            self.unacked[tag] = replace(item, deliveries=item.deliveries + 1)
        return tag, item

    def _record(self, item, outcome):
        if self.options.keeps_history:
            self.history[item.id, item.size, outcome, item.deliveries] += 1

    def _die(self, item, reason):
        self._record(item, {"maxlen": "dropped", "delivery_limit": "rejected"}.get(reason, reason))
        self._dead_letter(item, reason)

    def _dead_letter(self, item, reason):
        dead_letter = replace(item, deaths=(*item.deaths, reason), ttl_ms=None, deliveries=0)
        if self.dead_letters == NOWHERE and (reason != "delivery_limit" or not self.options.parks):
            self.discards[reason] += 1
        elif self.dead_letters == TO_A_QUEUE:
            self.dead.append(dead_letter)
        elif self.dead_letters == TO_A_LATE_EXCHANGE:
            self.held.append(dead_letter)
        elif self.dead_letters == TO_ITSELF and reason == "rejected":
            if self.options.overflow == "reject-publish" and self._refuses(dead_letter):
                self._park(dead_letter, "target_full")
            else:
                self.publish(dead_letter)
        else:
            self._park(dead_letter, _OBSTACLES[self.dead_letters])

    def _park(self, dead_letter, obstacle):
        if self.options.parks:
            self.parked.append(replace(dead_letter, parked_reason=obstacle))
        else:
            self.discards["not_parked"] += 1


def _or_infinite(limit):
    return inf if limit is None else limit
