"""Recovers orphans: segment files that no catalog row names, because rows have been lost.

Invariant: a queue in use is never given back a message that it had removed.

A file's label names its queue and subqueue, but only its row said which of its messages were
removed. The messages that the journal and the other rows rule out are dropped. The rest return to
their own subqueue only if their bodies add up to exactly the bytes that the subqueue lacks.
Otherwise they go to a new, recovered queue.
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
_BY_FIRST = attrgetter("first")


@dataclass
class _Orphan:
    """An orphaned file, and the range of positions in it."""

    id: int
    size: int
    first: int
    end: int
    is_damaged: bool
    # Of the messages that may be live: a byte for each position from `first`, and their sizes.
    kept: bytearray = field(default_factory=bytearray)
    body_bytes: int = 0
    has_empty_body: bool = False

    def narrowed_to(self, sizes: dict[int, int]) -> "_Orphan":
        """Return the same file with only these messages, given as body sizes by position."""
        first, end = min(sizes, default=0), max(sizes, default=-1) + 1
        kept = bytearray(position in sizes for position in range(first, end))
        total, has_empty = sum(sizes.values()), 0 in sizes.values()
        return _Orphan(self.id, self.size, first, end, self.is_damaged, kept, total, has_empty)


@dataclass
class _Evidence:
    """What the surviving rows and the journal tell of one subqueue."""

    history: SubqueueHistory = field(default_factory=SubqueueHistory)
    named: list[tuple[int, int]] = field(default_factory=list)  # The ranges that have rows.
    replayed_from: int = 0  # Replay has every enqueue from here on that the journal holds.
    unconfirmed_from: int = NEVER  # From here on, what the journal lacks was never confirmed.
    keeps_transient: bool = True
    has_exact_bytes: bool = False  # The subqueue's `durable_bytes` can be trusted.

    def rules_out(self, position: int, *, persistent: bool) -> bool:
        """Return whether an orphan's message is removed, was never durable, or is elsewhere."""
        row = bisect_right(self.named, (position, NEVER)) - 1
        return (
            not (persistent or self.keeps_transient)
            or position >= self.unconfirmed_from
            or (row >= 0 and position < self.named[row][1])
            or (position >= self.replayed_from and position in self.history.sizes)
            or self.history.is_removed(position)
        )


class OrphanSegments:
    """Adds orphans to a store that has been replayed, and whose messages are all in segments."""

    def __init__(
        self, store: Store, segments: SegmentRepairer, definitions: Definitions, report: Report
    ) -> None:
        self._store = store
        self._segments = segments
        self._definitions = definitions
        self._report = report
        # The new backlogs, by the id of the queue that the messages were in.
        self._recovered_backlogs: dict[int | None, Backlog] = {}
        self.reasons: dict[int, str] = {}  # Why each new queue is needed, by its id.

    def adopt(self, sizes: dict[int, int], rows: Rows, history: History, *, has_gaps: bool) -> None:
        """Find a subqueue for each orphan. `sizes` has every segment file, by id."""
        named: defaultdict[Label, list[tuple[int, int]]] = defaultdict(list)
        for key, value in rows.values.items():
            if key.startswith(SEGMENT_PREFIX):
                row = decode_segment(value)
                sizes.pop(row.file_id, None)
                named[row.queue_id, row.subqueue].append((row.first, row.first + row.span))
        for label, orphans in self._find(sizes, history.dropped).items():
            if label is None:
                for orphan in orphans:
                    for selected in self._select_live([orphan], _Evidence())[0]:
                        self._add_to_recovered(
                            selected, self._recovered_backlog(None), 0, SubqueueHistory()
                        )
                continue
            evidence = _Evidence(history.subqueues[label], named[label])
            evidence.keeps_transient = self._definitions.may_keep_transient(label[0])
            row_key = subqueue_row_key(*label)
            if row_key in rows.values:
                evidence.replayed_from = decode_subqueue(rows.values[row_key]).next_position
            if not has_gaps:
                evidence.has_exact_bytes = (
                    row_key in rows.values and row_key not in rows.reconstructed
                )
                journaled_from = (
                    0 if evidence.has_exact_bytes else min(evidence.history.sizes or [NEVER])
                )
                evidence.unconfirmed_from = max(evidence.replayed_from, journaled_from)
            self._adopt_subqueue(label, orphans, evidence)

    def _find(self, sizes: dict[int, int], dropped: set[int]) -> dict[Label | None, list[_Orphan]]:
        found: defaultdict[Label | None, list[_Orphan]] = defaultdict(list)
        for file_id, size in sorted(sizes.items()):
            file = self._segments.read(file_id, size)
            label = file.label
            if label is not None and label[0] in dropped:
                continue
            which_queue = "its queue is not known"
            if label is not None:
                which_queue = f"it belongs to queue {self._definitions.queue_name(label[0])!r}"
            for damage in file.damage:
                self._report.add(damage, which_queue)
                self._report.lost_uncounted = True
            if positions := [records.position for records in file.records()]:
                if label is None:
                    self._report.add(file.label_damage(), which_queue)
                orphan = _Orphan(file_id, size, positions[0], positions[-1] + 1, bool(file.damage))
                found[label].append(orphan)
        return {label: sorted(orphans, key=_BY_FIRST) for label, orphans in found.items()}

    def _adopt_subqueue(self, label: Label, orphans: list[_Orphan], evidence: _Evidence) -> None:
        queue_id, key = label
        selected = [self._select_live(group, evidence) for group in _overlapping(orphans)]
        complete = [orphan for group, _ in selected for orphan in group]
        compacted = [orphan for _, group in selected for orphan in group]
        if not complete or key in METADATA_SUBQUEUES:  # To forget metadata loses no message.
            return
        # The whole backlog becomes a recovered queue.
        if not self._definitions.has_definition(queue_id):
            backlog = self._store.backlog(queue_id, durable=True)
        else:
            if evidence.has_exact_bytes and not any(orphan.is_damaged for orphan in orphans):
                subqueue = self._store.backlog(queue_id, durable=True).subqueue(key)
                if self._return_to_subqueue(subqueue, [complete, compacted, []], evidence):
                    return
            backlog = self._recovered_backlog(queue_id)
        for orphan in complete:
            self._add_to_recovered(orphan, backlog, key, evidence.history)

    def _select_live(
        self, group: list[_Orphan], evidence: _Evidence
    ) -> tuple[list[_Orphan], list[_Orphan]]:
        """Return two selections of the messages that may be live in overlapping files.

        The first has each message once. The second has only those that the last compaction kept.
        """
        seen: set[tuple[int, bytes]] = set()
        complete: list[_Orphan] = []
        rewrite: _Orphan | None = None
        for orphan in sorted(group, key=lambda orphan: -orphan.size):
            sizes: dict[int, int] = {}
            unseen: dict[int, int] = {}
            for records in self._segments.read(orphan.id, orphan.size).records():
                position, at = records.position, records.at + MESSAGE_AT
                message = records.message(self._store.bodies)
                if not evidence.rules_out(position, persistent=message.persistent):
                    sizes[position] = message.size()
                    # A crash frees positions for reuse, so the message must match too.
                    identity = position, blake2b(records.block[at : records.stop]).digest()
                    if identity not in seen:
                        seen.add(identity)
                        unseen[position] = message.size()
            if unseen:
                complete.append(orphan.narrowed_to(unseen))
            elif sizes:
                rewrite = orphan.narrowed_to(sizes)
        return complete, [rewrite] if rewrite is not None and len(complete) == 1 else complete

    def _return_to_subqueue(
        self, subqueue: Subqueue, choices: list[list[_Orphan]], evidence: _Evidence
    ) -> bool:
        """Insert the first choice that is just what the subqueue lacks. Return whether one is."""
        held = self._bytes_held(subqueue, evidence.history)
        # A sum of sizes cannot show whether an empty body is missing.
        if held is None or any(orphan.has_empty_body for orphan in choices[0]):
            return False
        for orphans in choices:
            if (
                held + sum(orphan.body_bytes for orphan in orphans) == subqueue.durable_bytes
                and all(len(group) == 1 for group in _overlapping(orphans))
                and all(_fits(subqueue, orphan) for orphan in orphans)
            ):
                for orphan in orphans:
                    self._insert(orphan, subqueue, evidence.history, clear_expiry=False)
                if orphans:
                    name = self._definitions.queue_name(subqueue.backlog.id)
                    messages = pluralize(sum(orphan.kept.count(1) for orphan in orphans), "message")
                    self._report.add(
                        f"the catalog no longer names {pluralize(len(orphans), 'segment file')}",
                        f"queue {name!r} gets back {messages}, in order",
                    )
                return True
        return False

    def _bytes_held(self, subqueue: Subqueue, history: SubqueueHistory) -> int | None:
        """Return the total size of a subqueue's bodies, or None if damage hides some."""
        total = 0
        for segment in subqueue.open_segment_list().segments:
            if segment.in_catalog:
                file = self._segments.read(segment.file_id, segment.length)
                if file.damage:
                    return None
                for records in file.records():
                    if segment.flags(records.position - segment.first):
                        total += records.body_size()
            else:  # Replay wrote this segment, and a check cannot read it back.
                live = [slot for slot in range(segment.span) if segment.flags(slot)]
                total += sum(history.sizes[segment.first + slot] for slot in live)
        return total

    def _recovered_backlog(self, queue_id: int | None) -> Backlog:
        if queue_id not in self._recovered_backlogs:
            backlog = self._recovered_backlogs[queue_id] = self._store.backlog(
                self._store.new_id(), durable=True
            )
            which_queue = "whose labels are lost too"
            if queue_id is not None:
                which_queue = f"of queue {self._definitions.queue_name(queue_id)!r}"
                self._definitions.inherit_vhost(backlog.id, queue_id)
            self.reasons[backlog.id] = (
                f"the catalog no longer names segment files {which_queue};"
                " some of their messages may have been settled already"
            )
        return self._recovered_backlogs[queue_id]

    def _add_to_recovered(
        self, orphan: _Orphan, backlog: Backlog, key: int, history: SubqueueHistory
    ) -> None:
        """Insert an orphan under `key`, or under a spare key if its positions are taken there."""
        subqueues = map(backlog.subqueue, chain([key], count(OUTBOX_SUBQUEUE + 1)))
        subqueue = next(subqueue for subqueue in subqueues if _fits(subqueue, orphan))
        self._insert(orphan, subqueue, history, clear_expiry=True)
        subqueue.next_position = max(subqueue.next_position, orphan.end)
        subqueue.delivered_until = max(subqueue.delivered_until, orphan.end)

    def _insert(
        self, orphan: _Orphan, subqueue: Subqueue, history: SubqueueHistory, *, clear_expiry: bool
    ) -> None:
        file, label = (
            self._segments.read(orphan.id, orphan.size),
            (subqueue.backlog.id, subqueue.key),
        )
        segment, is_whole = Segment(orphan.first, orphan.id), not file.damage
        for records in file.records():
            slot = records.position - orphan.first
            if not (0 <= slot < len(orphan.kept) and orphan.kept[slot]):
                is_whole = False
                continue
            message = records.message(self._store.bodies)
            segment.add(slot, records.deadline_ms(), durable=True)
            segment.page_out(slot, records.deadline_ms(), message.size())
            if message.file is not None:
                segment.bodies[slot] = message.file
            if records.position in history.deliveries:
                segment.set_deliveries(slot, history.deliveries[records.position])
        if is_whole and file.label == label:
            self._use_in_place(file, segment, label)
        else:
            segment = self._segments.rewrite(
                subqueue, label, file, segment, clear_expiry=clear_expiry
            )
        insort(subqueue.open_segment_list().segments, segment, key=_BY_FIRST)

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


def _overlapping(orphans: list[_Orphan]) -> Iterator[list[_Orphan]]:
    """Yield the orphans in groups that share no position with each other."""
    group: list[_Orphan] = []
    end = 0
    for orphan in sorted(orphans, key=_BY_FIRST):
        if group and orphan.first >= end:
            yield group
            group = []
        group.append(orphan)
        end = max(end, orphan.end)
    if group:
        yield group


def _fits(subqueue: Subqueue, orphan: _Orphan) -> bool:
    """Return whether none of the subqueue's segments overlaps the orphan."""
    segments = subqueue.open_segment_list().segments
    before = bisect_left(segments, orphan.end, key=_BY_FIRST)
    return not before or segments[before - 1].first + segments[before - 1].span <= orphan.first
