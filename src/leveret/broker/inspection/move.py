"""Moves messages from one queue to another, or back to where they came from.

Each message is enqueued and removed within one journal batch, so no crash loses or duplicates it.
That cannot be done for a target on another node, or if either queue is replicated. Then the message
stays in its source until the target has committed it, and a crash or a change of leader may
duplicate it.
"""

from functools import partial

from leveret.broker.errors import RefusalError, precondition_failed
from leveret.broker.inspection.search.queue_search import leader_changed, visit_matches
from leveret.broker.inspection.search.scans import Match
from leveret.broker.inspection.search.where import Where
from leveret.broker.inspection.taking import (
    can_take,
    due_time_of,
    narrow_to_waiting,
    put_back,
    take_match,
)
from leveret.broker.inspection.transfer import PER_TURN, SKIPPED_MAX, Transfer, resolve_move
from leveret.broker.queue.local.local_queue import local_queue
from leveret.broker.queue.queue_events import emit_for_queue
from leveret.broker.queue.redelivery import is_redelivery
from leveret.broker.session.client import Client
from leveret.runtime.future import Future, next_turn
from leveret.runtime.scheduler import NEVER
from leveret.storage.entry import QueueEntry
from leveret.storage.history import record
from leveret.storage.subqueue_keys import is_deliverable


class Move(Transfer):
    """Moves up to `count` messages: those that match `where`, or else ready ones from the head.

    Only those that are in the queue now can move, and the ones that cannot keep their place. A
    delayed message keeps its due time.
    """

    def __init__(
        self,
        client: Client,
        source: str,
        destination: str | None,
        count: int | None = None,
        origin: str | None = None,
        where: Where | None = None,
    ) -> None:
        super().__init__(client, *resolve_move(client, source, destination), origin)
        local = local_queue(self._source)
        if local is None:
            raise leader_changed(self._source)
        self._vacated = self._source
        self._local, self._leader_changes = local, local.main_subqueue.leader_changes
        self._skipped: list[QueueEntry] = []  # Held until the end, so that none is seen twice.
        self._undelivered: set[QueueEntry] = set()  # The taken entries that no client has had.
        self._ended = Future()
        local.active_moves.append(self._ended)
        self.done = self._context.scheduler.spawn(
            self._run(NEVER if count is None else count, where)
        )

    async def _run(self, wanted: int, where: Where | None) -> None:
        context, source = self._context, self._source
        try:
            if where is None:
                await self._move_from_head(wanted)
            else:
                await visit_matches(
                    source, narrow_to_waiting(where), partial(self._move_match, wanted)
                )
        except RefusalError as refusal:
            self.problem = refusal
        await self._await_confirms()
        await self._put_back_skipped()
        await self._local.until_removed()
        self._local.active_moves.remove(self._ended)
        if self.moved:
            destination = None if self._destination is None else self._destination.name
            details: dict[str, object] = {"destination": destination}
            if where is not None:
                details["where"] = where.summary()
            emit_for_queue("messages.moved", self._client.actor, source, self.moved, details)
        self._ended.resolve()
        committed = source.backlog.committed()
        await context.store.journal.committed().join(committed).wait()
        if committed.error is not None or self._has_lost_leadership():
            self.problem = leader_changed(source)

    async def _move_from_head(self, wanted: int) -> None:
        unseen = self._source.ready()
        while unseen and self._wants_more(wanted) and not self._has_lost_leadership():
            if self.skipped >= SKIPPED_MAX:
                raise precondition_failed(f"{SKIPPED_MAX} messages could not be moved")
            entry = self._wait_for_room() or self._local.take()
            if isinstance(entry, Future):
                await entry.wait()
            elif entry is not None:
                assert entry.message is not None
                self._note_flag(entry)
                if (plan := self._plan(entry.message)) is None:
                    entry.subqueue.release_message(entry)
                    self._skipped.append(entry)
                else:
                    self._send(plan, entry)
                unseen -= 1
                await self._pace()
            elif self._unconfirmed:
                await self._await_confirms()  # Their groups may have more behind them.
            else:
                break

    async def _move_match(self, wanted: int, match: Match) -> bool:
        preview = match.preview
        if preview is not None and preview.position >= preview.subqueue.committed_until:
            await self._local.backlog.committed().wait()
        while (room := self._wait_for_room()) is not None:
            await room.wait()
        if not self._wants_more(wanted) or self._has_lost_leadership():
            return False
        due = due_time_of(match)
        plan = self._plan(match.message, is_delayed=due is not None) if can_take(match) else None
        if plan is not None and (entry := take_match(self._local, match)) is not None:
            self._note_flag(entry)
            self._send(plan, entry, due)
        await self._pace()
        await self._put_back_skipped()
        return self._wants_more(wanted)

    def _note_flag(self, entry: QueueEntry) -> None:
        undelivered = self._source.consumers.undelivered
        # For a message beyond `delivered_until`, `undelivered` would forget those before it.
        may_be_flagged = entry.position < entry.subqueue.delivered_until
        is_ready = is_deliverable(entry.subqueue.key)
        if is_ready and not is_redelivery(entry, undelivered if may_be_flagged else None):
            self._undelivered.add(entry)

    def _on_accepted(self, entry: QueueEntry | None) -> None:
        assert entry is not None
        self._undelivered.discard(entry)
        if not self._has_lost_leadership():
            self._local.remove_as(entry, record.MOVED)
        self.moved += 1

    def _on_refused(self, entry: QueueEntry | None) -> None:
        assert entry is not None
        self._skipped.append(entry)

    async def _put_back_skipped(self) -> None:
        skipped, self._skipped = self._skipped, []
        for number, entry in enumerate(skipped, 1):
            if not self._has_lost_leadership():
                if entry in self._undelivered:  # Consumers may have had later ones meanwhile.
                    self._source.consumers.mark_undelivered(entry)
                put_back(self._local, entry)
            if number % (16 * PER_TURN) == 0:
                await next_turn()

    def _has_lost_leadership(self) -> bool:
        return (
            self._source.backlog is not self._local.backlog
            or self._local.main_subqueue.leader_changes != self._leader_changes
        )
