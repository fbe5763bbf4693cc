"""A compact hash table of de-duplication keys: three words for each, and no object.

The words are the two halves of the key's digest and its claim. A positive claim is when the key
expires. A negative one is the location of its message, inverted, and holds for as long as the
message is there. Nothing is deleted: a key whose claim has lapsed goes when its shard is rebuilt.
"""

from typing import Final, final

from librt.vecs import append, vec
from mypy_extensions import i64

from leveret.broker.limits import Budget
from leveret.runtime.scheduler import NEVER, Scheduler
from leveret.storage.queue.backlog import Backlog
from leveret.storage.queue.seek import is_live
from leveret.storage.subqueue_keys import POSITION_MASK, subqueue_key_of

DURABLE: Final = 1  # A flag in the second word, which is not part of the digest.

_WORDS: Final = 3
_SLOTS_MIN: Final = 8
# A large table has many shards, so that no rebuild takes long.
_SHARDS: Final = 256
_UNSHARDED_MAX: Final = 1 << 14


@final
class Shard:
    """One part of the table, with open addressing. A slot whose claim is 0 is empty."""

    def __init__(self, slots: i64, salt: i64) -> None:
        self.slots = slots
        self.count: i64 = 0
        self._salt = salt  # So that nobody can choose keys that crowd together.
        words = vec[i64](capacity=_WORDS * slots)
        for _ in range(_WORDS * slots):
            words = append(words, 0)
        self.words = words

    def locate(self, high: i64, low: i64) -> i64:
        """Return the offset of the key's slot, or of the empty slot that it would get."""
        words = self.words
        at = _WORDS * (((high ^ self._salt) >> 8) % self.slots)
        while words[at + 2] and (words[at] != high or (words[at + 1] ^ low) & ~DURABLE):
            at += _WORDS
            if at == len(words):
                at = 0
        return at

    def put(self, high: i64, low: i64, claim: i64) -> i64:
        """Store a key, and return 1 if it is new or else 0."""
        words, at = self.words, self.locate(high, low)
        added = i64(0) if words[at + 2] else i64(1)
        words[at], words[at + 1], words[at + 2] = high, low, claim
        self.count += added
        return added


@final
class KeyTable:
    """The keys of one queue, each with its claim."""

    def __init__(self, backlog: Backlog, scheduler: Scheduler, budget: Budget, salt: i64) -> None:
        self._backlog = backlog
        self._scheduler = scheduler
        self._budget = budget
        self._salt = salt
        self.shards = [Shard(_SLOTS_MIN, self._salt)]
        self.count: i64 = 0  # It includes the lapsed keys that no rebuild has removed yet.
        self.soonest_ms: i64 = NEVER  # Lowered to each expiry that is put in or kept.
        self.has_location_claims = False  # Set by each such claim that is put in or kept.

    def claim_of(self, high: i64, low: i64) -> i64:
        """Return a key's claim, which may have lapsed, or 0 if the key is unknown."""
        shard = self.shards[self._index_of(high)]
        return shard.words[shard.locate(high, low) + 2]

    def is_durable(self, high: i64, low: i64) -> bool:
        shard = self.shards[self._index_of(high)]
        return shard.words[shard.locate(high, low) + 1] & DURABLE != 0

    def holds(self, claim: i64) -> bool:
        if claim >= 0:
            return claim >= self._scheduler.now_ms
        subqueue = self._backlog.subqueues.get(subqueue_key_of(~claim))
        return subqueue is not None and is_live(subqueue, ~claim & POSITION_MASK)

    def put(self, high: i64, low: i64, claim: i64) -> None:
        index = self._index_of(high)
        shard = self.shards[index]
        self._add_to_count(shard.put(high, low, claim))
        if claim < 0:
            self.has_location_claims = True
        elif claim < self.soonest_ms:
            self.soonest_ms = claim
        if 4 * shard.count > 3 * shard.slots:
            self.rebuild(index)

    def rebuild(self, index: i64) -> None:
        """Replace a shard by one that has only the keys whose claims hold, and room to grow."""
        old = self.shards[index]
        words, kept = old.words, vec[i64]()
        for at in range(0, i64(len(words)), _WORDS):
            claim = words[at + 2]
            if claim and self.holds(claim):
                kept = append(kept, at)
        count: i64 = len(kept)
        self._add_to_count(-old.count)
        if len(self.shards) == 1 and count > _UNSHARDED_MAX:
            self.shards = [Shard(4 * count // _SHARDS, self._salt) for _ in range(_SHARDS)]
        else:
            self.shards[index] = Shard(2 * count + _SLOTS_MIN, self._salt)
        for at in kept:
            self.put(words[at], words[at + 1], words[at + 2])

    def clear(self) -> None:
        self._add_to_count(-self.count)
        self.shards = [Shard(_SLOTS_MIN, self._salt)]

    def _index_of(self, high: i64) -> i64:
        return (high ^ self._salt) & (i64(len(self.shards)) - 1)

    def _add_to_count(self, keys: i64) -> None:
        self.count += keys
        self._budget.used += keys
