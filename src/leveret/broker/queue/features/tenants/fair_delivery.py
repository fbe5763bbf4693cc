"""Fair delivery: tenants take turns, and each gets its messages in order.

Messages stay in their subqueues, where expiry, filters and purges find them as usual. An index in
memory has each tenant's positions, and skips a message that has left by another way. So a queue
can turn the feature on or off at any time, and a leader that lacks it still delivers everything.
"""

from typing import Final, final

from mypy_extensions import i64

from leveret.broker.queue.feature import FeatureContext, Selector
from leveret.broker.queue.features.read_ahead import SelectorReadAhead
from leveret.broker.queue.features.tenants.index import UNKNOWN_SIZE, TenantIndex
from leveret.broker.queue.features.tenants.indexer import Indexer
from leveret.broker.queue.features.tenants.rotation import Rotation
from leveret.broker.queue.features.tenants.stored_records import purge_records
from leveret.broker.queue.features.tenants.tenant import UNTRIED, Tenant
from leveret.broker.queue.options import QueueOptions
from leveret.message.message import Message
from leveret.runtime.scheduler import NEVER, Timer
from leveret.storage.entry import QueueEntry
from leveret.storage.queue.backlog import Backlog
from leveret.storage.queue.seek import find_ready, is_ready
from leveret.storage.queue.subqueue import Subqueue
from leveret.storage.subqueue_keys import FIRST_DUE_RETRY_SUBQUEUE, POSITION_MASK

_WAIT_FOR_INDEX_MS: Final = 2000  # After that, turns go to the tenants that are known so far.
_STEPS_PER_UPDATE: Final = 4096
_SWEEP_MS: Final = 1000
_SWEPT_TENANTS_PER_MS: Final = 20
_TAKEN_PER_RECORD_CHECK: Final = 4096
_RECORDS_PER_CHECK: Final = 64
_BYTES_PER_MESSAGE_MAX: Final = 1 << 28  # So that no weight overflows.


@final
class FairDelivery(Selector):
    """Chooses the next message to deliver, and the next to drop, by tenant (`x-fair-by`)."""

    def __init__(self, queue: FeatureContext) -> None:
        super().__init__(queue)
        self.is_searching = True  # It holds no ready message back for long.
        self._queue = queue
        self._backlog = queue.backlog
        self._scheduler = queue.scheduler
        self._stale_allowed: i64 = queue.broker.store.limits.stale_sort_keys_allowed
        self._header = queue.options.fair_header
        self.index = TenantIndex(queue.broker, queue.options.priorities())
        self._indexer = Indexer(self._backlog, self._header, self.index)
        self._delivery_reads = SelectorReadAhead(queue.broker.store.limits)
        self._drop_reads = SelectorReadAhead(queue.broker.store.limits)
        self._waits_until_ms: i64 = NEVER  # For the index. It is set by the first who waits.
        self._sweep_timer = Timer(queue.scheduler, self._begin_sweep, steady=True)
        self._unswept: list[Tenant] = []
        self._taken: i64 = 0  # Since stored records were last checked for use.
        self._steps: i64 = 0  # The work done since the last update.

    @staticmethod
    def is_enabled(options: QueueOptions) -> bool:
        return options.fair_by is not None and not options.has_groups

    @staticmethod
    def discard_stored_state(backlog: Backlog) -> None:
        purge_records(backlog)

    def configure(self, options: QueueOptions) -> None:
        if options.fair_header != self._header:
            self._header = options.fair_header
            self._indexer.stored.purge()
            self._start_again()
        self.index.weigh_by(_bytes_per_message(options))

    def stop(self) -> None:
        self._sweep_timer.close()
        self._indexer.stop()
        self.index.clear()

    def unindexed(self) -> i64:
        """Return about how many ready messages are of no known tenant yet."""
        if not self._indexer.is_behind:
            return 0
        return max(self._backlog.ready - self.index.count, i64(0))

    def on_enqueued(self, entry: QueueEntry) -> None:
        self._indexer.on_enqueued(entry)

    def on_moved(self, old: QueueEntry, new: QueueEntry, message: Message) -> None:
        self._indexer.on_moved(new)

    def on_returned(self, entry: QueueEntry) -> None:
        self._indexer.on_returned(entry)

    def on_taken_out(self, entry: QueueEntry, message: Message) -> None:
        """Note that an operator has taken a ready message, so that its tenant weighs less."""
        self._indexer.on_taken_out(entry, message)

    def on_purged(self) -> None:
        self._indexer.stored.purge()
        self._start_again()

    def run(self, work_max: i64) -> i64:
        if self.index.count > self._backlog.ready and not self._backlog.ready:
            self.index.clear()
            self._unswept = []
        self._catch_up()
        while self._unswept and self._steps < _STEPS_PER_UPDATE:
            self._steps += 1
            if not self._unswept[-1].count or not self._skip_if_gone(self._unswept[-1]):
                self._unswept.pop()
                if not self._unswept:
                    self._end_sweep()
        return 0

    def after_delivery(self) -> i64:
        steps, self._steps = self._steps, 0
        indexer = self._indexer
        if steps >= _STEPS_PER_UPDATE:
            self._queue.mark_changed()
        if self._taken >= _TAKEN_PER_RECORD_CHECK:
            self._taken = 0
            indexer.stored.remove_unused(_RECORDS_PER_CHECK)
        if not self._backlog.ready and indexer.stored.count():
            self.on_purged()
        elif not indexer.is_behind and self.index.count < self._backlog.ready:
            self._start_again()  # A message was skipped while taken, and has come back unannounced.
        elif indexer.is_behind or self.index.count > self._backlog.ready:
            wait_ms = _SWEEP_MS + self.index.tenant_count // _SWEPT_TENANTS_PER_MS
            self._sweep_timer.set_if_sooner(self._scheduler.now_ms + wait_ms)
        return steps

    def take_next(self) -> QueueEntry | None:
        """Take the first message of the tenant whose turn it is, at the highest priority."""
        while self._is_index_usable():
            rotation = self._first_rotation()
            if rotation is None:
                break
            tenant = rotation.next(self._committed_until(rotation))
            if tenant is None:
                break
            sort_key = tenant.first()
            subqueue, position = self._subqueue_of(tenant, sort_key), sort_key & POSITION_MASK
            entry = find_ready(subqueue, position)
            if position >= subqueue.committed_until:
                rotation.wait_for_commit(tenant)
            elif entry is not None:
                rotation.end_turn(tenant)
                self._delivery_reads.taken += 1
                return self._take(tenant, entry)
            elif not self._skip_if_gone(tenant):
                count = self._delivery_reads.count_to_read(subqueue, position)
                if count:
                    _read(self._delivery_reads, subqueue, sort_key, rotation.forecast(count))
                break
        return None

    def take_to_drop(self) -> QueueEntry | None:
        """Take the oldest message of the tenant with the most, unless that must wait for a read."""
        while self._is_index_usable():
            tenant = self.index.heaviest()
            if tenant is None:
                break
            sort_key = tenant.first()
            subqueue, position = self._subqueue_of(tenant, sort_key), sort_key & POSITION_MASK
            entry = find_ready(subqueue, position)
            if entry is not None:
                self._drop_reads.taken += 1
                return self._take(tenant, entry)
            if not self._skip_if_gone(tenant):
                count = self._drop_reads.count_to_read(subqueue, position)
                if count:
                    forecast: list[int] = []
                    tenant.forecast(count, forecast)
                    _read(self._drop_reads, subqueue, sort_key, forecast)
                break
        return None

    def _take(self, tenant: Tenant, entry: QueueEntry) -> QueueEntry:
        self._taken += 1
        self.index.remove_first(tenant, i64(entry.size))
        entry.subqueue.take_out_of_order(entry)
        return entry

    def _catch_up(self) -> None:
        if self._indexer.is_behind:
            if self._steps < _STEPS_PER_UPDATE:
                self._steps += self._indexer.catch_up(_STEPS_PER_UPDATE - self._steps)
            if not self._indexer.is_behind:
                self._waits_until_ms = NEVER

    def _is_index_usable(self) -> bool:
        """Index what can be, and return whether to choose now. If not, an update will follow."""
        self._catch_up()
        if self._steps >= _STEPS_PER_UPDATE:
            self._queue.mark_changed()
            if self._steps >= 2 * _STEPS_PER_UPDATE:  # The rest is for skipping what has gone.
                return False
        if not self._indexer.is_behind:
            return True
        if self._indexer.returned:
            return False
        if not self.index.has_room():
            self._waits_until_ms = 0
        elif self._waits_until_ms == NEVER:
            self._waits_until_ms = self._scheduler.now_ms + _WAIT_FOR_INDEX_MS
        return self._scheduler.now_ms >= self._waits_until_ms

    def _first_rotation(self) -> Rotation | None:
        for rotation in self.index.rotations:
            if not rotation.is_empty():
                return rotation
        return None

    def _committed_until(self, rotation: Rotation) -> i64:
        if self._backlog.replicator is None:
            return NEVER
        subqueues = self._backlog.subqueues
        retries = subqueues.get(FIRST_DUE_RETRY_SUBQUEUE + rotation.subqueue_key)
        untried = subqueues.get(rotation.subqueue_key)
        until: i64 = 0
        if retries is not None:
            until += retries.committed_until
        if untried is not None:
            until += untried.committed_until
        return until

    def _subqueue_of(self, tenant: Tenant, sort_key: i64) -> Subqueue:
        if sort_key & UNTRIED:
            return self._backlog.subqueues[tenant.subqueue_key]
        return self._backlog.subqueues[FIRST_DUE_RETRY_SUBQUEUE + tenant.subqueue_key]

    def _skip_if_gone(self, tenant: Tenant) -> bool:
        """Forget a tenant's first message if it is no longer ready, and return whether it was."""
        sort_key = tenant.first()
        if is_ready(self._subqueue_of(tenant, sort_key), sort_key & POSITION_MASK):
            return False
        self._steps += 1
        self.index.remove_first(tenant, UNKNOWN_SIZE)
        return True

    def _begin_sweep(self) -> None:
        """Correct the counts for the messages that have left from the front of their tenants."""
        is_full = self._indexer.is_behind and not self.index.has_room()
        if is_full:
            self._queue.broker.hint_log.warning(
                "%r has more tenants or messages than it can index, so the newest wait for a turn.",
                self._queue.description(),
            )
        if not self._unswept and (is_full or self.index.count > self._backlog.ready):
            self._unswept = self.index.tenants()
        self._queue.mark_changed()

    def _end_sweep(self) -> None:
        self._indexer.stored.remove_unused(_RECORDS_PER_CHECK)
        if self.index.count > 2 * self._backlog.ready + self._stale_allowed:
            self._start_again()

    def _start_again(self) -> None:
        self._indexer.stop()
        self.index.clear()
        self._indexer = Indexer(self._backlog, self._header, self.index)
        self._unswept, self._waits_until_ms = [], NEVER
        self._queue.mark_changed()


def _read(reads: SelectorReadAhead, subqueue: Subqueue, sort_key: i64, forecast: list[int]) -> None:
    """Start to read a message, with those of a forecast that are in the same subqueue."""
    flag = sort_key & UNTRIED
    others = [int(i64(other) & POSITION_MASK) for other in forecast if i64(other) & UNTRIED == flag]
    reads.start(subqueue, sort_key & POSITION_MASK, others)


def _bytes_per_message(options: QueueOptions) -> i64:
    """Return how many bytes take as much of the length limits as a message does, or 0."""
    if options.bytes_max is None:
        return 0
    ratio = options.bytes_max // options.length_max if options.length_max else 1
    return min(max(ratio, 1), _BYTES_PER_MESSAGE_MAX)
