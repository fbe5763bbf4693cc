"""Reads a whole data directory, and works out the catalog that would keep all that is readable.

A check and a repair make the same survey. They differ in the workspace's disk, which takes the
new segments, and in whether the result is then put in place.
"""

from leveret.storage.catalog.database import Changes
from leveret.storage.catalog.rows import (
    STATE_KEY,
    StateRow,
    SubqueueRow,
    decode_state,
    encode,
    segment_row_key,
    subqueue_row_key,
)
from leveret.storage.layout import BODIES, FOLDERS, JOURNAL, SEGMENTS, file_name
from leveret.storage.limits import MIB
from leveret.storage.queue.backlog import Backlog
from leveret.storage.queue.subqueue import Subqueue
from leveret.storage.recovery import Recovery
from leveret.storage.repair.catalog import read_catalog
from leveret.storage.repair.definitions import Definitions
from leveret.storage.repair.directory import Directory
from leveret.storage.repair.history import History
from leveret.storage.repair.journal import JournalSalvage
from leveret.storage.repair.orphans import OrphanSegments
from leveret.storage.repair.report import Report, pluralize
from leveret.storage.repair.segments import SegmentRepairer
from leveret.storage.segments.segment import finish_row
from leveret.storage.store import Store
from leveret.storage.subqueue_keys import (
    DEDUPLICATION_SUBQUEUES,
    DELAY_SUBQUEUE,
    METADATA_SUBQUEUES,
    OUTBOX_SUBQUEUE,
    TARGET_NAMES_SUBQUEUE,
    is_target_subqueue,
)


class Survey:
    def __init__(self, directory: Directory, store: Store) -> None:
        self._directory = directory
        self._store = store
        self.report = Report()
        self.rows: Changes = {}
        self.files: set[str] = set()  # Every file that the rows name, old or new.
        self._segments = SegmentRepairer(directory, store, self.report)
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
        replay = JournalSalvage(directory, recovery, report, history)
        replay.run(state)
        recovery.finish(state is not None and state.stopped_cleanly and not replay.gaps)

        definitions = Definitions(recovery.definitions.values(), report)
        for gap in replay.gaps:
            gap.explain(definitions)
        self._is_incomplete = has_lost_rows or bool(replay.gaps)
        self._store_replayed()
        strays = OrphanSegments(store, self._segments, definitions, report)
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
            for subqueue in backlog.subqueues.values():
                while subqueue.has_unstored_durable():
                    if not subqueue.write_to_segments(4 * MIB):
                        raise OSError("could not write a segment")

    def _keep_queue(self, backlog: Backlog, definitions: Definitions, if_undefined: str) -> None:
        name, undefined = definitions.queue_name(backlog.id), not definitions.has_owner(backlog.id)
        lost_before = self.report.lost[name]
        subqueues = [
            subqueue
            for subqueue in backlog.subqueues.values()
            if subqueue.key not in METADATA_SUBQUEUES
        ]
        messages = sum(self._keep_subqueue(subqueue, name, undefined) for subqueue in subqueues)
        if TARGET_NAMES_SUBQUEUE in backlog.subqueues and not undefined:
            self._keep_subqueue(backlog.subqueues[TARGET_NAMES_SUBQUEUE], name, undefined)
        self.report.messages += messages
        if not undefined:
            self._keep_keys(backlog, name, self.report.lost[name] > lost_before)
        if undefined and messages:
            definitions.add_recovered_queue(backlog.id)
            taken = (
                f"{pluralize(messages, 'message')}, in vhost {definitions.vhost_of(backlog.id)!r}"
            )
            self.report.add(if_undefined, f"queue {name!r} takes {taken}")

    def _keep_keys(self, backlog: Backlog, queue: str, has_lost_messages: bool) -> None:
        """A key that outlived its message would have it dropped when it is published again."""
        subqueues = [
            backlog.subqueues[key] for key in DEDUPLICATION_SUBQUEUES if key in backlog.subqueues
        ]
        if not has_lost_messages and not self._is_incomplete:
            for subqueue in subqueues:
                self._keep_subqueue(subqueue, queue, undefined=False)
        elif any(subqueue.ready for subqueue in subqueues):
            self.report.add(
                f"queue {queue!r} may have de-duplication keys of messages that are lost",
                "it forgets its keys, so that those can be published again; so can duplicates",
            )

    def _keep_subqueue(self, subqueue: Subqueue, queue: str, undefined: bool) -> int:
        """Returns how many messages it has."""
        backlog, key = subqueue.backlog, subqueue.key
        if undefined and (
            key == OUTBOX_SUBQUEUE or is_target_subqueue(key)
        ):  # They need a consumer now.
            last = max(
                [OUTBOX_SUBQUEUE, *(other for other in backlog.subqueues if other < DELAY_SUBQUEUE)]
            )
            key = last + sorted(backlog.subqueues).index(key) + 1
        messages = durable_bytes = 0
        for old in [] if subqueue.segment_list is None else subqueue.segment_list.segments:
            # Expiry would now discard a message that its lost queue may have dead-lettered.
            segment, body_bytes = self._segments.repair(
                subqueue, (backlog.id, key), old, queue, timeless=undefined
            )
            if segment.live:
                row = segment.row(backlog.id, key)
                finish_row(row)
                self.rows[segment_row_key(backlog.id, key, row.first)] = encode(row)
                self.files.add(segment.name())
                self.files.update(file_name(BODIES, body.id) for body in segment.bodies.values())
                messages += segment.live
                durable_bytes += body_bytes
        if messages < subqueue.ready:
            self._diminished.add(backlog.id)
        if messages or not undefined:
            self.rows[subqueue_row_key(backlog.id, key)] = encode(
                SubqueueRow(
                    queue_id=backlog.id,
                    subqueue=key,
                    index=backlog.index,
                    next_position=subqueue.next_position,
                    delivered_until=subqueue.delivered_until,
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
        # The subqueues' rows already say which messages are redeliveries.
        self.rows[STATE_KEY] = encode(StateRow(self._store.new_id(), start, stopped_cleanly=True))
