"""A scan finds the matches in one part of a queue: a subqueue, a stream's log or a history."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

from leveret.broker.inspection.search.handles import STREAM_PART, Handle, handle_of
from leveret.broker.inspection.search.where import DELAYED, PARKED, READY, UNACKED, Where
from leveret.broker.queue.local.scanning import SubqueueScanner
from leveret.broker.queue.parking import PARKED_QUEUE
from leveret.broker.queue.queue import Queue
from leveret.broker.stream.chunk_reader import ChunkReader
from leveret.broker.stream.matching import match_records
from leveret.broker.stream.messages import MessageMaker
from leveret.broker.stream.records import Records
from leveret.broker.stream.seeking import Wakeup, require_intact
from leveret.broker.stream.start import FIRST, NEXT, TIMESTAMP, Start
from leveret.broker.stream.stream import stream_of
from leveret.message.message import Message
from leveret.runtime.scheduler import NEVER
from leveret.storage.entry import QueueEntry
from leveret.storage.queue.arrivals import UNKNOWN
from leveret.storage.queue.delay_queue import due_time_ms
from leveret.storage.queue.seek import is_live, is_ready
from leveret.storage.queue.subqueue import Subqueue
from leveret.storage.subqueue_keys import DELAYED_SUBQUEUES

_CHUNKS_PER_STEP = 128


@dataclass(slots=True)
class Match:
    """A message that a search has found, and its state at that moment. Times are times of day."""

    message: Message
    state: str
    part: int
    position: int
    arrived_ms: int | None
    arrival_slack_ms: int = 0  # It may have arrived so much later.
    deliveries: int = 0
    redelivered: bool = False
    deadline_ms: int | None = None  # When it expires or, if it is delayed, is due.
    preview: QueueEntry | None = None  # Set if it is in a subqueue.
    left_ms: int | None = None  # The rest are set if it is in a history.
    consumer: Mapping[str, str] | None = None
    first_place: tuple[int, int] = (0, 0)  # The subqueue and the position that it had.
    was_due_ms: int | None = None  # Set if it left while it was delayed.

    def handle(self, queue: Queue) -> Handle:
        return handle_of(queue, self.part, self.position, self.message)


class Scan(ABC):
    """Goes through the positions of one part from `position` up to `end`, in short steps.

    It applies the matcher. `QueueSearch` applies the rest of the `Where`.
    """

    def __init__(self, queue: Queue, where: Where, first: int, end: int) -> None:
        self.queue = queue
        self.where = where
        self.position = first  # Every message before it has been looked at.
        self.end = end  # This may be NEVER, for the end that the part has now.
        self.scanned = 0

    @abstractmethod
    async def step(self) -> list[Match] | None:
        """Return the matches among the next few messages, in order, or None at the end."""

    def close(self) -> None:
        return


def waiting_state(queue: Queue, subqueue: Subqueue) -> str:
    """Return the state of a subqueue's messages that no consumer has."""
    if subqueue.key in DELAYED_SUBQUEUES:
        return DELAYED
    # The other subqueues that consumers do not get hold dead letters for their targets.
    return READY if subqueue.is_deliverable and queue.name != PARKED_QUEUE else PARKED


class SubqueueScan(Scan):
    """Scans one subqueue of a local queue."""

    def __init__(
        self, subqueue: Subqueue, queue: Queue, where: Where, first: int, end: int
    ) -> None:
        super().__init__(queue, where, first, min(end, subqueue.next_position))
        self._subqueue, self._state = subqueue, waiting_state(queue, subqueue)
        self._scanner = SubqueueScanner(subqueue, where.matcher, first, self.end)

    async def step(self) -> list[Match] | None:
        scanner, subqueue = self._scanner, self._subqueue
        if scanner.is_finished():
            return None
        if (read := scanner.step()) is not None:
            await read.wait()
        self.position, self.scanned = scanner.position, scanner.scanned
        return [self._match(each) for each in scanner.found if is_live(subqueue, each.position)]

    def _match(self, preview: QueueEntry) -> Match:
        assert preview.message is not None
        subqueue, position = self._subqueue, preview.position
        ahead_ms = self.queue.scheduler.wall_clock.ahead_ms
        arrived_ms = subqueue.arrival_ms(position)
        latest_ms = subqueue.latest_arrival_ms(position, self.queue.scheduler.now_ms)
        is_taken = subqueue.is_deliverable and not is_ready(subqueue, position)
        was_delivered = position < subqueue.delivered_until or preview.deliveries > 0
        return Match(
            preview.message,
            UNACKED if is_taken else self._state,
            subqueue.key,
            position,
            arrived_ms=None if arrived_ms == UNKNOWN else arrived_ms + ahead_ms,
            arrival_slack_ms=latest_ms - arrived_ms,
            deliveries=preview.delivery_count(),
            redelivered=was_delivered and subqueue.is_deliverable and not is_taken,
            deadline_ms=None if preview.deadline_ms == NEVER else due_time_ms(preview) + ahead_ms,
            preview=preview,
        )


class StreamScan(Scan):
    """Scans a stream's log. Positions are offsets, and every message is ready."""

    def __init__(self, queue: Queue, where: Where, first: int, end: int) -> None:
        super().__init__(queue, where, first, end)
        self._wakeup, self._maker = Wakeup(), MessageMaker(queue.name)
        self._reader: ChunkReader | None = None
        self._records: Records | None = None

    async def step(self) -> list[Match] | None:
        """Go through several chunks if they are small, as those of a slow publisher are."""
        first, found = self.position, await self._scan_chunk()
        for _ in range(_CHUNKS_PER_STEP):
            if found != [] or self._records is not None or self.position > first + _CHUNKS_PER_STEP:
                break
            if (found := await self._scan_chunk()) is None:
                return []  # So that what this step has scanned is counted.
        return found

    async def _scan_chunk(self) -> list[Match] | None:
        reader = self._reader or await self._open()
        while self._records is None:
            if self.queue.deleted or max(self.position, reader.start_offset()) >= self.end:
                return None
            if (chunk := reader.next()) is not None:
                if self.where.until_ms is not None and chunk.timestamp_ms > self.where.until_ms:
                    self.end = self.position
                    return None
                self._records = Records(chunk, max(self.position, reader.start_offset()), None)
                break
            require_intact(self.queue, reader.error())
            if reader.next_offset() >= self.end:
                return None
            await self._wakeup.wait()
        records, found = self._records, list[tuple[int, Message]]()
        chunk, wall_ms = records.chunk, self.queue.scheduler.wall_ms()
        if not match_records(records, self._maker, self.where.matcher, wall_ms, found):
            self._records = None
        self.scanned += max(records.next_offset - max(self.position, chunk.first_offset), 0)
        self.position = max(self.position, records.next_offset)
        return [
            Match(message, READY, STREAM_PART, offset, chunk.timestamp_ms)
            for offset, message in found
            if offset < self.end
        ]

    async def _open(self) -> ChunkReader:
        stream, since_ms = stream_of(self.queue), self.where.since_ms
        assert stream is not None
        start = Start(FIRST) if since_ms is None else Start(TIMESTAMP, max(since_ms, 0))
        self.position = max(self.position, await stream.seek(start))
        self.end = min(self.end, await stream.seek(Start(NEXT)))
        self._reader = ChunkReader(stream, self.position, self._wakeup.wake, is_listed=False)
        return self._reader

    def close(self) -> None:
        if self._reader is not None:
            self._reader.close()
