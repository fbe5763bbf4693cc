"""Remembers the keys of a queue's messages, so that a publish that repeats one is dropped.

The keys of durable messages are stored in the same journal batch as the messages, as records in a
subqueue of their own. When most of those have lapsed, the rest are copied to a second subqueue, and the
first is purged. Any record whose claim still holds is true, so their order does not matter.
"""

from __future__ import annotations

from hashlib import blake2s
from typing import TYPE_CHECKING, Final, final

from librt.strings import BytesWriter, read_i64_be, write_i64_be
from mypy_extensions import i64

from leveret.broker.queue.features.key_table import DURABLE, KeyTable
from leveret.broker.queue.message_keys import key_in_header
from leveret.message.lookup import text_property
from leveret.message.message import DEDUPLICATION_KEY, Message, make_address
from leveret.message.properties import MESSAGE_ID, NO_PROPERTIES
from leveret.runtime.future import Future
from leveret.runtime.scheduler import NEVER, Procedure, Timer
from leveret.storage.entry import QueueEntry
from leveret.storage.queue.backlog import Backlog
from leveret.storage.queue.scan import read_all, read_all_blocking
from leveret.storage.queue.subqueue import Subqueue
from leveret.storage.subqueue_keys import DEDUPLICATION_SUBQUEUES, pack_location

if TYPE_CHECKING:
    from leveret.broker.queue.queue import Queue

_KEY_BYTES: Final = 24
_RECORD_BYTES_MAX: Final = 2048 * _KEY_BYTES
_NO_ADDRESS: Final = make_address("", "")
_SWEEP_MS: Final = 1000
_URGENT_SWEEP_MS: Final = 10
_SLOTS_PER_SWEEP: Final = 1 << 15


def forget_stored_keys(backlog: Backlog) -> None:
    for subqueue in _key_subqueues(backlog):
        if subqueue.ready:
            subqueue.purge()


def _key_subqueues(backlog: Backlog) -> list[Subqueue]:
    return [backlog.subqueues[key] for key in DEDUPLICATION_SUBQUEUES if key in backlog.subqueues]


@final
class Deduplication:
    def __init__(self, queue: Queue, backlog: Backlog | None = None) -> None:
        """Blocks to read the stored keys, of which there are none but at start-up.

        For a `backlog` that the queue is about to open, run `load` instead.
        """
        self._broker = queue.vhost.broker
        self._backlog = queue.backlog if backlog is None else backlog
        self._scheduler = queue.scheduler
        self._by_id = False
        self._ttl_ms: i64 = 0  # With 0, a key lasts until its message is settled.
        self._table = KeyTable(self._backlog, self._broker.deduplication_budget)
        self._record = BytesWriter()  # The keys that the open batch must still get.
        self._subqueue_key, self._spare_subqueue_key = DEDUPLICATION_SUBQUEUES
        self._timer = Timer(self._scheduler, self._sweep)
        self._next_shard: i64 = 0
        self._sweeps_again = False  # After this round of the shards.
        self._copying = Future(True)
        self._stopped = False
        if backlog is None:
            for subqueue in _key_subqueues(self._backlog):
                read_all_blocking(subqueue, self._restore)
            self._sweep_soon()

    def load(self) -> Procedure:
        for subqueue in _key_subqueues(self._backlog):
            yield self._backlog.resources.scheduler.spawn(read_all(subqueue, self._restore))
        self._sweep_soon()

    def configure(self, by_id: bool, ttl_ms: i64) -> None:
        self._by_id, self._ttl_ms = by_id, ttl_ms

    def count(self) -> i64:
        return self._table.count

    def digest_of(self, message: Message) -> bytes:
        """Empty for a message without a key."""
        if self._by_id:
            key = text_property(message.properties, MESSAGE_ID)
        else:
            key = key_in_header(message, DEDUPLICATION_KEY)
        return blake2s(key).digest() if len(key) else key

    def is_duplicate(self, digest: bytes, must_last: bool) -> bool:
        """A message that must outlast a crash is not dropped for an original that would not."""
        high, low = read_i64_be(digest, 0), read_i64_be(digest, 8)
        claim = self._table.claim_of(high, low)
        if claim == 0 or not self._table.holds(claim):
            return False
        return not must_last or self._table.is_durable(high, low)

    def remember(self, digest: bytes, entry: QueueEntry) -> None:
        if self._ttl_ms:
            self._put(digest, self._scheduler.now_ms + self._ttl_ms, entry.durable)
            self._timer.set_if_sooner(
                self._scheduler.now_ms + max(self._ttl_ms + 1, i64(_SWEEP_MS))
            )
        else:
            self._put(digest, _claim_on(entry), entry.durable)
            self.note_settled()  # It may have been, already.

    def note_move(self, message: Message, old: QueueEntry, new: QueueEntry) -> None:
        digest = self.digest_of(message)
        if len(digest):
            claim = self._table.claim_of(read_i64_be(digest, 0), read_i64_be(digest, 8))
            if claim == _claim_on(old):
                self._put(digest, _claim_on(new), new.durable)

    def note_settled(self) -> None:
        if self._table.has_places:
            self._sweep_soon()

    def stop(self) -> None:
        self._stopped = True
        self._timer.close()
        self._flush()  # A deletion takes time, and a crash may undo it.
        self._table.clear()

    def _restore(self, record: Message) -> None:
        body = b"" if self._stopped else record.body
        for at in range(0, i64(len(body)), _KEY_BYTES):
            claim = read_i64_be(body, at + 16)
            if self._table.holds(claim):
                self._table.put(read_i64_be(body, at), read_i64_be(body, at + 8), claim)

    def _put(self, digest: bytes, claim: i64, durable: bool) -> None:
        """The key of a transient message must not outlive it in a crash."""
        high, low = read_i64_be(digest, 0), read_i64_be(digest, 8) & ~DURABLE
        if durable:
            low |= DURABLE
            self._store(high, low, claim)
        self._table.put(high, low, claim)

    def _store(self, high: i64, low: i64, claim: i64) -> None:
        record = self._record
        if not len(record):
            self._backlog.resources.journal.before_sealing(self._flush)
        write_i64_be(record, high)
        write_i64_be(record, low)
        write_i64_be(record, claim)
        if len(record) >= _RECORD_BYTES_MAX:
            self._flush()

    def _flush(self) -> None:
        if len(self._record):
            record = Message(_NO_ADDRESS, NO_PROPERTIES, self._record.getvalue())
            record.persistent = True
            self._record.truncate(0)
            self._backlog.subqueue(self._subqueue_key).push(record, NEVER, True, 0)

    def _sweep_soon(self) -> None:
        self._sweeps_again = True
        self._timer.set_if_sooner(self._scheduler.now_ms + _SWEEP_MS)

    def _sweep(self) -> None:
        """Rebuild the next few shards. A round of them all frees every key that had lapsed."""
        table, budget = self._table, self._broker.deduplication_budget
        if self._broker.stopping:
            return
        if not self._next_shard:
            table.soonest_ms, table.has_places, self._sweeps_again = NEVER, False, False
        slots: i64 = 0
        while slots < _SLOTS_PER_SWEEP and self._next_shard < len(table.shards):
            slots += table.shards[self._next_shard].slots
            table.rebuild(self._next_shard)
            self._next_shard += 1
        if self._next_shard == len(table.shards):
            self._next_shard = 0
            self._copy_if_sparse()
        pause_ms = _SWEEP_MS if budget.has_room(budget.limit >> 2) else _URGENT_SWEEP_MS
        when_ms = self._scheduler.now_ms + pause_ms
        if not self._next_shard and not self._sweeps_again:
            when_ms = max(when_ms, table.soonest_ms + 1)
        self._timer.set(when_ms)

    def _copy_if_sparse(self) -> None:
        live = self._table.count
        stored = (
            sum([subqueue.ready_bytes for subqueue in _key_subqueues(self._backlog)]) // _KEY_BYTES
        )
        allowed: i64 = self._backlog.resources.limits.lapsed_keys_allowed
        if not live:
            self._record.truncate(0)  # A journal that waits for the disk has not asked for it yet.
            self._table.clear()
            forget_stored_keys(self._backlog)
        elif stored > 2 * live + allowed and self._copying.done:
            self._copying = self._scheduler.spawn(self._copy())

    def _copy(self) -> Procedure:
        gate = self._broker.flow_control
        self._subqueue_key, self._spare_subqueue_key = self._spare_subqueue_key, self._subqueue_key
        index = 0
        while not self._stopped and not self._broker.stopping:
            if index >= len(self._table.shards):
                self._flush()
                self._backlog.subqueue(self._spare_subqueue_key).purge()
                return
            if gate.is_disk_behind():
                yield gate.next_change()
                continue
            self._copy_shard(index)
            index += 1
            if index < len(self._table.shards):
                yield None

    def _copy_shard(self, index: i64) -> None:
        words = self._table.shards[index].words
        for at in range(0, i64(len(words)), 3):
            if words[at + 1] & DURABLE:
                self._store(words[at], words[at + 1], words[at + 2])


def _claim_on(entry: QueueEntry) -> i64:
    return ~pack_location(entry.subqueue.key, entry.position)
