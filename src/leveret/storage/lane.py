"""One first-in, first-out run of a queue's messages, with its middle on disk.

Every message gets the next position, and keeps it. Ready messages leave in order of position:

- `fresh` holds every entry that is not yet in a segment. Those from `fresh_at` were never taken.
- `front` holds ready entries that were read back or returned.
- The shelf has a mark for each ready message that is in neither.

An entry that stops being ready in the middle of a list stays there, and is skipped.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Final, final

from mypy_extensions import i16, i32, i64

from leveret.message.message import BodyFile, Message
from leveret.runtime.scheduler import NEVER
from leveret.storage.deadlines import wake_overdue
from leveret.storage.entry import READY, SETTLED, TAKEN, Entry, index_of
from leveret.storage.lane_keys import is_served
from leveret.storage.overdue import OverdueSearch
from leveret.storage.shelf import Shelf
from leveret.storage.sorted_entries import SortedEntries

if TYPE_CHECKING:
    from leveret.storage.agenda import Agenda
    from leveret.storage.backlog import Backlog

_PRUNE_AT_MIN: Final = 64
_ENTRIES_PER_SLICE: Final = 256


@final
class Lane:
    def __init__(self, backlog: Backlog, key: i64, next_position: i64) -> None:
        self.backlog = backlog
        self._memory = backlog.store.memory
        self.key = key
        self.served = is_served(key)
        self.next_position = next_position
        self.delivered_until: i64 = 0  # Whatever is ready before this position is a redelivery.
        self.expires_from: i64 = 0  # No message before this position expires.
        # A replicated queue delivers nothing from this position on.
        self.committed_until: i64 = NEVER if backlog.shipper is None else next_position
        self.era: i16 = 0
        self.ready: i64 = 0
        self.ready_bytes: i64 = 0
        self.durable_bytes: i64 = 0  # Ready or taken.
        self._taken_durable_bytes: i64 = 0
        self._taken_transient_bytes: i64 = 0
        self._counted_until: i64 = 0  # No delivery from this position on has been counted.
        self.weight: i64 = 0  # Of the messages in memory.
        self.weighed = False  # The memory budget knows this lane.
        self.dirty = False  # The next checkpoint knows this lane.
        self.dropped = False
        self.shelf: Shelf | None = None
        self.agenda: Agenda | None = None
        self.removed_segments: list[int] = []  # Their first positions, until a checkpoint.
        self.stored_until: i64 = next_position
        self.fresh: list[Entry] = []
        self.fresh_at: i64 = 0
        self._prune_at: i64 = _PRUNE_AT_MIN
        self.front = SortedEntries()
        self._refill_at: i64 = 0
        self._deadline_ms: i64 = NEVER  # No ready entry in memory is due before this.
        self._overdue: OverdueSearch | None = None

    def push(self, message: Message, deadline_ms: i64, durable: bool, deliveries: i32) -> Entry:
        size = message.size()
        entry = Entry(self, self.next_position, size, deadline_ms)
        entry.message = message
        entry.deliveries = deliveries
        self.next_position += 1
        if len(self.fresh) >= self._prune_at:
            self._prune()
        self.fresh.append(entry)
        self._weigh(entry, message)
        self._count(1, size)
        if message.file is not None:
            self.backlog.store.bodies.hold(message.file)
        if durable or self.backlog.is_copy:
            entry.durable = True
            self.durable_bytes += size
            log = self.backlog.log
            if log is not None:
                log.enqueue(entry, message)
        return entry

    def peek(self) -> Entry | None:
        """The next ready entry. None if there is none, or if it is still being read."""
        shelf, front = self.shelf, self.front
        while front.count:
            entry = front.first()
            if entry.state != READY:
                front.remove_first()
                continue
            if shelf is not None and shelf.resting:
                if shelf.rests_before(entry.position):
                    shelf.load()
                    return None
                if front.count == self._refill_at:
                    shelf.load()
            return entry
        if shelf is not None and shelf.resting:
            shelf.load()
            return None
        while self.fresh_at < len(self.fresh):
            entry = self.fresh[self.fresh_at]
            if entry.state == READY:
                return entry
            self.fresh_at += 1
        return None

    def take(self, entry: Entry) -> None:
        """Take the entry that `peek` just gave."""
        if self.front.count:
            self.front.remove_first()
        else:
            self.fresh_at += 1
        self.withdraw(entry)

    def withdraw(self, entry: Entry) -> None:
        """Take a ready entry from wherever it stands."""
        entry.state = TAKEN
        self._count(-1, -i64(entry.size))
        if self._is_durable(entry):
            self._taken_durable_bytes += i64(entry.size)
        else:
            self._taken_transient_bytes += i64(entry.size)

    def lighten(self, entry: Entry) -> None:
        """Let a taken entry go of its message, if that can be read again."""
        if entry.position < self.stored_until and entry.era == self.era and not self.dropped:
            self._release(entry)
            self._clear_if_weightless()

    def let_rest(self, entry: Entry) -> None:
        """Let a ready entry that is not needed soon leave memory, if it is in a segment."""
        if entry.position < self.stored_until:
            self._rest(entry)

    def count_delivery(self, entry: Entry) -> None:
        entry.deliveries += 1
        self._record_deliveries(entry.position, entry.deliveries)
        log = self.backlog.log
        if log is not None and self._is_durable(entry):
            log.deliver(entry)

    def is_recounted(self, entry: Entry) -> bool:
        """Whether its count of deliveries may be above the one that it was enqueued with."""
        return entry.deliveries > 0 and entry.position < self._counted_until

    def settle(self, entry: Entry) -> None:
        """A taken entry is gone for good."""
        if self.dropped or entry.era != self.era:
            return
        self._forget(entry)
        self._clear_if_weightless()
        if self._is_durable(entry):
            self.durable_bytes -= i64(entry.size)
            self._taken_durable_bytes -= i64(entry.size)
            self._log_settled(entry.position, entry.position + 1)
        else:
            self._taken_transient_bytes -= i64(entry.size)

    def put_back(self, entry: Entry) -> None:
        """A taken entry is ready again, at its old position. The caller must let go of it."""
        if self.dropped or entry.era != self.era:
            return
        entry.state = READY
        self._count(1, i64(entry.size))
        if self._is_durable(entry):
            self._taken_durable_bytes -= i64(entry.size)
            self.touch()  # So that a clean stop remembers that it was delivered.
        else:
            self._taken_transient_bytes -= i64(entry.size)
        if not entry.weight:
            self._rest(entry)
            return
        self._note_deadline(entry)
        if self.fresh_at < len(self.fresh) and self.fresh[self.fresh_at].position <= entry.position:
            return  # It was withdrawn, and still stands where it stood.
        self.front.add(entry)

    def add_loaded(self, entries: list[Entry]) -> None:
        if not entries:
            return
        for entry in entries:
            assert entry.message is not None
            self._weigh(entry, entry.message)
            self.front.add(entry)
        self._refill_at = len(entries) * 3 // 4

    def take_expired(self, now_ms: i64, due: list[Entry], count_max: i64) -> i64:
        """Take ready entries that are overdue, wherever they stand. Returns the next deadline."""
        taken_from: i64 = len(due)
        if self._deadline_ms < now_ms:
            if self._overdue is None:
                self._overdue = OverdueSearch()
            self._deadline_ms = self._overdue.find(self, now_ms, due, count_max)
        soonest = self._deadline_ms
        if self.shelf is not None:
            soonest = min(soonest, wake_overdue(self.shelf, now_ms, due, count_max))
        for entry in due[taken_from:]:
            self.withdraw(entry)
        return soonest

    def is_empty(self) -> bool:
        """Whether no message is ready or taken."""
        return not self.weight and (self.shelf is None or not self.shelf.segments)

    def in_memory(self) -> i64:
        return i64(len(self.fresh)) + self.front.count

    def in_memory_from(self, position: i64) -> list[Entry]:
        """The next few entries in memory from a position. Some may no longer be ready."""
        entries = self.front.chunk_from(position)
        if entries:
            return entries
        index = index_of(self.fresh, position, self.fresh_at)
        return self.fresh[index : index + _ENTRIES_PER_SLICE]

    def purge(self) -> None:
        """Settle all that is ready. Nothing is read from disk."""
        for entry in self.front.to_list() + self.fresh[self.fresh_at :]:
            if entry.state == READY:
                self._forget(entry)
        self.front.clear()
        self._prune()
        kept: list[tuple[i64, i64]] = []
        if self.shelf is not None:
            self.shelf.erase_resting(0, self.next_position)
            kept = self.shelf.live_runs()
        self._count(-self.ready, -self.ready_bytes)
        self.durable_bytes = self._taken_durable_bytes
        kept.extend([(entry.position, entry.position + 1) for entry in self.fresh])
        kept.append((self.next_position, self.next_position))
        position: i64 = 0
        for first, end in kept:
            if position < first:
                self._log_settled(position, first)
            position = end

    def drop(self) -> None:
        """Let go of everything, taken entries included."""
        for entry in self.front.to_list() + self.fresh:
            if entry.state != SETTLED:
                self._forget(entry)
        self._write_off(self.weight)
        self._clear_if_weightless()
        if self.shelf is not None:
            self.shelf.drop()
            self.shelf = None
        self._count(-self.ready, -self.ready_bytes)
        self._memory.forget(self)
        self.dropped = True
        self.agenda = None
        self.touch()

    def touch(self) -> None:
        if not self.dirty and self.backlog.durable:
            self.dirty = True
            self.backlog.store.checkpoints.include(self)

    def has_unstored_durable(self) -> bool:
        return any(entry.durable and entry.state != SETTLED for entry in self.fresh)

    def store(self, weight_max: i64, keep_until_ms: i64 = 0) -> bool:
        """Move the oldest entries that are in no segment to one. False if the disk is full.

        Those of an agenda that are due before `keep_until_ms` stay in memory as well.
        """
        fresh = self.fresh
        untaken_from = self.next_position
        if self.fresh_at < len(fresh):
            untaken_from = fresh[self.fresh_at].position
        chosen: list[Entry] = []
        count: i64 = 0
        while count < len(fresh) and weight_max > 0:
            if fresh[count].state != SETTLED:
                chosen.append(fresh[count])
                weight_max -= i64(fresh[count].weight)
            count += 1
        stored: i64 = 0
        while stored < len(chosen):
            stop = self.open_shelf().append(chosen, stored)
            if stop == stored:
                count = index_of(fresh, chosen[stored].position, 0)
                break
            self.stored_until = chosen[stop - 1].position + 1
            for index in range(stored, stop):
                entry = chosen[index]
                if entry.state == TAKEN:
                    self._release(entry)
                elif entry.position < untaken_from:
                    continue
                elif self.agenda is not None and entry.deadline_ms < keep_until_ms:
                    self.front.add(entry)
                else:
                    self._rest(entry)
            stored = stop
        del fresh[:count]
        self.fresh_at = max(self.fresh_at - count, i64(0))
        self._clear_if_weightless()
        return stored == len(chosen)

    def shed(self, weight_max: i64) -> bool:
        """Give back memory, from the far end first. False if the disk is full."""
        goal = self.weight - weight_max
        written = self.store(weight_max)
        if self.weight <= goal:
            return written
        front = self.front.to_list()
        self.front.clear()
        for entry in front:
            if entry.state == READY and entry.position < self.stored_until:
                self._rest(entry)
            elif entry.state == READY:
                self.front.add(entry)
        if front and self.shelf is not None:
            self.shelf.read_less_ahead()
        return written

    def open_shelf(self) -> Shelf:
        if self.shelf is None:
            self.shelf = Shelf(self)
        return self.shelf

    def make_durable(self) -> list[BodyFile]:
        """Its transient messages too, once a checkpoint has passed. Returns its body files."""
        self._taken_durable_bytes += self._taken_transient_bytes
        self._taken_transient_bytes = 0
        self.durable_bytes = self.ready_bytes + self._taken_durable_bytes
        self.touch()
        files: list[BodyFile] = []
        for entry in self.fresh:
            entry.durable = True
            if entry.message is not None and entry.message.file is not None:
                files.append(entry.message.file)
        for segment in [] if self.shelf is None else self.shelf.segments:
            segment.make_durable()
            files.extend(segment.bodies.values())
        return files

    def begin_era(self) -> None:
        """Every message is ready again. Whoever still has a taken entry can do nothing with it."""
        self.era = i16((i64(self.era) + 1) & 0x7FFF)
        self.agenda = None
        self._overdue = None
        for entry in self.front.to_list():
            if entry.state == READY and entry.position < self.stored_until:
                self._rest(entry)
        unstored = [entry for entry in self.fresh if entry.state != SETTLED]
        self.front.clear()
        self.fresh, self.fresh_at = [], 0
        held_weight = self.weight
        for old in unstored:
            held_weight -= i64(old.weight)
            entry = Entry(self, old.position, i64(old.size), old.deadline_ms)
            entry.message, entry.weight = old.message, old.weight
            entry.deliveries, entry.durable = old.deliveries, old.durable
            old.message, old.weight, old.state = None, 0, TAKEN
            self.fresh.append(entry)
        self._write_off(held_weight)
        if self.shelf is not None:
            self.shelf.rest_all()
        self._deadline_ms = self._taken_durable_bytes = self._taken_transient_bytes = 0
        if self.is_empty():  # A crash may have lost what `make_durable` had already counted.
            self.durable_bytes = 0
        self.finish_replay()

    def replay_settled(self, first: i64, end: i64, durable_bytes: i64) -> None:
        entries = self.front.chunk_from(first)
        while entries and entries[0].position < end:
            self._forget_ready(entries, 0, end)
            entries = self.front.chunk_from(entries[-1].position + 1)
        self._forget_ready(self.fresh, index_of(self.fresh, first, 0), end)
        self._clear_if_weightless()
        if self.shelf is not None and first < self.stored_until:
            self.shelf.erase_resting(first, end)
        self.durable_bytes = durable_bytes

    def replay_deliveries(self, position: i64, deliveries: i32) -> None:
        index = index_of(self.fresh, position, 0)
        if index < len(self.fresh) and self.fresh[index].position == position:
            self.fresh[index].deliveries = deliveries
        self._record_deliveries(position, deliveries)

    def finish_replay(self) -> None:
        self._prune()
        ready: i64 = len(self.fresh)
        if self.shelf is not None:
            ready += self.shelf.resting
        self._count(ready - self.ready, self.durable_bytes - self.ready_bytes)

    def _is_durable(self, entry: Entry) -> bool:
        """One that was taken when its queue became a copy has not been told."""
        return entry.durable or self.backlog.is_copy

    def _write_off(self, weight: i64) -> None:
        """Of taken entries in segments, whose holders can no longer give it back."""
        self.weight -= weight
        self._memory.used -= weight

    def _count(self, messages: i64, size: i64) -> None:
        self.ready += messages
        self.ready_bytes += size
        if self.served:
            self.backlog.ready += messages
            self.backlog.ready_bytes += size

    def _weigh(self, entry: Entry, message: Message) -> None:
        weight = message.weight()
        entry.weight = i32(weight)
        self.weight += weight
        self._memory.add(self, weight)
        if entry.deadline_ms != NEVER:
            if self.agenda is not None:
                self.agenda.add(entry)
            else:
                self._note_deadline(entry)

    def _note_deadline(self, entry: Entry) -> None:
        if entry.deadline_ms < self._deadline_ms:
            self._deadline_ms = entry.deadline_ms
        if self._overdue is not None:
            self._overdue.note_ready(entry)

    def _release(self, entry: Entry) -> None:
        self.weight -= i64(entry.weight)
        self._memory.used -= i64(entry.weight)
        entry.weight = 0
        entry.message = None

    def _rest(self, entry: Entry) -> None:
        self.open_shelf().rest(entry)
        self._release(entry)
        entry.state = SETTLED  # Only this object is; a mark stands for the message.

    def _forget(self, entry: Entry) -> None:
        message = entry.message
        if entry.position < self.stored_until:
            self.open_shelf().settle(entry)
        elif message is not None and message.file is not None:
            self.backlog.store.bodies.release(message.file)
        self._release(entry)
        entry.state = SETTLED

    def _forget_ready(self, entries: list[Entry], index: i64, end_position: i64) -> None:
        while index < len(entries) and entries[index].position < end_position:
            if entries[index].state == READY:
                self._forget(entries[index])
            index += 1

    def _log_settled(self, first: i64, end: i64) -> None:
        log = self.backlog.log
        if log is not None:
            log.settle(self, first, end)

    def _record_deliveries(self, position: i64, deliveries: i32) -> None:
        self._counted_until = max(self._counted_until, position + 1)
        shelf = self.shelf
        if shelf is not None and shelf.segments and position < self.stored_until:
            segment = shelf.segment_of(position)
            if 0 <= position - segment.first < segment.span:
                segment.set_deliveries(position - segment.first, deliveries)

    def _clear_if_weightless(self) -> None:
        if not self.weight:
            self.fresh.clear()
            self.fresh_at = 0
            self._overdue = None
            if self.front.count:
                self.front.clear()

    def _prune(self) -> None:
        fresh = self.fresh
        kept: i64 = 0
        kept_taken: i64 = 0
        for index in range(i64(len(fresh))):
            if fresh[index].state != SETTLED:
                if kept != index:
                    fresh[kept] = fresh[index]
                kept += 1
                if index < self.fresh_at:
                    kept_taken = kept
        del fresh[kept:]
        self.fresh_at = kept_taken
        self._prune_at = 2 * kept + _PRUNE_AT_MIN
