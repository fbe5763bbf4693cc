"""Scans the history of a queue of this node."""

from leveret.broker.inspection.search.handles import HISTORY_PART
from leveret.broker.inspection.search.scans import Match, Scan
from leveret.broker.inspection.search.where import Where
from leveret.broker.queue.features.history import History
from leveret.broker.queue.local.history_matching import HistoryMatcher
from leveret.broker.queue.local.local_queue import feature_of
from leveret.broker.queue.queue import Queue
from leveret.message.message import Message
from leveret.message.table import split_table, value_in
from leveret.storage.history.reading import HistoryReader
from leveret.storage.history.record import HistoryCursor
from leveret.storage.stream.log import StreamLog

_WORK_PER_STEP = 4096
_WORK_PER_MATCH = 4


def history_of(queue: Queue) -> StreamLog | None:
    """Return a queue's history with all its records so far, if this node keeps one."""
    history = feature_of(queue, History)
    if history is None:
        return None
    history.writer.flush()
    return history.writer.log


def history_damage(queue: Queue) -> str | None:
    """Say why a scan of a queue's history has left some of it out, if one has."""
    log = history_of(queue)
    if log is None or log.damage is None:
        return None
    return f"the history of {queue.description()} is damaged: {log.damage}; see 'leveret check'"


class HistoryScan(Scan):
    """Goes through a history in the order in which its messages left. Positions are offsets."""

    def __init__(self, log: StreamLog, queue: Queue, where: Where, first: int, end: int) -> None:
        history_of(queue)  # It includes what has left since the search began.
        super().__init__(queue, where, first, min(end, log.sealed_offset))
        wall_ms, age_ms_max = queue.scheduler.wall_ms(), log.options.max_age_ms
        self._oldest_ms = max(where.since_ms or 0, wall_ms - (age_ms_max or wall_ms))
        self._reader = HistoryReader(log, first, self.end, self._oldest_ms)
        self._matcher = HistoryMatcher(where.matcher, where.states, queue.vhost.context.bodies)
        self._records: HistoryCursor | None = None
        self._consumers: dict[bytes, dict[str, str]] = {}  # Of this step's matches.

    async def step(self) -> list[Match] | None:
        matcher, wall_ms = self._matcher, self.queue.scheduler.wall_ms()
        found: list[Match] = []
        matcher.work, self._consumers = 0, {}
        if self.position >= self.end:
            return None
        while matcher.work < _WORK_PER_STEP and self.position < self.end:
            records = self._records or await self._next_chunk()
            if records is None:
                continue
            while (message := matcher.next_match(records, wall_ms, _WORK_PER_STEP)) is not None:
                matcher.work += _WORK_PER_MATCH
                if self.position <= records.offset < self.end:
                    found.append(self._match(records, message))
            self._move_to(records.offset + 1)
            self._records = records if records.offset + 1 < records.chunk.end_offset else None
        return found

    def close(self) -> None:
        self._reader.close()

    async def _next_chunk(self) -> HistoryCursor | None:
        """Return the next chunk's records, or pass them and return None if none can match."""
        chunk, until_ms = await self._reader.next(), self.where.until_ms
        if chunk is None or (until_ms is not None and chunk.timestamp_ms > until_ms):
            self.position = self.end
            return None
        self.position = max(self.position, chunk.first_offset)
        records = HistoryCursor(chunk)
        if self._matcher.may_match(records) and chunk.timestamp_ms >= self._oldest_ms:
            return records
        self._move_to(chunk.end_offset)
        return None

    def _move_to(self, offset: int) -> None:
        self.scanned += max(offset - self.position, 0)
        self.position = max(self.position, offset)

    def _match(self, records: HistoryCursor, message: Message) -> Match:
        return Match(
            message,
            records.outcome(),
            HISTORY_PART,
            records.offset,
            records.arrived_ms(),
            deliveries=records.deliveries(),
            was_due_ms=records.due_ms(),
            left_ms=records.chunk.timestamp_ms,
            consumer=self._consumer(records.consumer()),
            first_place=(records.subqueue_key(), records.position()),
        )

    def _consumer(self, table: bytes) -> dict[str, str] | None:
        if table and table not in self._consumers:
            fields = split_table(table)
            self._consumers[table] = {name: str(value_in(fields, name)) for name in fields}
        return self._consumers.get(table)
