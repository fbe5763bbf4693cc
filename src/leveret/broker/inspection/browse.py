"""Lists a queue's ready or delayed messages in the order of delivery, without taking any."""

from dataclasses import dataclass
from functools import partial

from leveret.broker.errors import precondition_failed
from leveret.broker.inspection.bodies import read_start
from leveret.broker.inspection.search.handles import STREAM_PART, Handle, handle_of
from leveret.broker.queue.features.delays import Delays
from leveret.broker.queue.local.local_queue import feature_of, local_queue
from leveret.broker.queue.local.order import PriorityOrder
from leveret.broker.queue.local.parking_queue import ParkingQueue
from leveret.broker.queue.parking import parked_at
from leveret.broker.queue.queue import Queue
from leveret.broker.stream.start import FIRST, Start
from leveret.message.message import Message
from leveret.runtime.future import next_turn
from leveret.runtime.scheduler import NEVER
from leveret.storage.entry import QueueEntry
from leveret.storage.errors import DamageError
from leveret.storage.queue.delay_queue import due_time_ms
from leveret.storage.queue.scan import find_soonest
from leveret.storage.queue.seek import is_in_segment, preview_first, preview_ranges
from leveret.storage.queue.subqueue import Subqueue

COUNT_MAX = 10_000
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
    handle: Handle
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
        if count > COUNT_MAX:
            raise precondition_failed(f"{COUNT_MAX} messages can be browsed at a time")
        if offset + count > COUNT_MAX and (delayed or _is_merged_by_age(queue)):
            raise precondition_failed(
                f"only the first {COUNT_MAX} of these messages can be browsed in order;"
                " a search lists them all"
            )
        queue.require_undamaged()
        self._queue = queue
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
            handle = handle_of(self._queue, STREAM_PART, offset, message)
            self.found.append(
                BrowsedMessage(shown, message.size(), False, 0, None, handle, offset, ms)
            )
        return len(self.found) < count and self._bytes < BYTES_MAX and self.damage is None

    async def _run(self, offset: int, count: int, delayed: bool) -> None:
        queue, local = self._queue, local_queue(self._queue)
        subqueues = _with_ready(queue)
        entries: list[QueueEntry] = []
        if delayed:
            delays = feature_of(queue, Delays)
            for subqueue in [] if delays is None else delays.subqueues:
                soonest: list[QueueEntry] = []
                await find_soonest(subqueue, offset + count, soonest)
                entries += soonest
            entries = sorted(entries, key=due_time_ms)[offset : offset + count]
        elif _is_merged_by_age(queue):
            entries = (await self._oldest_parked(subqueues, offset + count))[offset:]
        elif local is not None and isinstance(local.order, PriorityOrder):
            entries = preview_ranges(local.order.ranges(), offset, count)
        else:
            entries = preview_ranges([(each, 0, NEVER) for each in subqueues], offset, count)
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
            shown.body = await read_start(message.file, self._queue, self._body_bytes_max)
            self.damage = self.damage or self._queue.backlog.damage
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
                handle=handle_of(self._queue, entry.subqueue.key, entry.position, message),
            )
        )


def _with_ready(queue: Queue) -> list[Subqueue]:
    return [each for each in queue.backlog.subqueues.values() if each.ready and each.is_deliverable]


def _is_merged_by_age(queue: Queue) -> bool:
    return isinstance(queue.backend, ParkingQueue) and len(_with_ready(queue)) > 1
