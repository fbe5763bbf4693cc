"""Keeps a queue's index of tenants complete: from stored records, scans and requeues."""

from typing import Final, final

from mypy_extensions import i64

from leveret.broker.queue.features.tenants.index import TenantIndex
from leveret.broker.queue.features.tenants.records import RecordReader
from leveret.broker.queue.features.tenants.scan import TenantScan
from leveret.broker.queue.features.tenants.stored_records import StoredRecords
from leveret.message.message import Message
from leveret.storage.entry import QueueEntry
from leveret.storage.queue.backlog import Backlog
from leveret.storage.queue.seek import find_ready, is_paged_out

_RETURNED_PER_READ: Final = 1024


@final
class Indexer:
    """Indexes what is not yet indexed, a share at a time, while the index has room."""

    def __init__(self, backlog: Backlog, header: bytes, index: TenantIndex) -> None:
        self._backlog = backlog
        self._header = header
        self._index = index
        self.stored = StoredRecords(backlog, header)
        self._record: RecordReader | None = None  # The one that is being applied.
        self._scans: dict[int, TenantScan] = {}  # By the subqueue's key.
        # Requeued messages that must be read to tell whose they are. Nothing may overtake them.
        self.returned: list[tuple[TenantScan, int]] = []
        self.is_behind = True
        for subqueue in backlog.subqueues.values():
            if subqueue.is_deliverable:
                self._scan_of(subqueue.key)

    def stop(self) -> None:
        for scan in self._scans.values():
            scan.stop()

    def on_enqueued(self, entry: QueueEntry) -> None:
        scan = self._scan_of(entry.subqueue.key)
        if scan.cursor == entry.position and not self.stored.has_unread and self._index.has_room():
            scan.add(entry)
        else:
            self.is_behind = True

    def on_moved(self, new: QueueEntry) -> None:
        if self._backlog.subqueues[new.subqueue.key].is_deliverable:
            self._scan_of(new.subqueue.key)
            self.is_behind = True

    def on_returned(self, entry: QueueEntry) -> None:
        scan = self._scans.get(entry.subqueue.key)
        if scan is None or entry.is_stale() or entry.position >= scan.cursor:
            return
        if entry.message is None:
            self.returned.append((scan, int(entry.position)))
            self.is_behind = True
        else:
            scan.add_returned(entry.position, entry.message)

    def on_taken_out(self, entry: QueueEntry, message: Message) -> None:
        scan = self._scans.get(entry.subqueue.key)
        if scan is not None and entry.position < scan.cursor:
            scan.discount(message)

    def catch_up(self, work_max: i64) -> i64:
        """Go on until all is indexed, the index is full or a read is needed. Return the work."""
        work = self._index_returned(work_max)
        if self.stored.has_unread:
            work += self._apply_records(work_max - work)
        is_behind = self.stored.has_unread
        if not is_behind:
            for scan in self._scans.values():
                while scan.is_behind() and work < work_max and self._can_go_on(scan):
                    scan.step(scan.subqueue.next_position)
                    work += 1
                is_behind = is_behind or scan.is_behind()
        self.is_behind = is_behind or len(self.returned) > 0
        return work

    def _can_go_on(self, scan: TenantScan) -> bool:
        return not scan.is_reading and self._index.has_room()

    def _scan_of(self, key: i64) -> TenantScan:
        scan = self._scans.get(key)
        if scan is None:
            scan = TenantScan(self._backlog.subqueue(key), self._header, self._index, self.stored)
            self._scans[key] = scan
        return scan

    def _apply_records(self, work_max: i64) -> i64:
        work: i64 = 0
        while work < work_max:
            record = self._record
            if record is None:
                record = self._record = self.stored.read_next()
                if record is None:
                    break
                work += 1
            scan = self._scan_of(record.subqueue_key)
            if not self._can_go_on(scan):
                break
            if scan.cursor < record.run_end:
                work += scan.step_by_record(record)
            elif not record.advance():
                self._record = None
        return work

    def _index_returned(self, work_max: i64) -> i64:
        work: i64 = 0
        while self.returned and work < work_max:
            scan, position = self.returned[-1]
            entry = find_ready(scan.subqueue, position)
            if entry is not None:
                assert entry.message is not None
                scan.add_returned(position, entry.message)
            elif is_paged_out(scan.subqueue, position):
                self._read_returned(scan, position)
                break
            self.returned.pop()
            work += 1
        return work

    def _read_returned(self, scan: TenantScan, position: int) -> None:
        segments = scan.subqueue.open_segment_list()
        if not segments.is_loading:
            others = [at for each, at in self.returned[-_RETURNED_PER_READ:-1] if each is scan]
            bytes_max = self._backlog.resources.limits.read_ahead_bytes
            segments.load_only([position, *sorted(others)], bytes_max)
