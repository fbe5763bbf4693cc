"""All the stored messages of one queue."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, final

from mypy_extensions import i64

from leveret.runtime.pending import Pending, do_nothing
from leveret.storage.entry import TAKEN, Entry
from leveret.storage.errors import DamageError
from leveret.storage.lane import Lane
from leveret.storage.log import Log
from leveret.storage.segment import Segment

if TYPE_CHECKING:
    from leveret.storage.shipper import Shipper
    from leveret.storage.store import Store


@final
class Backlog:
    def __init__(self, store: Store, queue_id: i64, durable: bool) -> None:
        self.store = store
        self.id = queue_id
        self.durable = durable
        self.log: Log | None = None  # None also while the journal is replayed.
        self.shipper: Shipper | None = None  # While this copy leads a replicated queue.
        self.is_copy = False  # Of a replicated queue, which keeps transient messages too.
        self.index: i64 = 0  # Of the last entry in this queue's log.
        self.followed_ms: i64 = 0  # When this copy last applied an entry of another leader.
        self.lanes: dict[int, Lane] = {}
        self.ready: i64 = 0  # In the lanes that are served.
        self.ready_bytes: i64 = 0
        self.damage: DamageError | None = None
        # Called when a read ends, well or badly.
        self.on_progress: Callable[[], None] = do_nothing
        self.on_damage: Callable[[], None] = do_nothing
        self.dropped = False
        self._next_progress: Pending | None = None
        self._position_floor: i64 = 0

    def lane(self, key: i64) -> Lane:
        lane = self.lanes.get(key)
        if lane is None:
            lane = self.lanes[key] = Lane(self, key, self._position_floor)
        return lane

    def committed(self) -> Pending:
        """Done when this queue's log is committed up to `index`. On one node, that is synced."""
        shipper = self.shipper
        return self.store.journal.committed() if shipper is None else shipper.committed()

    def raise_floor(self, floor: i64) -> None:
        """Number entries and messages from there."""
        self.index, self._position_floor = max(self.index, floor), max(self._position_floor, floor)
        for lane in self.lanes.values():
            lane.next_position = max(lane.next_position, floor)

    def lower_floor(self) -> None:
        """Another copy numbers the messages now, and may have older ones for a new lane."""
        self._position_floor = 0

    def make_copy(self) -> Pending:
        """Done when the transient messages that it already has are durable."""
        self.is_copy = True
        for lane in self.lanes.values():
            for file in lane.make_durable():
                self.store.log.sync_body(file)
        return self.store.scheduler.spawn(self.store.checkpoint_afresh())

    def can_drop(self, lane: Lane) -> bool:
        """Until the lane's settles are committed, another leader may bring its messages back."""
        return lane.is_empty() and (self.shipper is None or self.shipper.has_committed(lane))

    def drop_lane(self, lane: Lane) -> None:
        """Only if `can_drop`. A later lane with its key reuses no position."""
        self._position_floor = max(self._position_floor, lane.next_position)
        del self.lanes[lane.key]
        lane.drop()

    def drop(self) -> None:
        if self.dropped:
            return
        self.dropped = True
        if self.log is not None:
            self.log.drop(self.id)
        for lane in self.lanes.values():
            lane.drop()
        self.lanes = {}
        if self.store.backlogs.get(self.id) is self:
            del self.store.backlogs[self.id]
        self.on_progress = self.on_damage = do_nothing
        self.progress()

    def fetch(self, entries: list[Entry]) -> Pending:
        """Read back the messages of those taken entries that are in the lane of the first."""
        lane = entries[0].lane
        same_lane = [entry for entry in entries if entry.lane is lane and entry.state == TAKEN]
        ended = Pending()
        lane.open_shelf().fetch(same_lane, ended.resolve)
        return ended

    def fetch_all(self, entries: list[Entry]) -> list[Pending]:
        """Like `fetch`, for taken entries of one lane, from all of their segments at once."""
        by_segment: dict[Segment, list[Entry]] = {}
        for entry in entries:
            segment = entry.lane.open_shelf().segment_of(entry.position)
            by_segment.setdefault(segment, []).append(entry)
        return [self.fetch(some) for some in by_segment.values()]

    def next_progress(self) -> Pending:
        if self._next_progress is None:
            self._next_progress = Pending()
        return self._next_progress

    def progress(self) -> None:
        self.on_progress()
        self.wake_readers()

    def wake_readers(self) -> None:
        awaited, self._next_progress = self._next_progress, None
        if awaited is not None:
            awaited.resolve()

    def report(self, damage: DamageError) -> None:
        if self.damage is None:
            self.damage = damage
            self.on_damage()
            self.progress()
