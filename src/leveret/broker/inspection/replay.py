"""Enqueues messages from a queue's history again. The history keeps them."""

from contextlib import closing
from dataclasses import replace

from leveret.broker.access.permissions import WRITE
from leveret.broker.errors import (
    RefusalError,
    ReplyCode,
    as_refusal,
    not_found,
    precondition_failed,
)
from leveret.broker.inspection.search.first_order import FirstOrder
from leveret.broker.inspection.search.scans import Match
from leveret.broker.inspection.search.where import OUTCOMES, Where
from leveret.broker.queue.due_times import DueTime
from leveret.broker.queue.publishing import TARGET_FULL, PublishOptions, PublishOutcome
from leveret.broker.queue.queue_events import emit_for_queue
from leveret.broker.session.client import Client
from leveret.broker.session.queue_operations import readable_queue
from leveret.message.lookup import with_header
from leveret.message.table import encode_value, short_string
from leveret.runtime.future import Future, next_turn

REPLAYED_FROM = short_string("x-replayed-from")

_WORK_PER_TURN = 512
_UNCONFIRMED_MAX = 4096


class Replay:
    """Enqueues the matches in their first order, in `destination` or else in their own queue.

    It passes de-duplication, and stops at a destination that is full. `problem` says why it has
    stopped early. A second replay that will `skip` as many as were `replayed` goes on from there.
    """

    def __init__(
        self, client: Client, source: str, where: Where, destination: str | None, skip: int = 0
    ) -> None:
        self._client, self._context = client, client.vhost.context
        self.source = readable_queue(client, source)
        client.require_permission(WRITE, "exchange", "")  # As for a publish straight to a queue.
        self.destination = self.source if destination is None else client.queue(destination)
        if self.source.options.history is None:
            raise precondition_failed(
                f"{self.source.description()} keeps no history; set 'x-history' or the policy key"
                " 'history'"
            )
        if where.states.isdisjoint(OUTCOMES):
            raise precondition_failed(
                f"only a message that has left can be replayed: its state is {', '.join(OUTCOMES)}"
            ).at("where.state")
        self._where, self._skip = where, skip
        self.matches = FirstOrder(self.source, replace(where, states=where.states & {*OUTCOMES}))
        self._mark = encode_value(self.source.name)
        self._unconfirmed: list[Future | None] = []  # The commit of each message that was sent.
        self.replayed = 0
        self.problem: RefusalError | None = None

    def wanted_count(self) -> int:
        """Return how many messages are to be replayed, once `matches` have been surveyed."""
        return max(self.matches.count - self._skip, 0)

    async def run(self) -> None:
        """Replay, and wait until that is durable."""
        with closing(self.matches):
            await self.matches.survey()
            try:
                await self._send_all()
            except RefusalError as refusal:
                self.problem = refusal
        await self._await_confirms()
        if self.problem is None and self.replayed < self.wanted_count():
            self.problem = not_found("some messages left the history before their turn")
        details = {"destination": self.destination.name, "where": self._where.summary()}
        emit_for_queue(
            "messages.replayed", self._client.actor, self.source, self.replayed, {**details}
        )

    async def _send_all(self) -> None:
        outcome, skip, work = PublishOutcome(), self._skip, 0
        while matches := await self.matches.next_window():
            for match in matches[skip:]:
                if work >= _WORK_PER_TURN or outcome.pause is not None or not work:
                    await self._wait_for_room(outcome)
                    work = 0
                    if self.problem is not None:
                        return
                work += 1 + (match.message.memory_bytes() >> 12)
                self._send(match, outcome)
            skip = max(skip - len(matches), 0)

    async def _wait_for_room(self, outcome: PublishOutcome) -> None:
        await (next_turn() if outcome.pause is None else outcome.pause.wait())
        if len(self._unconfirmed) >= _UNCONFIRMED_MAX:
            await self._await_confirms()
        flow_control = self._context.flow_control
        while flow_control.blocks_publishers() and flow_control.alarm is None:
            await flow_control.next_change().wait()
        if flow_control.alarm is not None:
            raise precondition_failed(f"the broker is {flow_control.alarm}").because("alarm")
        if self._context.stopping:
            raise not_found("the broker is stopping")
        readable_queue(self._client, self.source.name)  # The permission may have been withdrawn.

    def _send(self, match: Match, outcome: PublishOutcome) -> None:
        message = with_header(match.message, REPLAYED_FROM, self._mark)
        message.scan()
        options = PublishOptions(
            wants_commit=True, is_move=True, sender_keeps_copy=True, refuse_if_full=True
        )
        options.refuse_if_last_refused = bool(self._unconfirmed)
        if match.deadline_ms is not None and match.deadline_ms > self._context.scheduler.wall_ms():
            options.due = DueTime(match.deadline_ms, is_wall_clock=True)
        outcome.reset(1)
        obstacle = self.destination.try_publish(message, options, outcome)
        if obstacle == TARGET_FULL or outcome.refused:
            raise self._full()
        if obstacle is not None:
            raise not_found(f"{self.destination.description()} is down, or has been deleted")
        self._unconfirmed.append(outcome.commit)

    async def _await_confirms(self) -> None:
        commits, self._unconfirmed = self._unconfirmed, []
        for commit in commits:
            if commit is not None and not commit.done:
                await commit.wait()
            if commit is None or commit.error is None:
                self.replayed += 1
            elif self.problem is None:
                refusal = as_refusal(commit.error)
                is_full = refusal.code == ReplyCode.PRECONDITION_FAILED  # Others send no cause.
                self.problem = self._full() if is_full else refusal

    def _full(self) -> RefusalError:
        refusal = precondition_failed(f"{self.destination.description()} is full")
        return refusal.because("queue_full")
