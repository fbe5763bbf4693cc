"""Searches all the parts of one queue of this node, and changes nothing.

The parts come in the order in which messages pass through them. So a message that comes due or
leaves during a search may be found twice, but is not missed.
"""

from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

from leveret.broker.errors import RefusalError, not_found
from leveret.broker.inspection.bodies import file_contains
from leveret.broker.inspection.search.handles import HISTORY_PART, STREAM_PART
from leveret.broker.inspection.search.history_scan import HistoryScan, history_of
from leveret.broker.inspection.search.scans import (
    Match,
    Scan,
    StreamScan,
    SubqueueScan,
    waiting_state,
)
from leveret.broker.inspection.search.where import OUTCOMES, READY, UNACKED, Where
from leveret.broker.queue.queue import Queue
from leveret.runtime.future import next_turn
from leveret.runtime.scheduler import NEVER
from leveret.storage.subqueue_keys import (
    DELAYED_SUBQUEUES,
    FIRST_DUE_RETRY_SUBQUEUE,
    METADATA_SUBQUEUES,
    OUTBOX_SUBQUEUE,
    is_deliverable,
    is_due_retry,
)

_WORK_PER_TURN = 256  # In messages.
_WORK_PER_STEP = 64

Place = tuple[int, int]  # A part's rank, and a position in it. A search goes through them in order.


class Part(NamedTuple):
    """A subqueue, a stream's log or a history that may have matches."""

    number: int  # As in a handle.
    end: int  # The position of its next message, or NEVER if only a scan can tell.
    open_scan: Callable[[Queue, Where, int, int], Scan]
    size: int = 1  # About how many messages it has. With 0, it has none.


def parts_of(queue: Queue, where: Where) -> list[Part]:
    """Return the parts that have messages in one of the wanted states."""
    if queue.stream is not None:
        return (
            [Part(STREAM_PART, NEVER, StreamScan, queue.ready())] if READY in where.states else []
        )
    parts = []
    for key, subqueue in queue.backlog.subqueues.items():
        wants_taken = UNACKED in where.states and subqueue.is_deliverable and queue.unacked
        is_wanted = wants_taken or waiting_state(queue, subqueue) in where.states
        if is_wanted and key not in METADATA_SUBQUEUES:
            size = 0 if subqueue.is_empty() else max(subqueue.ready, 1)
            parts.append(Part(key, subqueue.next_position, partial(SubqueueScan, subqueue), size))
    if not where.states.isdisjoint(OUTCOMES) and (log := history_of(queue)) is not None:
        size = log.sealed_offset - log.start_offset
        parts.append(Part(HISTORY_PART, log.sealed_offset, partial(HistoryScan, log), size))
    return parts


def rank_of(queue: Queue, part: int) -> int:
    """Order the parts: delayed messages, those for consumers, outgoing ones, and the history.

    Those for consumers are in the order of delivery: by priority, with due retries first.
    """
    if part < OUTBOX_SUBQUEUE or is_due_retry(part):
        key = part - FIRST_DUE_RETRY_SUBQUEUE if is_due_retry(part) else part
        priority = queue.options.priorities().priority_of(key)
        return 1 << 61 | (OUTBOX_SUBQUEUE - priority) << 1 | (key == part)
    stage = 0 if part in DELAYED_SUBQUEUES else 1 if is_deliverable(part) else 2
    return (3 if part >= STREAM_PART else stage) << 61 | part


def leader_changed(queue: Queue) -> RefusalError:
    return not_found(f"{queue.description()} has changed its leader").because("no_leader")


async def visit_matches(
    queue: Queue, where: Where, visit: Callable[[Match], Awaitable[bool]]
) -> None:
    """Call `visit` for each match that is in a queue now, for as long as it returns True."""
    search = QueueSearch(queue, where, only_present=True)
    try:
        while (matches := await search.step()) is not None:
            for match in matches:
                if not await visit(match):
                    return
    finally:
        search.close()


class QueueSearch:
    """Returns a queue's matches from a place on, a few at a time. It must be closed.

    With `only_present`, it leaves out the messages that arrive after it has been made.
    """

    def __init__(
        self, queue: Queue, where: Where, start: Place = (0, 0), *, only_present: bool = False
    ) -> None:
        queue.require_undamaged()
        self._queue, self._where, self._backend = queue, where, queue.backend
        self._ranges = deque(
            (part, first, min(end, part.end) if only_present else end)
            for part in sorted(parts_of(queue, where), key=lambda part: rank_of(queue, part.number))
            for first, end in self._ranges_in(part.number, start)
        )
        self._scan: Scan | None = None
        self._retained: list[Match] = []
        self._work = 0  # Since it last gave way to others.
        self.place = start  # Every message before it has been looked at.
        self.scanned = 0

    async def step(self) -> list[Match] | None:
        """Return the next matches, which may be none, or None at the end.

        Their body files last until the next call. Damage and a change of leader raise a refusal.
        """
        self._release_bodies()
        if self._work >= _WORK_PER_TURN:
            self._work = 0
            await next_turn()
        while self._ranges and not self._queue.deleted:
            self._require_searchable()
            part, first, end = self._ranges[0]
            scan = self._scan = self._scan or part.open_scan(self._queue, self._where, first, end)
            scanned_before = scan.scanned
            found = await scan.step()
            if found is not None:
                self.place = rank_of(self._queue, part.number), scan.position
                self.scanned += scan.scanned - scanned_before
                self._work += _WORK_PER_STEP + scan.scanned - scanned_before
                return await self._confirmed(found)
            self.close()
            self._ranges.popleft()
        return None

    def close(self) -> None:
        self._release_bodies()
        if self._scan is not None:
            self._scan.close()
            self._scan = None

    def _ranges_in(self, part: int, start: Place) -> list[tuple[int, int]]:
        rank = rank_of(self._queue, part)
        if rank < start[0]:
            return []
        first, handles = start[1] if rank == start[0] else 0, self._where.handles
        if handles is None:
            return [(first, NEVER)]
        positions = {each.position for each in handles if each[:2] == (self._queue.id, part)}
        return [
            (position, position + 1) for position in sorted(positions) if first <= position < NEVER
        ]

    def _require_searchable(self) -> None:
        queue = self._queue
        queue.require_undamaged()
        if queue.backend is not self._backend or queue.vhost.context.stopping:
            raise leader_changed(queue)

    async def _confirmed(self, found: list[Match]) -> list[Match]:
        """Return the matches that also meet the conditions which a scan does not apply."""
        queue, where = self._queue, self._where
        matches = []
        for match in found:
            file = match.message.file
            if (
                match.state in where.states
                and where.covers(match.left_ms or match.arrived_ms, match.arrival_slack_ms)
                and (where.handles is None or match.handle(queue) in where.handles)
                and (file is None or file.references)
            ):
                matches.append(match)
                if file is not None:
                    queue.vhost.context.bodies.retain(file)
                    self._retained.append(match)
        if not (self._retained and where.matcher.body):
            return matches
        return [
            match
            for match in matches
            if match.message.file is None
            or await file_contains(match.message.file, queue, where.matcher.body)
        ]

    def _release_bodies(self) -> None:
        retained, self._retained = self._retained, []
        for match in retained:
            assert match.message.file is not None
            self._queue.vhost.context.bodies.release(match.message.file)
