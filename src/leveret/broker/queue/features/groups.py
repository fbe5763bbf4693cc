"""Ordered groups: one message of a group is out at a time, and the others wait their turn.

Messages stay in their subqueue, where expiry, limits and purges find them as usual. A scan runs ahead
through the subqueue and files a ticket for each with its group. The ticket of a message that has gone
is passed over. Nothing here is stored, since after a restart the scan finds the same order.

A group is held while one of its messages is taken, waits for its retry, or stands in a subqueue of
retried messages. So the scan must first see those subqueues.
"""

from __future__ import annotations

import heapq
from hashlib import blake2s
from typing import TYPE_CHECKING, Final, final

from librt.vecs import append, vec
from mypy_extensions import i64

from leveret.broker.queue.message_keys import key_in_header
from leveret.message.message import GROUP_ID, Message
from leveret.runtime.scheduler import NEVER, Timer
from leveret.storage.entry import QueueEntry
from leveret.storage.queue.seek import find_ready, first_ready, is_live, is_paged_out
from leveret.storage.queue.subqueue import Subqueue
from leveret.storage.subqueue_keys import (
    FIRST_DUE_RETRY_SUBQUEUE,
    MAIN_SUBQUEUE,
    OUTBOX_SUBQUEUE,
    POSITION_BITS,
    POSITION_MASK,
    RETRY_SUBQUEUE,
    is_due_retry,
    pack_location,
    subqueue_key_of,
)

if TYPE_CHECKING:
    from leveret.broker.queue.queue import Queue

# A ticket packs how far the message's priority is below the highest, this flag, and its position.
# The lowest goes first. Only a backlog from before groups were turned on is in other subqueues.
_IN_MAIN_SUBQUEUE: Final = 1 << POSITION_BITS
_PRIORITY_SHIFT: Final = POSITION_BITS + 1
_NONE: Final = -1

# What the index takes of its budget.
_TICKET_BYTES: Final = 12
_GROUP_BYTES: Final = 288
_LOOSE_BYTES: Final = 48

_RETRY_MS: Final = 1000
_KEY_BYTES_MAX: Final = 32
_STEPS_PER_CALL: Final = 2048
_KEPT_IN_MEMORY: Final = 256  # Of each group's messages.
_READ_AHEAD_MAX: Final = 1 << 14
_READ_AHEAD_GROWTH: Final = 4
_WEIGHT_BEYOND_RECORD: Final = 320  # About what a message's objects add to its stored size.


@final
class _Group:
    def __init__(self, key: bytes) -> None:
        self.key = key
        self.holds: i64 = 0
        self.first: i64 = _NONE  # The ticket that is on offer, or whose message is taken.
        self.later = vec[i64]()
        self.later_at: i64 = 0

    def later_count(self) -> i64:
        return i64(len(self.later)) - self.later_at


@final
class Groups:
    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._subqueues = queue.backlog.subqueues
        self._budget = queue.vhost.broker.group_index_budget
        self._share: i64 = queue.vhost.broker.limits.group_index_bytes_share
        self._stale_allowed: i64 = queue.backlog.resources.limits.stale_tickets_allowed
        self._priority_max: i64 = queue.options.priority_max
        self._groups: dict[bytes, _Group] = {}
        self._offers: list[int] = []  # A heap of the tickets that may go now.
        self._offered: dict[int, _Group] = {}  # By ticket. Messages of no group are not here.
        self._holders: dict[int, _Group] = {}  # By the place of the message that holds the group.
        self._loose: dict[int, int] = {}  # The tickets of taken messages of no group, by place.
        self._bytes: i64 = 0
        self._retry = Timer(queue.scheduler, queue.mark_changed, steady=True)
        self._steps: i64 = 0
        self._taken_since_read: i64 = 0
        self.behind: i64 = 0  # How many tickets wait behind another of their group.
        self.is_looking = False  # The last `take` found nothing, but has not seen everything.
        self._holding_subqueues = [
            subqueue
            for subqueue in self._subqueues.values()
            if subqueue.key == RETRY_SUBQUEUE or is_due_retry(subqueue.key)
        ]
        self._unscanned: list[Subqueue] = []  # The last is being scanned.
        self._cursor: i64 = 0
        self._start_again()

    def held(self) -> int:
        return len(self._holders)

    def take_work(self) -> i64:
        steps, self._steps = self._steps, 0
        return steps

    def knows_holds(self) -> bool:
        return not self._holding_subqueues

    def find_holds(self) -> None:
        for _ in range(_STEPS_PER_CALL):
            if not self._holding_subqueues:
                return
            entry = self._scan(self._holding_subqueues)
            if entry is not None:
                self._find_hold(entry)
            elif self.is_looking:
                return
        self._queue.mark_changed()

    def take(self) -> QueueEntry | None:
        """The next message that may go. Its group is held until it is settled or put back."""
        self.is_looking = not self.knows_holds()
        steps_max = self._steps + _STEPS_PER_CALL
        while not self.is_looking:
            retried = self._retried_subqueue()
            if self._looks_further(retried is not None):
                entry = self._scan(self._unscanned)
                if entry is not None:
                    self._file(entry)
            elif retried is not None:
                entry = retried.peek()
                if entry is not None:
                    retried.take(entry)
                    return entry
                self.is_looking = True
            elif self._offers:
                entry = self._take_offer()
                if entry is not None:
                    return entry
            else:
                break
            if self._steps > steps_max:
                self.is_looking = True
                self._queue.mark_changed()
        return None

    def note_push(self, entry: QueueEntry) -> None:
        """Priorities need every ticket, and filing it now saves reading the message again."""
        if self._priority_max and self._has_room(False) and self._is_next_to_scan(entry):
            self._cursor += 1
            self._file(entry)

    def note_move(self, old: QueueEntry, new: QueueEntry) -> None:
        """To wait for its retry, or from there. It goes on holding its group."""
        group = self._holders.pop(_place_of(old), None)
        if group is None:
            self._loose.pop(_place_of(old), None)
        else:
            group.first = _NONE
            self._holders[_place_of(new)] = group

    def note_settled(self, entry: QueueEntry) -> None:
        if entry.is_stale():  # Its message may be out again, and hold the group.
            return
        group = self._holders.pop(_place_of(entry), None)
        if group is None:
            self._loose.pop(_place_of(entry), None)
        else:
            group.first = _NONE
            self._release(group)

    def note_return(self, entry: QueueEntry) -> None:
        if is_due_retry(entry.subqueue.key) or entry.is_stale():
            return
        place = _place_of(entry)
        if place in self._holders:
            self._release(self._holders.pop(place))
        elif place in self._loose:
            self._offer_loose(self._loose.pop(place))
        else:  # It was taken before groups were turned on.
            self._start_again()

    def note_purge(self) -> None:
        for place, group in list(self._holders.items()):
            if not is_live(self._subqueues[subqueue_key_of(place)], place & POSITION_MASK):
                del self._holders[place]
                self._release(group)
        self._start_again()

    def stop(self) -> None:
        self._retry.close()
        self._spend(-self._bytes)

    def _start_again(self) -> None:
        """Drop every ticket but those of taken messages."""
        if self.knows_holds():
            self._cursor = 0
        keys = sorted([key for key in self._subqueues if key < OUTBOX_SUBQUEUE])
        self._unscanned = [self._subqueues[key] for key in keys]
        self._offers, self._offered, self.behind = [], {}, 0
        self._groups = {group.key: group for group in self._holders.values()}
        for group in self._groups.values():
            group.later, group.later_at = vec[i64](), 0
        self._spend(_GROUP_BYTES * len(self._groups) - self._bytes)

    def _scan(self, subqueues: list[Subqueue]) -> QueueEntry | None:
        """The next ready entry of the last subqueue, if one is at hand. A subqueue that ends is removed."""
        subqueue = subqueues[-1]
        self.is_looking = False
        entry = find_ready(subqueue, self._cursor)
        if entry is None:
            position = first_ready(subqueue, self._cursor)
            if position == NEVER:
                self._steps += 1
                self._cursor = subqueue.next_position
                if subqueue.key != MAIN_SUBQUEUE:
                    subqueues.pop()
                    self._cursor = 0
                return None
            self._cursor = position
            entry = find_ready(subqueue, position)
        if entry is None:  # No step is counted, or a waiting `get` would be woken at once.
            self.is_looking = True
            subqueue.open_segment_list().load_from(self._cursor)
        else:
            self._steps += 1
            self._cursor += 1
        return entry

    def _is_next_to_scan(self, entry: QueueEntry) -> bool:
        is_scanning_its_subqueue = self.knows_holds() and entry.subqueue is self._unscanned[-1]
        return is_scanning_its_subqueue and entry.position == self._cursor

    def _looks_further(self, has_retried: bool) -> bool:
        subqueue = self._unscanned[-1]
        if subqueue.key == MAIN_SUBQUEUE and self._cursor >= subqueue.next_position:
            return False
        if has_retried or self._offers:
            return self._priority_max > 0 and self._has_room(False)
        return self._has_room(True)

    def _has_room(self, is_starved: bool) -> bool:
        """Half of the budget is kept for the queues that would otherwise deliver nothing.

        If most tickets are stale, this starts the scan again.
        """
        budget = self._budget
        if self.behind + len(self._offers) > 2 * self._queue.ready() + self._stale_allowed:
            self._start_again()
        if self._bytes < self._share or budget.has_room(0 if is_starved else budget.limit >> 1):
            return True
        if is_starved:
            self._retry.set_if_sooner(
                self._queue.scheduler.now_ms + _RETRY_MS
            )  # Others may give way.
            self._queue.vhost.broker.hint_log.warning(
                "%r cannot look past its held groups. Raise group_index_bytes.",
                self._queue.description(),
            )
        return False

    def _retried_subqueue(self) -> Subqueue | None:
        """The subqueue of retried messages that goes before every offer, if there is one."""
        order = self._queue.order
        subqueue = None if order is None else order.first_retried()
        if subqueue is not None and self._offers:
            priority = self._priority_max - (i64(self._offers[0]) >> _PRIORITY_SHIFT)
            if priority > subqueue.key - FIRST_DUE_RETRY_SUBQUEUE:
                return None
        return subqueue

    def _group_of(self, message: Message) -> _Group | None:
        key = key_in_header(message, GROUP_ID)
        if not len(key):
            return None
        if len(key) >= _KEY_BYTES_MAX:
            key = blake2s(key).digest()
        group = self._groups.get(key)
        if group is None:
            group = self._groups[key] = _Group(key)
            self._spend(_GROUP_BYTES)
        return group

    def _find_hold(self, entry: QueueEntry) -> None:
        assert entry.message is not None
        group = None if _place_of(entry) in self._holders else self._group_of(entry.message)
        if group is not None:
            group.holds += 1
            self._holders[_place_of(entry)] = group
        entry.subqueue.page_out_entry(entry)

    def _file(self, entry: QueueEntry) -> None:
        message, priority = entry.message, entry.subqueue.key
        assert message is not None
        ticket = entry.position
        if priority == MAIN_SUBQUEUE:
            ticket |= _IN_MAIN_SUBQUEUE
            if self._priority_max:
                message.scan()  # One that was read back has not been.
                priority = min(message.priority, self._priority_max)
        ticket |= (self._priority_max - priority) << _PRIORITY_SHIFT
        group = self._group_of(message)
        if group is None:
            self._offer_loose(ticket)
        elif group.first == _NONE and not group.holds:
            group.first = ticket
            self._offer(group)
        else:
            group.later = append(group.later, ticket)
            self.behind += 1
            self._spend(_TICKET_BYTES)
            if group.later_count() > _KEPT_IN_MEMORY:
                entry.subqueue.page_out_entry(entry)

    def _take_offer(self) -> QueueEntry | None:
        ticket: i64 = self._offers[0]
        subqueue, position = self._subqueue_of(ticket), ticket & POSITION_MASK
        if position >= subqueue.committed_until:
            self.is_looking = True
            return None
        entry = find_ready(subqueue, position)
        if entry is None and is_paged_out(subqueue, position):
            self._read_ahead(subqueue, position)
            self.is_looking = True
            return None
        self._steps += 1
        self._taken_since_read += 1
        heapq.heappop(self._offers)
        group = self._offered.pop(ticket, None)
        if group is None:
            self._spend(-_LOOSE_BYTES)
            if entry is not None:
                self._loose[_place_of(entry)] = ticket
        elif entry is None:
            group.first = _NONE
            self._offer(group)
        else:
            group.holds += 1
            self._holders[_place_of(entry)] = group
        if entry is not None:
            subqueue.take_out_of_order(entry)
        return entry

    def _subqueue_of(self, ticket: i64) -> Subqueue:
        if ticket & _IN_MAIN_SUBQUEUE:
            return self._queue.main_subqueue
        return self._subqueues[self._priority_max - (ticket >> _PRIORITY_SHIFT)]

    def _read_ahead(self, subqueue: Subqueue, position: i64) -> None:
        """Start to read the message at a position, with those that are likely to follow it.

        They may be anywhere in the subqueue. The batch grows with how many were taken since the last,
        so a wrong forecast costs no more than a few times the work that was done.
        """
        shelf = subqueue.open_segment_list()
        if shelf.is_loading:
            return
        bytes_max: i64 = subqueue.backlog.resources.limits.message_memory_bytes // 4
        weight = shelf.segment_of(position).mean_size() + _WEIGHT_BEYOND_RECORD
        count = min(_READ_AHEAD_GROWTH * self._taken_since_read, bytes_max // weight)
        self._taken_since_read = 0
        later: list[int] = [position]
        earlier: list[int] = []
        for ticket in self._forecast(min(count, i64(_READ_AHEAD_MAX))):
            other = i64(ticket) & POSITION_MASK
            if other != position and self._subqueue_of(ticket) is subqueue:
                (later if other > position else earlier).append(other)
        resting = [each for each in sorted(later) + sorted(earlier) if is_paged_out(subqueue, each)]
        shelf.load_only(resting, bytes_max)

    def _forecast(self, count: i64) -> list[int]:
        """Return the tickets that would be delivered next if each were acknowledged at once."""
        offers = self._offers
        tickets: list[int] = []
        # A heap of tickets. Each has its index in `_offers`, or else in its group's `later`.
        candidates: list[tuple[int, int, _Group | None]] = [(offers[0], 0, None)]
        while candidates and len(tickets) < count:
            ticket, index, group = heapq.heappop(candidates)
            tickets.append(ticket)
            following: i64 = index + 1
            if group is None:
                for child in range(2 * index + 1, min(2 * index + 3, len(offers))):
                    heapq.heappush(candidates, (offers[child], child, None))
                group = self._offered.get(ticket)
                if group is not None:
                    following = group.later_at
            if group is not None and following < len(group.later):
                heapq.heappush(candidates, (group.later[following], following, group))
        self._steps += len(tickets) >> 1
        return tickets

    def _release(self, group: _Group) -> None:
        group.holds -= 1
        if not group.holds:
            self._offer(group)
            self._queue.mark_changed()

    def _offer(self, group: _Group) -> None:
        if group.first == _NONE:
            if not group.later_count():
                del self._groups[group.key]
                self._spend(-_GROUP_BYTES)
                return
            group.first = group.later[group.later_at]
            group.later_at += 1
            self.behind -= 1
            self._spend(-_TICKET_BYTES)
            if group.later_at > group.later_count():
                group.later, group.later_at = group.later[group.later_at :], 0
        self._offered[group.first] = group
        heapq.heappush(self._offers, group.first)

    def _offer_loose(self, ticket: i64) -> None:
        heapq.heappush(self._offers, ticket)
        self._spend(_LOOSE_BYTES)

    def _spend(self, size: i64) -> None:
        self._bytes += size
        self._budget.used += size


def _place_of(entry: QueueEntry) -> int:
    return pack_location(entry.subqueue.key, entry.position)
