"""Segment files that no catalog row names, when rows have been lost.

A file's label says whose it is, but only its row said which of its messages were settled. What the
journal and the other rows rule out is left out. The rest go back to their own subqueue only if their
bodies add up to exactly the bytes that the subqueue lacks: so a queue in use is never given a message
that it had settled. Otherwise they go to a recovered queue.
"""

from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from hashlib import blake2b
from itertools import chain, count
from operator import attrgetter

from leveret.runtime.scheduler import NEVER
from leveret.storage.catalog.rows import (
    SEGMENT_PREFIX,
    decode_segment,
    decode_subqueue,
    subqueue_row_key,
)
from leveret.storage.message_codec import read_body_size, read_message
from leveret.storage.queue.backlog import Backlog
from leveret.storage.queue.subqueue import Subqueue
from leveret.storage.repair.catalog import Rows
from leveret.storage.repair.definitions import Definitions
from leveret.storage.repair.history import History, Label, SubqueueHistory
from leveret.storage.repair.report import Report, pluralize
from leveret.storage.repair.segment_file import SegmentFile
from leveret.storage.repair.segments import SegmentRepairer
from leveret.storage.segments.blocks import MESSAGE_AT, BlockWriter
from leveret.storage.segments.segment import Segment
from leveret.storage.store import Store
from leveret.storage.subqueue_keys import METADATA_SUBQUEUES, OUTBOX_SUBQUEUE

_ONE_BLOCK = 1 << 40
_FIRST = attrgetter("first")


@dataclass
class _Orphan:
    id: int
    size: int
    first: int
    end: int
    is_damaged: bool
    # Of the messages that may be live: a byte for each position from `first`, and their sizes.
    kept: bytearray = field(default_factory=bytearray)
    body_bytes: int = 0
    has_empty_body: bool = False

    def keep(self, sizes: dict[int, int]) -> "_Orphan":
        """The same file, narrowed to these positions."""
        first, end = min(sizes, default=0), max(sizes, default=-1) + 1
        kept = bytearray(position in sizes for position in range(first, end))
        total, has_empty = sum(sizes.values()), 0 in sizes.values()
        return _Orphan(self.id, self.size, first, end, self.is_damaged, kept, total, has_empty)


@dataclass
class _Known:
    """What the surviving rows and the journal tell of one subqueue."""

    history: SubqueueHistory = field(default_factory=SubqueueHistory)
    named: list[tuple[int, int]] = field(default_factory=list)  # The stretches that have rows.
    replayed_from: int = 0  # Replay has every enqueue from here on that the journal holds.
    horizon: int = NEVER  # From here on, what the journal lacks was never confirmed.
    keeps_transient: bool = True
    has_exact_bytes: bool = False

    def rules_out(self, position: int, persistent: bool) -> bool:
        row = bisect_right(self.named, (position, NEVER)) - 1
        return (
            not (persistent or self.keeps_transient)
            or position >= self.horizon
            or (row >= 0 and position < self.named[row][1])
            or (position >= self.replayed_from and position in self.history.sizes)
            or self.history.is_settled(position)
        )


class OrphanSegments:
    """Works on a store that has been replayed, and whose messages are all in segments."""

    def __init__(
        self, store: Store, segments: SegmentRepairer, definitions: Definitions, report: Report
    ) -> None:
        self._store = store
        self._segments = segments
        self._definitions = definitions
        self._report = report
        self._refuges: dict[int | None, Backlog] = {}  # By the queue that the messages were in.
        self.reasons: dict[int, str] = {}  # Why each new queue is needed, by its id.

    def adopt(self, sizes: dict[int, int], rows: Rows, history: History, has_gaps: bool) -> None:
        """`sizes` has every segment file."""
        named: defaultdict[Label, list[tuple[int, int]]] = defaultdict(list)
        for key, value in rows.values.items():
            if key.startswith(SEGMENT_PREFIX):
                row = decode_segment(value)
                sizes.pop(row.file_id, None)
                named[row.queue_id, row.subqueue].append((row.first, row.first + row.span))
        for label, strays in self._find(sizes, history.dropped).items():
            if label is None:
                for stray in strays:
                    for sifted in self._sift([stray], _Known())[0]:
                        self._shelter(sifted, self._refuge(None), 0, SubqueueHistory())
                continue
            known = _Known(history.subqueues[label], named[label])
            known.keeps_transient = self._definitions.may_keep_transient(label[0])
            row_key = subqueue_row_key(*label)
            if row_key in rows.values:
                known.replayed_from = decode_subqueue(rows.values[row_key]).next_position
            if not has_gaps:
                known.has_exact_bytes = row_key in rows.values and row_key not in rows.made_up
                journaled_from = 0 if known.has_exact_bytes else min(known.history.sizes or [NEVER])
                known.horizon = max(known.replayed_from, journaled_from)
            self._adopt_subqueue(label, strays, known)

    def _find(self, sizes: dict[int, int], dropped: set[int]) -> dict[Label | None, list[_Orphan]]:
        found: defaultdict[Label | None, list[_Orphan]] = defaultdict(list)
        for file_id, size in sorted(sizes.items()):
            file = self._segments.read(file_id, size)
            label = file.label
            if label is not None and label[0] in dropped:
                continue
            whose = "its queue is not known"
            if label is not None:
                whose = f"it belongs to queue {self._definitions.queue_name(label[0])!r}"
            for damage in file.damage:
                self._report.add(damage, whose)
                self._report.lost_uncounted = True
            if positions := [records.position for records in file.records()]:
                if label is None:
                    self._report.add(file.label_damage(), whose)
                stray = _Orphan(file_id, size, positions[0], positions[-1] + 1, bool(file.damage))
                found[label].append(stray)
        return {label: sorted(strays, key=_FIRST) for label, strays in found.items()}

    def _adopt_subqueue(self, label: Label, strays: list[_Orphan], known: _Known) -> None:
        queue_id, key = label
        sifted = [self._sift(group, known) for group in _overlapping(strays)]
        fullest = [stray for group, _ in sifted for stray in group]
        newest = [stray for _, group in sifted for stray in group]
        if not fullest or key in METADATA_SUBQUEUES:  # To forget those loses no message.
            return
        if not self._definitions.has_owner(queue_id):  # It becomes a recovered queue as it is.
            backlog = self._store.backlog(queue_id, True)
        else:
            if known.has_exact_bytes and not any(stray.is_damaged for stray in strays):
                subqueue = self._store.backlog(queue_id, True).subqueue(key)
                if self._put_back(subqueue, [fullest, newest, []], known):
                    return
            backlog = self._refuge(queue_id)
        for stray in fullest:
            self._shelter(stray, backlog, key, known.history)

    def _sift(self, group: list[_Orphan], known: _Known) -> tuple[list[_Orphan], list[_Orphan]]:
        """Of files that overlap: each message once, and those that the last compaction kept."""
        seen: set[tuple[int, bytes]] = set()
        fullest: list[_Orphan] = []
        copy: _Orphan | None = None
        for stray in sorted(group, key=lambda stray: -stray.size):
            sizes: dict[int, int] = {}
            unseen: dict[int, int] = {}
            for records in self._segments.read(stray.id, stray.size).records():
                position, at = records.position, records.at + MESSAGE_AT
                message = read_message(records.block, at, self._store.bodies)
                if not known.rules_out(position, message.persistent):
                    sizes[position] = message.size()
                    # A crash frees positions for reuse, so a position alone proves no copy.
                    identity = position, blake2b(records.block[at : records.stop]).digest()
                    if identity not in seen:
                        seen.add(identity)
                        unseen[position] = message.size()
            if unseen:
                fullest.append(stray.keep(unseen))
            elif sizes:
                copy = stray.keep(sizes)
        return fullest, [copy] if copy is not None and len(fullest) == 1 else fullest

    def _put_back(self, subqueue: Subqueue, choices: list[list[_Orphan]], known: _Known) -> bool:
        """Takes the first choice that is just what the subqueue lacks. False if none is."""
        held = self._bytes_held(subqueue, known.history)
        # Bytes say nothing about an empty body.
        if held is None or any(stray.has_empty_body for stray in choices[0]):
            return False
        for strays in choices:
            if (
                held + sum(stray.body_bytes for stray in strays) == subqueue.durable_bytes
                and all(len(group) == 1 for group in _overlapping(strays))
                and all(_has_room(subqueue, stray) for stray in strays)
            ):
                for stray in strays:
                    self._insert(stray, subqueue, known.history, timeless=False)
                if strays:
                    name = self._definitions.queue_name(subqueue.backlog.id)
                    messages = pluralize(sum(stray.kept.count(1) for stray in strays), "message")
                    self._report.add(
                        f"the catalog no longer names {pluralize(len(strays), 'segment file')}",
                        f"queue {name!r} gets back {messages}, in order",
                    )
                return True
        return False

    def _bytes_held(self, subqueue: Subqueue, history: SubqueueHistory) -> int | None:
        """None if damage hides some of them."""
        total = 0
        for segment in subqueue.open_segment_list().segments:
            if segment.in_catalog:
                file = self._segments.read(segment.file_id, segment.length)
                if file.damage:
                    return None
                for records in file.records():
                    if segment.flags(records.position - segment.first):
                        total += read_body_size(records.block, records.at + MESSAGE_AT)
            else:  # Replay wrote it, and in a dry run it cannot be read.
                live = [slot for slot in range(segment.span) if segment.flags(slot)]
                total += sum(history.sizes[segment.first + slot] for slot in live)
        return total

    def _refuge(self, queue_id: int | None) -> Backlog:
        if queue_id not in self._refuges:
            backlog = self._refuges[queue_id] = self._store.backlog(self._store.new_id(), True)
            whose = "whose labels are lost too"
            if queue_id is not None:
                whose = f"of queue {self._definitions.queue_name(queue_id)!r}"
                self._definitions.share_vhost(backlog.id, queue_id)
            self.reasons[backlog.id] = (
                f"the catalog no longer names segment files {whose};"
                " some of their messages may have been settled already"
            )
        return self._refuges[queue_id]

    def _shelter(
        self, stray: _Orphan, backlog: Backlog, key: int, history: SubqueueHistory
    ) -> None:
        """In the subqueue of that key, or in a spare one if its positions are taken there."""
        subqueues = map(backlog.subqueue, chain([key], count(OUTBOX_SUBQUEUE + 1)))
        subqueue = next(subqueue for subqueue in subqueues if _has_room(subqueue, stray))
        self._insert(stray, subqueue, history, timeless=True)
        subqueue.next_position = max(subqueue.next_position, stray.end)
        subqueue.delivered_until = max(subqueue.delivered_until, stray.end)

    def _insert(
        self, stray: _Orphan, subqueue: Subqueue, history: SubqueueHistory, timeless: bool
    ) -> None:
        file, label = self._segments.read(stray.id, stray.size), (subqueue.backlog.id, subqueue.key)
        segment, is_whole = Segment(stray.first, stray.id), not file.damage
        for records in file.records():
            slot = records.position - stray.first
            if not (0 <= slot < len(stray.kept) and stray.kept[slot]):
                is_whole = False
                continue
            message = read_message(records.block, records.at + MESSAGE_AT, self._store.bodies)
            segment.add(slot, True, records.deadline_ms())
            segment.page_out(slot, records.deadline_ms(), message.size())
            if message.file is not None:
                segment.bodies[slot] = message.file
            if records.position in history.deliveries:
                segment.set_deliveries(slot, history.deliveries[records.position])
        if is_whole and file.label == label:
            self._use_in_place(file, segment, label)
        else:
            segment = self._segments.rewrite(subqueue, label, file, segment, timeless)
        insort(subqueue.open_segment_list().segments, segment, key=_FIRST)

    def _use_in_place(self, file: SegmentFile, segment: Segment, label: Label) -> None:
        for start, stop in file.blocks:
            # Encoding a block again gives the same bytes, and tells the segment what is where.
            writer = BlockWriter(file.id, start, _ONE_BLOCK, *label)
            for records in file.records_in(start, stop):
                writer.copy(records)
            writer.finish()
            segment.extend_file(writer, self._store.limits.block_bytes)
        segment.seal()
        segment.in_catalog = True


def _overlapping(strays: list[_Orphan]) -> Iterator[list[_Orphan]]:
    """In groups that share no position with each other."""
    group: list[_Orphan] = []
    end = 0
    for stray in sorted(strays, key=_FIRST):
        if group and stray.first >= end:
            yield group
            group = []
        group.append(stray)
        end = max(end, stray.end)
    if group:
        yield group


def _has_room(subqueue: Subqueue, stray: _Orphan) -> bool:
    segments = subqueue.open_segment_list().segments
    before = bisect_left(segments, stray.end, key=_FIRST)
    return not before or segments[before - 1].first + segments[before - 1].span <= stray.first
