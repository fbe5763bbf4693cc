"""Removes the messages that match a `Where` from a queue, or releases the delayed ones early."""

from abc import ABC, abstractmethod
from dataclasses import replace

from leveret.broker.discards import CANCELLED, REMOVED
from leveret.broker.errors import RefusalError, precondition_failed
from leveret.broker.events.actor import BROKER, Actor
from leveret.broker.events.event import CHANGE, Event
from leveret.broker.inspection.search.queue_search import leader_changed, visit_matches
from leveret.broker.inspection.search.scans import Match
from leveret.broker.inspection.search.where import DELAYED, Where, parse_where
from leveret.broker.inspection.taking import can_take, narrow_to_waiting, take_match
from leveret.broker.queue.leadership import barrier, lagging_commit
from leveret.broker.queue.local.local_queue import local_queue
from leveret.broker.queue.queue import Queue
from leveret.broker.queue.queue_events import emit_for_queue
from leveret.runtime.future import Future
from leveret.storage.entry import QueueEntry
from leveret.storage.history import record

_RELEASE_WAIT_MS = 10_000
_RELEASE_RETRY_MS = 10


class MatchAction(ABC):
    """Takes up to `count_max` matching messages out of their place, and acts on each.

    `matched` counts all that it could take, so a `count_max` of 0 makes a dry run. When `done`
    resolves, the change is durable, unless `problem` is a change of leader.
    """

    def __init__(
        self, queue: Queue, where: Where, count_max: int | None = None, actor: Actor = BROKER
    ) -> None:
        queue.require_undamaged()
        if queue.stream is not None:
            raise precondition_failed(
                f"{queue.description()} is a stream, whose messages cannot be taken out"
            )
        local = local_queue(queue)
        if local is None:
            raise leader_changed(queue)
        self._queue, self._local, self._where = queue, local, where
        self._count_max, self._actor = count_max, actor
        self.matched = 0
        self.taken = 0
        self.problem: RefusalError | None = None
        self.done = queue.scheduler.spawn(self._run())

    @abstractmethod
    def _act(self, entry: QueueEntry, match: Match) -> None: ...

    @abstractmethod
    def _emit(self) -> None: ...

    def _narrowed(self) -> Where:
        return narrow_to_waiting(self._where)

    def _wait_for_room(self) -> Future | None:
        return lagging_commit(self._local.backlog)

    async def _run(self) -> None:
        queue = self._queue
        try:
            await visit_matches(queue, self._narrowed(), self._visit)
        except RefusalError as refusal:
            self.problem = refusal
        if self.taken:
            self._emit()
        await self._local.until_removed()
        is_replaced = queue.backend is not self._local and not queue.deleted
        committed = barrier(queue.backlog)
        await committed.wait()
        if is_replaced or committed.error is not None:
            self.problem = leader_changed(queue)

    async def _visit(self, match: Match) -> bool:
        self.matched += can_take(match)
        if self._count_max is not None and self.taken >= self._count_max:
            return not self._count_max
        while (room := self._wait_for_room()) is not None and not room.done:
            await room.wait()
        if (entry := take_match(self._local, match)) is not None:
            self._act(entry, match)
            self.taken += 1
        return True


class Removal(MatchAction):
    """Discards ready, delayed and parked messages, without dead-lettering them."""

    def _act(self, entry: QueueEntry, match: Match) -> None:
        self._local.remove_as(entry, record.PURGED)
        self._queue.discards().count(CANCELLED if match.state == DELAYED else REMOVED)

    def _emit(self) -> None:
        details: dict[str, object] = {"where": self._where.summary()}
        emit_for_queue("messages.removed", self._actor, self._queue, self.taken, details)


class Release(MatchAction):
    """Makes delayed messages due at once. Those of a delayed exchange are routed."""

    _blocked_since_ms: int | None = None

    def _narrowed(self) -> Where:
        return replace(narrow_to_waiting(self._where), states=self._where.states & {DELAYED})

    def _wait_for_room(self) -> Future | None:
        local, scheduler = self._local, self._queue.scheduler
        flow_control = local.broker.flow_control
        if flow_control.alarm is not None:
            raise precondition_failed(f"the broker is {flow_control.alarm}").because("alarm")
        if flow_control.blocks_publishers():
            return flow_control.next_change()
        if self._queue.backend is not local or (
            local.can_release_due() and local.can_dead_letter()
        ):
            self._blocked_since_ms = None
            return super()._wait_for_room()
        self._blocked_since_ms = self._blocked_since_ms or scheduler.now_ms
        if scheduler.now_ms > self._blocked_since_ms + _RELEASE_WAIT_MS:
            raise precondition_failed(f"{local.description()} cannot pass its messages on")
        return scheduler.sleep(_RELEASE_RETRY_MS)

    def _act(self, entry: QueueEntry, match: Match) -> None:
        match.message.scan()  # A message that was read back from disk has not been scanned.
        self._local.release_due(entry, match.message)

    def _emit(self) -> None:
        queue, details = self._queue, dict[str, object](where=self._where.summary())
        place = queue.vhost.name, (queue.delayed_exchange or queue).name
        event = Event("messages.released", self._actor, *place, CHANGE, details, self.taken)
        queue.vhost.context.events.emit(event)


class Cancellation(Removal):
    """Discards the delayed messages that have a message id."""

    def __init__(
        self, queue: Queue, message_id: str, count_max: int | None = None, actor: Actor = BROKER
    ) -> None:
        self._message_id = message_id
        where = parse_where({"message_id": message_id, "state": DELAYED}, 0)
        super().__init__(queue, where, count_max, actor)

    def _emit(self) -> None:
        details: dict[str, object] = {"message_id": self._message_id}
        emit_for_queue("messages.cancelled", self._actor, self._queue, self.taken, details)
