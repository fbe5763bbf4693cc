"""Enqueues messages from a queue's history again. The history keeps them."""

from contextlib import closing
from dataclasses import replace

from leveret.broker.errors import RefusalError, not_found, precondition_failed
from leveret.broker.events.event import CHANGE, Event
from leveret.broker.inspection.search.history_scan import history_damage
from leveret.broker.inspection.search.original_order import OriginalOrder
from leveret.broker.inspection.search.scans import Match
from leveret.broker.inspection.search.where import OUTCOMES, Where
from leveret.broker.inspection.transfer import Transfer, resolve_move
from leveret.broker.queue.due_times import DueTime
from leveret.broker.queue.features.history import History
from leveret.broker.queue.local.local_queue import feature_of
from leveret.broker.session.client import Client
from leveret.message.lookup import with_header
from leveret.message.table import encode_value, short_string

_REPLAYED_FROM = short_string("x-replayed-from")


class Replay(Transfer):
    """Enqueues the matches in their original order, in `destination` or else in their own queue.

    It leaves out the first `skip`, so that it can go on where an earlier replay has stopped.
    `moved` counts the messages. Call `count_matches`, and then `start`.
    """

    def __init__(
        self, client: Client, source: str, destination: str | None, where: Where, skip: int = 0
    ) -> None:
        queue, target = resolve_move(client, source, destination, is_copy=True)
        self.target = target or queue
        super().__init__(client, queue, self.target, None)
        if queue.options.history is None:
            raise precondition_failed(
                f"{queue.description()} keeps no history;"
                " give it 'x-history', or the policy key 'history'"
            )
        if where.states.isdisjoint(OUTCOMES):
            raise precondition_failed(
                f"only a message that has left can be replayed: one that is {', '.join(OUTCOMES)}"
            ).at("where.state")
        self._where, self._skip = where, skip
        self.matches = OriginalOrder(queue, replace(where, states=where.states & {*OUTCOMES}))

    async def count_matches(self) -> int:
        """Return how many messages there are to replay."""
        await self.matches.count_matches()
        return max(self.matches.count - self._skip, 0)

    def start(self, count: int) -> None:
        self.done = self._context.scheduler.spawn(self._run(count))

    async def _run(self, wanted: int) -> None:
        history = feature_of(self._source, History)
        if history is not None:
            history.count_replays(1)
        try:
            with closing(self.matches):
                await self._send_all(wanted)
        except RefusalError as refusal:
            self.problem = refusal
        finally:
            if history is not None:
                history.count_replays(-1)
        await self._await_confirms()
        if self.problem is None and self.moved < wanted:
            self.problem = not_found("the rest have left the history, or a queue has gone")
        if self.problem is None and (damage := history_damage(self._source)):
            self.problem = precondition_failed(damage)
        if self.moved:
            details = {"destination": self.target.name, "where": self._where.summary()}
            place, actor = (self._vhost.name, self._source.name), self._client.actor
            event = Event("messages.replayed", actor, *place, CHANGE, {**details}, self.moved)
            self._context.events.emit(event)

    async def _send_all(self, wanted: int) -> None:
        skip = self._skip
        while self._wants_more(wanted) and (matches := await self.matches.next_window()):
            for match in matches[skip:]:
                while (room := self._wait_for_room()) is not None:
                    await room.wait()
                if not self._wants_more(wanted) or self.target.deleted:
                    return
                self._replay(match)
                await self._pace()
            skip = max(skip - len(matches), 0)

    def _replay(self, match: Match) -> None:
        """Send one message. One that has left while it was delayed keeps its due time."""
        message = with_header(match.message, _REPLAYED_FROM, encode_value(self._source.name))
        message.scan()
        due = None if match.was_due_ms is None else DueTime(match.was_due_ms, is_wall_clock=True)
        if (plan := self._plan(message)) is not None:
            self._send(plan, None, due)
