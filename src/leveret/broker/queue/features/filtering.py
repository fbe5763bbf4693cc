"""The state of a queue whose consumers have filters: a search for each filter, and who waits.

`local/filtered_delivery.py` uses it. Nothing is stored: a new leader searches from the head.
"""

from abc import abstractmethod
from typing import ClassVar, Final, final

from mypy_extensions import i64, trait

from leveret.broker.filters.filter import Filter
from leveret.broker.queue.consumers import Consumer, Consumers
from leveret.broker.queue.feature import Feature, FeatureContext
from leveret.broker.queue.features.filter_search import EXHAUSTED, FilterSearch
from leveret.broker.queue.features.position_ranges import PositionRanges
from leveret.message.message import Message
from leveret.runtime.scheduler import Timer
from leveret.storage.entry import QueueEntry

# JMS frameworks make a new consumer for each message, so a search outlives its consumers a while.
_UNUSED_SEARCHES_MAX: Final = 64
_SWEEP_MS: Final = 10_000
_RESCAN_MS_MIN: Final = 1000
_RESCANNED_PER_MS: Final = 100


@trait
class FilteringContext(FeatureContext):
    """What `Filtering` needs of its queue."""

    @abstractmethod
    def remove_features(self, removed: list[Feature]) -> None: ...


@final
class Filtering(Feature):
    """Keeps the searches true as messages return, and wakes the consumers that found nothing."""

    IS_ON_DEMAND: ClassVar[bool] = True

    def __init__(self, queue: FilteringContext, consumers: Consumers) -> None:
        self._queue = queue
        self._consumers = consumers
        self._searches: dict[str, FilterSearch] = {}  # By the filter's key. The newest is last.
        self._returned: dict[int, PositionRanges] = {}  # By subqueue, until the searches are told.
        self._waiting: dict[Consumer, None] = {}  # They have credit, and nothing matches.
        self._has_news = False
        self._rescan_timer = Timer(queue.scheduler, self._rescan)
        self._sweep_timer = Timer(queue.scheduler, self._sweep)
        self._sweep_timer.set(queue.scheduler.now_ms + _SWEEP_MS)

    def search_for(self, message_filter: Filter) -> FilterSearch:
        search = self._searches.get(message_filter.key)
        if search is None:
            if len(self._searches) >= 2 * (self._consumers.filter_count() + _UNUSED_SEARCHES_MAX):
                self._drop_unused_searches(_UNUSED_SEARCHES_MAX)
            search = self._searches[message_filter.key] = FilterSearch(self._queue, message_filter)
        return search

    def catch_up(self) -> i64:
        """Pass on what has changed since the last dispatch. Return the work done."""
        if not self._has_news:
            return 0
        work: i64 = len(self._waiting) >> 3
        for key, positions in self._returned.items():
            for search in self._searches.values():
                search.scan_again(key, positions)
            work += len(self._searches) * len(positions.bounds) >> 2
        for consumer in self._waiting:
            self._consumers.rejoin(consumer)
        self._returned.clear()
        self._waiting.clear()
        self._has_news = False
        return work

    def wait_for_match(self, consumer: Consumer) -> None:
        """Take a consumer out of the rotation until another message may match."""
        self._consumers.suspend(consumer)
        self._waiting[consumer] = None
        if consumer.filter is not None and consumer.filter.reads_clock:
            wait_ms = _RESCAN_MS_MIN + self._queue.backlog.ready // _RESCANNED_PER_MS
            self._rescan_timer.set_if_sooner(self._queue.scheduler.now_ms + wait_ms)

    def is_waiting(self, consumer: Consumer) -> bool:
        """Return whether a consumer is known to match none of the ready messages."""
        return not self._has_news and consumer in self._waiting

    def has_waiting(self) -> bool:
        return any(consumer.active_ring is not None for consumer in self._waiting)

    def on_enqueued(self, entry: QueueEntry) -> None:
        self._has_news = True

    def on_moved(self, old: QueueEntry, new: QueueEntry, message: Message) -> None:
        self._has_news = True

    def on_returned(self, entry: QueueEntry) -> None:
        positions = self._returned.get(entry.subqueue.key)
        if positions is None:
            positions = self._returned[entry.subqueue.key] = PositionRanges()
        positions.add(entry.position, entry.position + 1)
        self._has_news = True

    def stop(self) -> None:
        self._rescan_timer.close()
        self._sweep_timer.close()

    def _rescan(self) -> None:
        """Start the searches over whose answers change with the time."""
        for search in self._searches.values():
            if search.filter.reads_clock and search.state == EXHAUSTED:
                search.restart()
        self._has_news = True
        self._queue.mark_changed()

    def _sweep(self) -> None:
        if self._consumers.filters is None:
            self._queue.remove_features([self])
        else:
            self._drop_unused_searches(0)
            self._sweep_timer.set(self._queue.scheduler.now_ms + _SWEEP_MS)

    def _drop_unused_searches(self, kept: int) -> None:
        """Forget the consumers that have gone, and all but the newest few of their searches."""
        in_use = self._consumers.filters or {}
        unused = [key for key in self._searches if key not in in_use]
        for key in unused[: max(len(unused) - kept, 0)]:
            del self._searches[key]
        self._waiting = {each: None for each in self._waiting if each.active_ring is not None}
