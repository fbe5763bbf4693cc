"""Lists a queue's ready or delayed messages in the order of delivery, without taking any."""

from dataclasses import dataclass
from functools import partial

from leveret.broker.errors import precondition_failed
from leveret.broker.inspection.bodies import BodyChunks
from leveret.broker.queue.features.delays import Delays
from leveret.broker.queue.local.local_queue import feature_of, local_queue
from leveret.broker.queue.local.order import PriorityOrder
from leveret.broker.queue.local.parking_queue import ParkingQueue
from leveret.broker.queue.parking import parked_at
from leveret.broker.queue.queue import Queue
from leveret.broker.stream.start import FIRST, Start
from leveret.message.message import BodyFile, Message
from leveret.runtime.future import next_turn
from leveret.runtime.scheduler import NEVER
from leveret.storage.entry import QueueEntry
from leveret.storage.errors import DamageError
from leveret.storage.queue.delay_queue import due_time_ms
from leveret.storage.queue.scan import find_soonest
from leveret.storage.queue.seek import is_in_segment, preview_first
from leveret.storage.queue.subqueue import Subqueue

DEPTH_MAX = 10_000
BYTES_MAX = 32 << 20

_FETCH_BYTES = 1 << 20
_ENTRIES_PER_STEP = 512


@dataclass(slots=True)
class BrowsedMessage:
    """A copy of a message, and its state in the queue."""

    message: Message  # Its body is in memory, and may be truncated.
    size: int  # The size of the whole body.
    redelivered: bool
    deliveries: int
    deadline_ms: int | None  # Wall-clock time at which it expires or, if delayed, is due.
    offset: int | None = None  # These two are set for a stream.
    written_ms: int | None = None


class Browse:
    """Starts a listing. When `done` resolves, `found` has the messages, or `damage` says why not.

    The listing ends early at `BYTES_MAX`. A message that is consumed meanwhile is left out.
    """

    def __init__(
        self,
        queue: Queue,
        offset: int,
        count: int,
        body_bytes_max: int,
        delayed: bool = False,
        start: Start | None = None,
    ) -> None:
        """Skip `offset` messages: from the head, or in a stream from `start` if that is given."""
        if offset + count > DEPTH_MAX:
            raise precondition_failed(f"only the first {DEPTH_MAX} messages can be browsed")
        queue.require_undamaged()
        self._queue, self._context = queue, queue.vhost.context
        self._wall_clock = queue.scheduler.wall_clock
        self._body_bytes_max = min(body_bytes_max, BYTES_MAX)
        self._bytes = 0
        self.found: list[BrowsedMessage] = []
        self.damage: DamageError | None = None
        if queue.stream is None or delayed or not count:
            listing = self._run(offset, count, delayed)
        else:
            from leveret.broker.inspection.stream_browse import visit_messages

            add = partial(self._add_from_stream, count)
            listing = visit_messages(queue, start or Start(FIRST), offset, add)
        self.done = queue.scheduler.spawn(listing)

    async def _add_from_stream(self, count: int, message: Message, offset: int, ms: int) -> bool:
        shown = await self._copy(message)
        if shown is not None:
            self.found.append(BrowsedMessage(shown, message.size(), False, 0, None, offset, ms))
        return len(self.found) < count and self._bytes < BYTES_MAX and self.damage is None

    async def _run(self, offset: int, count: int, delayed: bool) -> None:
        queue, local = self._queue, local_queue(self._queue)
        subqueues = [
            subqueue
            for subqueue in queue.backlog.subqueues.values()
            if subqueue.ready and subqueue.is_deliverable
        ]
        entries: list[QueueEntry] = []
        if delayed:
            delays = feature_of(queue, Delays)
            for subqueue in [] if delays is None else delays.subqueues:
                soonest: list[QueueEntry] = []
                await find_soonest(subqueue, offset + count, soonest)
                entries += soonest
            entries.sort(key=due_time_ms)
        elif isinstance(queue.backend, ParkingQueue):
            entries = await self._oldest_parked(subqueues, offset + count)
        elif local is not None and isinstance(local.order, PriorityOrder):
            entries = local.order.preview(offset + count)
        elif local is not None:
            entries = preview_first(local.main_subqueue, offset + count)
        entries = entries[offset : offset + count]
        for index, entry in enumerate(entries):
            await self._fetch(entries, index)
            if self.damage is not None or self._bytes >= BYTES_MAX:
                return
            if entry.message is not None:
                await self._add_result(entry, entry.message)
                entry.message = None

    async def _oldest_parked(self, subqueues: list[Subqueue], depth: int) -> list[QueueEntry]:
        """Return the first entries of a parking queue, which serves its subqueues by age."""
        aged: list[tuple[int, QueueEntry]] = []
        for subqueue in subqueues:
            entries = preview_first(subqueue, depth)
            for index, entry in enumerate(entries):
                await self._fetch(entries, index)
                if entry.message is not None:
                    age = parked_at(entry.message)
                    if len(aged) >= depth and age > aged[depth - 1][0]:
                        break
                    aged.append((age, entry))
                    if is_in_segment(entry):
                        entry.message = None
                if (index + 1) % _ENTRIES_PER_STEP == 0:
                    await next_turn()
            aged = sorted(aged, key=lambda pair: pair[0])[:depth]
            await next_turn()
        return [entry for _, entry in aged]

    async def _fetch(self, entries: list[QueueEntry], index: int) -> None:
        """Load one entry's message from disk, along with some of those that follow it."""
        entry = entries[index]
        while entry.message is None and is_in_segment(entry) and self.damage is None:
            wanted, size = [], 0
            for other in entries[index : index + _ENTRIES_PER_STEP]:
                if other.message is None and is_in_segment(other) and size < _FETCH_BYTES:
                    wanted.append(other)
                    size += other.size
            await self._queue.backlog.fetch(wanted)
            self.damage = self._queue.backlog.damage

    async def _copy(self, message: Message) -> Message | None:
        """Return a copy with the start of its body in memory, or None if the body has gone."""
        shown = message.copy_with(message.address, message.properties)
        shown.file, shown.body = None, message.body[: self._body_bytes_max]
        if message.file is not None:
            if not message.file.references:
                return None
            shown.body = await self._read_file(message.file)
        self._bytes += shown.memory_bytes()
        return shown

    async def _add_result(self, entry: QueueEntry, message: Message) -> None:
        shown = await self._copy(message)
        if shown is None:
            return
        ahead_ms = self._wall_clock.ahead_ms
        self.found.append(
            BrowsedMessage(
                shown,
                size=message.size(),
                redelivered=entry.position < entry.subqueue.delivered_until or entry.deliveries > 0,
                deliveries=entry.delivery_count(),
                deadline_ms=None if entry.deadline_ms == NEVER else due_time_ms(entry) + ahead_ms,
            )
        )

    async def _read_file(self, file: BodyFile) -> bytes:
        bodies = self._context.bodies
        chunks, body = BodyChunks(file, self._queue), bytearray()
        bodies.retain(file)
        while chunks.has_more() and len(body) < self._body_bytes_max:
            await chunks.read().wait()
            body += chunks.chunk
        self.damage = self.damage or chunks.damage
        bodies.release(file)
        del body[self._body_bytes_max :]
        return bytes(body)
