"""Moving messages from one queue to another, or back to where they came from.

Each message is enqueued and settled within one journal batch, so no crash loses or doubles it.
One that leaves the node, or a replicated queue, or enters one, stays taken until its target has
committed it. So a crash or a change of leader may double it.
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
from leveret.broker.queue.moves.forwarder import is_atomic_move
from leveret.broker.queue.parking import (
    PARKED_AT,
    PARKED_AT_LEAST_ONCE,
    PARKED_BY,
    PARKED_QUEUE,
    PARKED_REASON,
)
from leveret.broker.queue.publishing import TARGET_FULL, PublishOptions, PublishOutcome
from leveret.broker.queue.queue import Queue
from leveret.broker.session.client import Client
from leveret.broker.session.queue_operations import readable_queue
from leveret.message.headers import last_death, without_headers
from leveret.message.message import Message
from leveret.message.properties import Properties
from leveret.message.table import decode_value
from leveret.runtime.future import Future, NotYetError
from leveret.runtime.scheduler import Procedure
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
    client.require_permission(
        WRITE, "exchange", ""
    )  # The right that a publish straight to a queue needs.
    return queue, None if destination is None else client.queue(destination)


def exchange_that_parked(queue: Queue, message: Message) -> str | None:
    """Return the delayed exchange that parked this message for want of a route, if one did."""
    if queue.name != PARKED_QUEUE:
        return None
    name = decode_value(Properties(message.properties).headers().get(PARKED_BY, b"V"))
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
        self._source, self._destination = resolve_move(client, source, destination)
        self._origin = origin
        local = local_queue(self._source)
        if local is None:
            raise not_found(f"{self._source.description()} has changed its leader").because(
                "no_leader"
            )
        self._local, self._generation = local, local.main_subqueue.generation
        self._skipped: list[QueueEntry] = []
        self._unconfirmed: list[
            tuple[QueueEntry, list[Queue], Future]
        ] = []  # Awaiting their confirms.
        self.moved = 0
        self.skipped = 0
        self.problem: RefusalError | None = None
        self.blocked: dict[str, None] = {}  # The targets that were full or down.
        self._is_halted = False
        wanted = self._source.ready() if count is None else count
        self._ended = Future()
        local.active_moves.append(self._ended)
        self.done = client.vhost.context.scheduler.spawn(self._run(wanted))

    def _run(self, wanted: int) -> Procedure:
        broker, source = self._client.vhost.broker, self._source
        looks = source.ready()
        outcome = PublishOutcome()
        while looks and self.moved + len(self._unconfirmed) < wanted and not self._is_halted:
            if source.deleted or broker.stopping or self._has_lost_leadership():
                break
            try:
                if not self._move_next(outcome):
                    if not self._unconfirmed:
                        break
                    yield from self._await_confirms()  # Their groups may have more behind them.
                    continue
            except NotYetError as delay:
                yield delay.pending
                continue
            except RefusalError as refusal:
                self.problem = refusal
                break
            looks -= 1
            if outcome.pause is not None or looks % _PER_TURN == 0:
                yield outcome.pause
                yield from self._await_confirms()
        yield from self._await_confirms()
        for number, entry in enumerate(self._skipped, 1):
            if not self._has_lost_leadership():
                source.put_back(entry)
            if number % (16 * _PER_TURN) == 0:
                yield None
        self._local.active_moves.remove(self._ended)
        self._ended.resolve()
        committed = source.backlog.committed()
        yield broker.store.journal.committed().join(committed)
        if committed.error is not None or self._has_lost_leadership():
            self.problem = not_found(f"{source.description()} has changed its leader").because(
                "no_leader"
            )

    def _has_lost_leadership(self) -> bool:
        return (
            self._source.backlog is not self._local.backlog
            or self._local.main_subqueue.generation != self._generation
        )

    def _await_confirms(self) -> Procedure:
        sent, self._unconfirmed = self._unconfirmed, []
        for entry, targets, answer in sent:
            if not answer.done:
                yield answer
            if answer.error is None:
                if not self._has_lost_leadership():
                    self._source.settle(entry)
                self.moved += 1
            else:
                refusal = as_refusal(answer.error)
                if refusal.code == ReplyCode.PRECONDITION_FAILED:  # Other nodes send no cause.
                    refusal = refusal.with_detail(refusal.detail).because("queue_full")
                self._skip_blocked(entry, targets, refusal)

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

    def _move_next(self, outcome: PublishOutcome) -> bool:
        """False if the source has run empty."""
        gate = self._client.vhost.context.flow_control
        if gate.alarm is not None:
            raise precondition_failed(f"the broker is {gate.alarm}").because("alarm")
        if gate.blocks_publishers():
            raise NotYetError(gate.next_change())
        if self.skipped >= SKIPPED_MAX:
            raise precondition_failed(f"{SKIPPED_MAX} messages could not be moved")
        readable_queue(self._client, self._source.name)  # The right may have been withdrawn.
        entry = self._local.take()
        if isinstance(entry, Future):
            raise NotYetError(entry)
        if entry is None:
            return False
        assert entry.message is not None
        outcome.reset(1)
        targets, message = self._targets_of(entry.message)
        if not targets or any(target.name in self.blocked for target in targets):
            entry.subqueue.release_message(entry)
            self._skipped.append(entry)
            self.skipped += 1
            return True
        for target in targets:
            if obstacle := self._refusal_by(target, message):
                self._skip_blocked(entry, [target], obstacle)
                return True
        self._send(entry, message, targets, outcome)
        return True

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
        is_atomic = all(is_atomic_move(self._source, target) for target in targets)
        for target in targets:
            options = self._check_options(target)
            options.sender_keeps_copy = options.wants_commit = not is_atomic
            options.ignore_limits = target is self._source
            if target.try_publish(message, options, outcome) is not None:  # A feature refuses it.
                refusal = precondition_failed(f"{target.description()} is full")
                self._skip_blocked(entry, [target], refusal.because("queue_full"))
                return
        if outcome.commit is None:
            self._source.settle(entry)
            self.moved += 1
        else:
            entry.subqueue.release_message(entry)
            self._unconfirmed.append((entry, targets, outcome.commit))

    def _targets_of(self, parked: Message) -> tuple[list[Queue], Message]:
        died_in, address = last_death(parked)
        held_by = exchange_that_parked(self._source, parked)
        if self._origin not in (None, died_in if held_by is None else held_by):
            return [], parked
        message = without_headers(parked, _PARKING_HEADERS)
        if self._destination is not None:
            return [] if self._destination.deleted else [self._destination], message
        if held_by is not None:
            return self._route_again(held_by, message), message
        target = None if died_in is None else self._client.vhost.queues.get(died_in)
        message.address = address
        if target is None or target.deleted or target is self._source:
            return [], message
        return [target], message

    def _route_again(self, name: str, message: Message) -> list[Queue]:
        """Its `x-delay` has been negated, so it does not wait again."""
        vhost = self._client.vhost
        exchange = vhost.exchanges.get(name)
        if exchange is None or exchange.delay_queue is None:
            return []
        try:
            return vhost.router.route(exchange, message)
        except RefusalError:
            return []
