"""Moves messages from one queue to another, or back to where they came from.

Each message is enqueued and removed within one journal batch, so no crash loses or duplicates it.
That cannot be done for a target on another node, or if either queue is replicated. Then the message
stays in its source until the target has committed it, and a crash or a change of leader may
duplicate it.
"""

from leveret.broker.access.permissions import WRITE
from leveret.broker.errors import (
    RefusalError,
    ReplyCode,
    as_refusal,
    not_found,
    precondition_failed,
)
from leveret.broker.queue.local.local_queue import local_queue
from leveret.broker.queue.parking import (
    PARKED_AT,
    PARKED_AT_LEAST_ONCE,
    PARKED_BY,
    PARKED_QUEUE,
    PARKED_REASON,
)
from leveret.broker.queue.publishing import TARGET_FULL, PublishOptions, PublishOutcome
from leveret.broker.queue.queue import Queue
from leveret.broker.queue.queue_events import emit_for_queue
from leveret.broker.queue.redelivery import is_redelivery
from leveret.broker.session.client import Client
from leveret.broker.session.queue_operations import readable_queue
from leveret.message.headers import last_death, without_headers
from leveret.message.message import Message
from leveret.message.properties import Properties
from leveret.message.table import value_in
from leveret.runtime.future import Future, next_turn
from leveret.storage.entry import QueueEntry

SKIPPED_MAX = 100_000

_PER_TURN = 256
_PARKING_HEADERS = [PARKED_REASON, PARKED_AT, PARKED_AT_LEAST_ONCE, PARKED_BY]


def resolve_move(
    client: Client, source: str, destination: str | None
) -> tuple[Queue, Queue | None]:
    """Return the source and the destination queue, if the client may move between them."""
    queue = readable_queue(client, source)
    queue.require_undamaged()
    if queue.stream is not None:
        raise precondition_failed(
            f"{queue.description()} is a stream, whose messages cannot be taken out;"
            " copy them with a shovel"
        )
    client.require_permission(WRITE, "exchange", "")  # As for a publish straight to a queue.
    return queue, None if destination is None else client.queue(destination)


def exchange_that_parked(queue: Queue, message: Message) -> str | None:
    """Return the delayed exchange that parked this message for want of a route, if one did."""
    if queue.name != PARKED_QUEUE:
        return None
    name = value_in(Properties(message.properties).headers(), PARKED_BY)
    return name if isinstance(name, str) else None


class Move:
    """Moves up to `count` of the messages that are ready now, from the head.

    With no `destination`, each goes to the queue in its newest `x-death`, or is routed again by
    the delayed exchange that parked it. With `origin`, only those of that queue or exchange move.
    Those that cannot move keep their place. A target that is full or down ends a move to a
    `destination`. When sending back, that target is skipped, and the others still get theirs.

    When `done` resolves, the move is durable. `problem` says what kept some messages from moving.
    """

    def __init__(
        self,
        client: Client,
        source: str,
        destination: str | None,
        count: int | None = None,
        origin: str | None = None,
    ) -> None:
        self._client = client
        self._vhost, self._context = client.vhost, client.vhost.context
        self._source, self._destination = resolve_move(client, source, destination)
        self._origin = origin
        local = local_queue(self._source)
        if local is None:
            raise self._leader_changed()
        self._local, self._leader_changes = local, local.main_subqueue.leader_changes
        self._skipped: list[QueueEntry] = []  # Held until the end, so that none is seen twice.
        self._unconfirmed: list[tuple[QueueEntry, list[Queue], Future]] = []
        self._awaited_targets: set[Queue] = set()  # Those of `_unconfirmed`.
        self._undelivered: set[QueueEntry] = set()  # The taken entries that no client has had.
        self.moved = 0
        self.skipped = 0
        self.problem: RefusalError | None = None
        self.blocked: dict[str, None] = {}  # The targets that were full or down.
        self._is_halted = False
        wanted = self._source.ready() if count is None else count
        self._ended = Future()
        local.active_moves.append(self._ended)
        self.done = self._context.scheduler.spawn(self._run(wanted))

    async def _run(self, wanted: int) -> None:
        context, source = self._context, self._source
        unseen, outcome = source.ready(), PublishOutcome()
        while unseen and self.moved + len(self._unconfirmed) < wanted and not self._is_halted:
            if source.deleted or context.stopping or self._has_lost_leadership():
                break
            try:
                entry = self._take_next()
                if isinstance(entry, QueueEntry):
                    self._move(entry, outcome)
            except RefusalError as refusal:
                self.problem = refusal
                break
            if isinstance(entry, Future):
                await entry.wait()
            elif entry is not None:
                unseen -= 1
                if outcome.pause is not None or unseen % _PER_TURN == 0:
                    await (next_turn() if outcome.pause is None else outcome.pause.wait())
                    await self._await_confirms()
            elif self._unconfirmed:
                await self._await_confirms()  # Their groups may have more behind them.
            else:
                break
        await self._await_confirms()
        await self._put_back_skipped()
        self._local.active_moves.remove(self._ended)
        if self.moved:
            destination = None if self._destination is None else self._destination.name
            details: dict[str, object] = {"destination": destination}
            emit_for_queue("messages.moved", self._client.actor, source, self.moved, details)
        self._ended.resolve()
        committed = source.backlog.committed()
        await context.store.journal.committed().join(committed).wait()
        if committed.error is not None or self._has_lost_leadership():
            self.problem = self._leader_changed()

    async def _put_back_skipped(self) -> None:
        for number, entry in enumerate(self._skipped, 1):
            if not self._has_lost_leadership():
                if entry in self._undelivered:  # Consumers may have had later ones meanwhile.
                    self._source.consumers.mark_undelivered(entry)
                self._source.put_back(entry)
            if number % (16 * _PER_TURN) == 0:
                await next_turn()

    def _has_lost_leadership(self) -> bool:
        return (
            self._source.backlog is not self._local.backlog
            or self._local.main_subqueue.leader_changes != self._leader_changes
        )

    def _leader_changed(self) -> RefusalError:
        refusal = not_found(f"{self._source.description()} has changed its leader")
        return refusal.because("no_leader")

    async def _await_confirms(self) -> None:
        sent, self._unconfirmed = self._unconfirmed, []
        self._awaited_targets.clear()
        for entry, targets, answer in sent:
            await answer.wait()
            if answer.error is None:
                self._on_moved(entry)
            else:
                refusal = as_refusal(answer.error)
                if refusal.code == ReplyCode.PRECONDITION_FAILED:  # Other nodes send no cause.
                    refusal = refusal.with_detail(refusal.detail).because("queue_full")
                self._skip_blocked(entry, targets, refusal)

    def _on_moved(self, entry: QueueEntry) -> None:
        self._undelivered.discard(entry)
        if not self._has_lost_leadership():
            self._source.remove(entry)
        self.moved += 1

    def _skip_blocked(
        self, entry: QueueEntry, blocked: list[Queue], obstacle: RefusalError
    ) -> None:
        self._skipped.append(entry)
        self.problem = self.problem or obstacle
        self.blocked |= dict.fromkeys(target.name for target in blocked)
        if self._destination is None:
            self.skipped += 1
        else:
            self._is_halted = True

    def _take_next(self) -> QueueEntry | Future | None:
        """Take the next message, or return what to wait for first, or None if there is none."""
        flow_control = self._context.flow_control
        if flow_control.alarm is not None:
            raise precondition_failed(f"the broker is {flow_control.alarm}").because("alarm")
        if flow_control.blocks_publishers():
            return flow_control.next_change()
        if self.skipped >= SKIPPED_MAX:
            raise precondition_failed(f"{SKIPPED_MAX} messages could not be moved")
        readable_queue(self._client, self._source.name)  # The permission may have been withdrawn.
        return self._local.take()

    def _move(self, entry: QueueEntry, outcome: PublishOutcome) -> None:
        assert entry.message is not None
        if not is_redelivery(entry, self._source.consumers.undelivered):
            self._undelivered.add(entry)
        outcome.reset(1)
        targets, message = self._targets_of(entry.message)
        if not targets or any(target.name in self.blocked for target in targets):
            entry.subqueue.release_message(entry)
            self._skipped.append(entry)
            self.skipped += 1
            return
        for target in targets:
            if obstacle := self._refusal_by(target, message):
                self._skip_blocked(entry, [target], obstacle)
                return
        self._send(entry, message, targets, outcome)

    def _refusal_by(self, target: Queue, message: Message) -> RefusalError | None:
        obstacle = target.obstacle_for(message, self._check_options(target))
        if obstacle is None:
            return None
        if obstacle == TARGET_FULL:
            return precondition_failed(f"{target.description()} is full").because("queue_full")
        if target.backend.is_reachable():
            return not_found(f"{target.description()} is down, or is being deleted")
        refusal = not_found(f"home node '{target.owner_node}' of {target.description()} is down")
        return refusal.because("node_down", node=target.owner_node)

    def _check_options(self, target: Queue) -> PublishOptions:
        """Return the options by which a target is checked. The source itself is never too full."""
        return PublishOptions(is_move=True, refuse_if_full=target is not self._source)

    def _send(
        self, entry: QueueEntry, message: Message, targets: list[Queue], outcome: PublishOutcome
    ) -> None:
        is_atomic = all(self._source.moves_atomically_to(target) for target in targets)
        for target in targets:
            options = self._check_options(target)
            options.sender_keeps_copy = options.wants_commit = not is_atomic
            options.ignore_limits = target is self._source
            options.refuse_if_last_refused = target in self._awaited_targets
            if target.try_publish(message, options, outcome) is not None:  # A feature refuses it.
                refusal = precondition_failed(f"{target.description()} is full")
                self._skip_blocked(entry, [target], refusal.because("queue_full"))
                return
        if outcome.commit is None:
            self._on_moved(entry)
        else:
            self._awaited_targets.update(targets)
            entry.subqueue.release_message(entry)
            self._unconfirmed.append((entry, targets, outcome.commit))

    def _targets_of(self, parked: Message) -> tuple[list[Queue], Message]:
        """Return the queues that a message moves to, if any, and the message as they get it."""
        died_in, address = last_death(parked)
        held_by = exchange_that_parked(self._source, parked)
        if self._origin not in (None, died_in if held_by is None else held_by):
            return [], parked
        message = without_headers(parked, _PARKING_HEADERS)
        if self._destination is not None:
            return [] if self._destination.deleted else [self._destination], message
        if held_by is not None:
            return self._route_again(held_by, message), message
        target = None if died_in is None else self._vhost.queues.get(died_in)
        message.address = address
        if target is None or target.deleted or target is self._source:
            return [], message
        return [target], message

    def _route_again(self, name: str, message: Message) -> list[Queue]:
        """Route through a delayed exchange. `x-delay` is negated, so the message does not wait."""
        exchange = self._vhost.exchanges.get(name)
        if exchange is None or exchange.delay_queue is None:
            return []
        try:
            return self._vhost.router.route(exchange, message)
        except RefusalError:
            return []
