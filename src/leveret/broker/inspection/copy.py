"""Copies messages of a queue or a stream to another, and leaves the originals as they are."""

from dataclasses import replace
from functools import partial

from leveret.broker.errors import RefusalError
from leveret.broker.events.event import CHANGE, Event
from leveret.broker.inspection.search.queue_search import visit_matches
from leveret.broker.inspection.search.scans import Match
from leveret.broker.inspection.search.where import OUTCOMES, Where
from leveret.broker.inspection.taking import can_take, due_time_of, narrow_to_waiting
from leveret.broker.inspection.transfer import Transfer, origin_of, resolve_move
from leveret.broker.queue.queue import Queue
from leveret.broker.session.client import Client
from leveret.broker.stream.messages import OFFSET_HEADER
from leveret.message.lookup import with_header
from leveret.runtime.scheduler import NEVER


def narrow_to_present(where: Where) -> Where:
    """Narrow a `Where` to the messages that have not left."""
    return replace(where, states=where.states.difference(OUTCOMES))


async def count_transferable(
    source: Queue, where: Where, origin: str | None, *, is_copy: bool
) -> int:
    """Return how many messages a move or a copy would try to send."""
    count = 0

    async def add(match: Match) -> bool:
        nonlocal count
        is_from_origin = origin is None or origin == origin_of(source, match.message)
        count += is_from_origin and (is_copy or can_take(match))
        return True

    await visit_matches(
        source, narrow_to_present(where) if is_copy else narrow_to_waiting(where), add
    )
    return count


class Copy(Transfer):
    """Copies up to `count` of the matching messages that are in the source now.

    `moved` counts the copies. The copy of a delayed message has the same due time.
    """

    def __init__(
        self,
        client: Client,
        source: str,
        destination: str | None,
        count: int | None,
        origin: str | None,
        where: Where,
    ) -> None:
        super().__init__(client, *resolve_move(client, source, destination, is_copy=True), origin)
        self.done = self._context.scheduler.spawn(
            self._run(NEVER if count is None else count, where)
        )

    async def _run(self, wanted: int, where: Where) -> None:
        try:
            await visit_matches(self._source, narrow_to_present(where), partial(self._copy, wanted))
        except RefusalError as refusal:
            self.problem = refusal
        await self._await_confirms()
        if self.moved:
            destination = None if self._destination is None else self._destination.name
            details: dict[str, object] = {"destination": destination, "where": where.summary()}
            place = self._vhost.name, self._source.name
            actor = self._client.actor
            event = Event("messages.copied", actor, *place, CHANGE, details, self.moved)
            self._context.events.emit(event)

    async def _copy(self, wanted: int, match: Match) -> bool:
        while (room := self._wait_for_room()) is not None:
            await room.wait()
        if not self._wants_more(wanted):
            return False
        message = match.message
        if self._source.stream is not None:
            message = with_header(message, OFFSET_HEADER, b"")
        due = due_time_of(match)
        if (plan := self._plan(message, is_delayed=due is not None)) is not None:
            self._send(plan, None, due)
        await self._pace()
        return self._wants_more(wanted)
