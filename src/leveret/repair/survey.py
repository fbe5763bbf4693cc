"""Reads a whole data directory, and works out the catalog that would keep all that is readable.

A check and a repair make the same survey. They differ in the workspace's disk, which takes the
new segments, and in whether the result is then put in place.
"""

from leveret.repair.catalog import read_catalog
from leveret.repair.definitions import Definitions
from leveret.repair.directory import Directory
from leveret.repair.history import History
from leveret.repair.journal import Replay
from leveret.repair.report import Report, counted
from leveret.repair.segments import Segments
from leveret.repair.strays import Strays
from leveret.storage.backlog import Backlog
from leveret.storage.catalog import Changes
from leveret.storage.lane import Lane
from leveret.storage.lane_keys import (
    DELAY_LANE,
    KEY_LANES,
    OUTBOX_LANE,
    RECORD_LANES,
    TARGET_NAMES_LANE,
    is_target_lane,
)
from leveret.storage.layout import BODIES, FOLDERS, JOURNAL, SEGMENTS, file_name
from leveret.storage.limits import MIB
from leveret.storage.recovery import Recovery
from leveret.storage.rows import (
    STATE_KEY,
    LaneRow,
    StateRow,
    decode_state,
    encode,
    lane_key,
    segment_key,
)
from leveret.storage.segment import finish_row
from leveret.storage.store import Store


class Survey:
    def __init__(self, directory: Directory, store: Store) -> None:
        self._directory = directory
        self._store = store
        self.report = Report()
        self.rows: Changes = {}
        self.files: set[str] = set()  # Every file that the rows name, old or new.
        self._segments = Segments(directory, store, self.report)
        self._is_incomplete = False  # Any queue may have lost messages that nothing tells of.
        self._diminished: set[int] = set()  # The backlogs that have lost messages or keys.

    def run(self) -> None:
        directory, store, report = self._directory, self._store, self.report
        for folder in FOLDERS:
            if not (directory.path / folder).exists():
                report.add(f"the folder {folder}/ is missing")
        findings_before = len(report.findings)
        rows = read_catalog(directory, report)
        has_lost_rows = len(report.findings) > findings_before
        state = decode_state(rows.values[STATE_KEY]) if STATE_KEY in rows.values else None
        recovery = Recovery(store)
        recovery.restore(rows.values)
        history = None if rows.names_every_segment else History(store.bodies)
        replay = Replay(directory, recovery, report, history)
        replay.run(state)
        recovery.finish(state is not None and state.stopped_cleanly and not replay.gaps)

        definitions = Definitions(recovery.definitions.values(), report)
        for gap in replay.gaps:
            gap.explain(definitions)
        self._is_incomplete = has_lost_rows or bool(replay.gaps)
        self._store_replayed()
        strays = Strays(store, self._segments, definitions, report)
        if history is not None:
            strays.adopt(directory.numbered(SEGMENTS), rows, history, bool(replay.gaps))
        for backlog in list(store.backlogs.values()):
            reason = strays.reasons.get(backlog.id, "a queue has lost its definition")
            self._keep_queue(backlog, definitions, reason)
        for copy in definitions.copies.values():
            if self._is_incomplete or copy.backlog_id in self._diminished:
                definitions.retire(copy)
        self.rows.update(definitions.rows())
        report.queues = len(definitions.queues)
        self._start_new_journal()

    def _store_replayed(self) -> None:
        for backlog in self._store.backlogs.values():
            for lane in backlog.lanes.values():
                while lane.has_unstored_durable():
                    if not lane.store(4 * MIB):
                        raise OSError("could not write a segment")

    def _keep_queue(self, backlog: Backlog, definitions: Definitions, if_undefined: str) -> None:
        name, undefined = definitions.queue_name(backlog.id), not definitions.has_owner(backlog.id)
        lost_before = self.report.lost[name]
        lanes = [lane for lane in backlog.lanes.values() if lane.key not in RECORD_LANES]
        messages = sum(self._keep_lane(lane, name, undefined) for lane in lanes)
        if TARGET_NAMES_LANE in backlog.lanes and not undefined:
            self._keep_lane(backlog.lanes[TARGET_NAMES_LANE], name, undefined)
        self.report.messages += messages
        if not undefined:
            self._keep_keys(backlog, name, self.report.lost[name] > lost_before)
        if undefined and messages:
            definitions.add_recovered_queue(backlog.id)
            taken = f"{counted(messages, 'message')}, in vhost {definitions.vhost_of(backlog.id)!r}"
            self.report.add(if_undefined, f"queue {name!r} takes {taken}")

    def _keep_keys(self, backlog: Backlog, queue: str, has_lost_messages: bool) -> None:
        """A key that outlived its message would have it dropped when it is published again."""
        lanes = [backlog.lanes[key] for key in KEY_LANES if key in backlog.lanes]
        if not has_lost_messages and not self._is_incomplete:
            for lane in lanes:
                self._keep_lane(lane, queue, undefined=False)
        elif any(lane.ready for lane in lanes):
            self.report.add(
                f"queue {queue!r} may have de-duplication keys of messages that are lost",
                "it forgets its keys, so that those can be published again; so can duplicates",
            )

    def _keep_lane(self, lane: Lane, queue: str, undefined: bool) -> int:
        """Returns how many messages it has."""
        backlog, key = lane.backlog, lane.key
        if undefined and (key == OUTBOX_LANE or is_target_lane(key)):  # They need a consumer now.
            last = max([OUTBOX_LANE, *(other for other in backlog.lanes if other < DELAY_LANE)])
            key = last + sorted(backlog.lanes).index(key) + 1
        messages = durable_bytes = 0
        for old in [] if lane.shelf is None else lane.shelf.segments:
            # Expiry would now discard a message that its lost queue may have dead-lettered.
            segment, body_bytes = self._segments.mend(
                lane, (backlog.id, key), old, queue, timeless=undefined
            )
            if segment.live:
                row = segment.row(backlog.id, key)
                finish_row(row)
                self.rows[segment_key(backlog.id, key, row.first)] = encode(row)
                self.files.add(segment.name())
                self.files.update(file_name(BODIES, body.id) for body in segment.bodies.values())
                messages += segment.live
                durable_bytes += body_bytes
        if messages < lane.ready:
            self._diminished.add(backlog.id)
        if messages or not undefined:
            self.rows[lane_key(backlog.id, key)] = encode(
                LaneRow(
                    queue_id=backlog.id,
                    lane=key,
                    index=backlog.index,
                    next_position=lane.next_position,
                    delivered_until=lane.delivered_until,
                    durable_bytes=durable_bytes,
                )
            )
        return messages

    def _start_new_journal(self) -> None:
        """Beyond every old file, so that the two are never confused."""
        old = self._directory.numbered(JOURNAL)
        start = 1 + max((start + size for start, size in old.items()), default=0)
        self._store.disk.open(file_name(JOURNAL, start), True).close()
        self.files.add(file_name(JOURNAL, start))
        # The lanes' rows already say which messages are redeliveries.
        self.rows[STATE_KEY] = encode(StateRow(self._store.new_id(), start, stopped_cleanly=True))
