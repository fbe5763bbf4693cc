"""Keeps each message that leaves a queue with `x-history`, and how it left.

The record is written in the call that removes the message, and so needs the message itself. One
that is only on disk is read first by the `DeadLetterer`, and stays taken until then.
"""

from typing import Final, final

from mypy_extensions import i64

from leveret.broker.queue.feature import Feature, FeatureContext
from leveret.broker.queue.options import QueueOptions
from leveret.message.headers import EXPIRED, MAXLEN
from leveret.message.message import Message
from leveret.runtime.scheduler import NEVER
from leveret.storage.entry import QueueEntry
from leveret.storage.history import record
from leveret.storage.history.record import Place
from leveret.storage.queue.delay_queue import due_time_ms
from leveret.storage.queue.subqueue import Subqueue
from leveret.storage.subqueue_keys import RETRY_SUBQUEUE

NO_CONSUMER: Final = b""

_FIRST_PLACES_MAX: Final = 1 << 16
# The stored offset below which all recorded positions are, and the step in which it rises.
_POSITION_FLOOR: Final = "position floor"
_FLOOR_STEP: Final = 1 << 20


def outcome_of_death(reason: str) -> i64:
    """Return the outcome for a reason to dead-letter. The delivery limit counts as a rejection."""
    if reason == EXPIRED:
        return record.EXPIRED
    return record.DROPPED if reason == MAXLEN else record.REJECTED


@final
class History(Feature):
    """Writes a queue's history."""

    def __init__(self, queue: FeatureContext) -> None:
        self._scheduler = queue.scheduler
        self._backlog = backlog = queue.backlog
        self._histories = queue.broker.store.histories
        self.writer = self._histories.open_writer(backlog)
        self._age_ms_max = 0
        self._bytes_max: i64 = 0
        self._replay_count = 0
        self._place = Place(0, 0, NEVER)  # Reused for every record.
        # Of the messages whose removal waits for a read or a move.
        self._consumers: dict[QueueEntry, bytes] = {}
        self._outcomes: dict[QueueEntry, int] = {}
        # Where the messages stood that a requeue has moved, by their present key and position.
        self._first_places: dict[tuple[int, int], Place] = {}
        # A restart forgets the positions of transient messages. Used again, they would mix up the
        # order of a replay. A replica has no transient messages.
        self._position_floor: i64 = self.writer.log.tracking.offsets.get(_POSITION_FLOOR, 0)
        if not backlog.is_replica:
            backlog.raise_position_floor(self._position_floor)
        backlog.keeps_delivered = True

    @staticmethod
    def is_enabled(options: QueueOptions) -> bool:
        return options.history is not None

    def configure(self, options: QueueOptions) -> None:
        assert options.history is not None
        self._age_ms_max, self._bytes_max = options.history.age_ms_max, options.history.bytes_max
        self._set_limits()

    def count_replays(self, change: int) -> None:
        """Note that a replay has begun or ended. While one runs, the limit of size is doubled.

        Otherwise the records of what it has replayed would push out those that it has yet to read.
        """
        self._replay_count += change
        if self.writer.log.replicator is self.writer and not self.writer.log.is_dropped:
            self._set_limits()

    def stop(self) -> None:
        self._backlog.keeps_delivered = False
        self.writer.close()

    def is_recording(self) -> bool:
        """Return False while the disk is short, the queue is damaged, or a follower may be old."""
        if self._histories.is_paused:
            self._histories.note_shortage()
            return False
        # A follower on release 0.1 could not read the records.
        if self._backlog.is_replica and self._scheduler.peer_clocks.may_be_outdated():
            return False
        return self._backlog.damage is None

    def wants(self, entry: QueueEntry) -> bool:
        """Return whether the removal of a taken message would be recorded."""
        is_gone = entry.is_stale() or entry.subqueue.dropped
        return not is_gone and i64(entry.size) < self._bytes_max and self.is_recording()

    def note_consumer(self, entry: QueueEntry, consumer: bytes) -> None:
        """Remember who has given a message back, in case that ends its stay in the queue."""
        if not entry.is_stale():
            self._consumers[entry] = consumer

    def defer(self, entry: QueueEntry, outcome: i64, consumer: bytes) -> None:
        """Remember how a message leaves, for `add_deferred`."""
        self._outcomes[entry] = outcome
        if len(consumer):
            self._consumers[entry] = consumer

    def last_deferred(self) -> QueueEntry | None:
        return next(reversed(self._outcomes), None)

    def is_deferred(self, entry: QueueEntry) -> bool:
        return entry in self._outcomes

    def add_deferred(self, entry: QueueEntry, message: Message) -> None:
        outcome = self._outcomes.get(entry)
        if outcome is not None and self.wants(entry):
            self.add(entry, message, outcome, NO_CONSUMER)

    def add(self, entry: QueueEntry, message: Message, outcome: i64, consumer: bytes) -> None:
        """Record a message for which `wants` holds. The caller removes it in the same turn."""
        if len(self._consumers) and not len(consumer):
            consumer = self._consumers.get(entry, NO_CONSUMER)
        if entry.position >= self._position_floor and not self._backlog.is_replica:
            self._position_floor = entry.position + _FLOOR_STEP
            self.writer.log.store_offset(_POSITION_FLOOR, self._position_floor)
        place = self._first_place(entry)
        self.writer.append(message, outcome, entry.delivery_count(), place, consumer)

    def on_removed(self, entry: QueueEntry) -> None:
        if len(self._consumers):
            self._consumers.pop(entry, None)
        if len(self._outcomes):
            self._outcomes.pop(entry, None)
        if len(self._first_places):
            self._first_places.pop((entry.subqueue.key, entry.position), None)

    def on_returned(self, entry: QueueEntry) -> None:
        self._consumers.pop(entry, None)

    def on_moved(self, old: QueueEntry, new: QueueEntry, message: Message) -> None:
        subqueue = old.subqueue
        assert isinstance(subqueue, Subqueue)
        was_ready = subqueue.is_deliverable or subqueue.key == RETRY_SUBQUEUE
        first = self._first_place(old)
        self.on_removed(old)
        if was_ready and len(self._first_places) < _FIRST_PLACES_MAX:
            kept = Place(first.subqueue_key, first.position, first.time_ms)
            self._first_places[new.subqueue.key, new.position] = kept

    def on_purged(self) -> None:
        self._first_places = {}

    def _set_limits(self) -> None:
        extra_bytes = self._bytes_max if self._replay_count else i64(0)
        self.writer.set_limits(self._age_ms_max, self._bytes_max, extra_bytes)

    def _first_place(self, entry: QueueEntry) -> Place:
        subqueue = entry.subqueue
        assert isinstance(subqueue, Subqueue)
        if len(self._first_places):
            first = self._first_places.get((subqueue.key, entry.position))
            if first is not None:
                return first
        place = self._place
        place.subqueue_key, place.position = subqueue.key, entry.position
        if subqueue.is_deliverable:
            place.time_ms = subqueue.arrival_ms(entry.position)
        else:
            place.time_ms = due_time_ms(entry)
        if place.time_ms != NEVER:
            place.time_ms += self._scheduler.wall_clock.ahead_ms
        return place
