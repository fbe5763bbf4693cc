"""Sends messages of one queue to others for an operator, without pushing any message out."""

from leveret.broker.access.permissions import WRITE
from leveret.broker.errors import (
    RefusalError,
    ReplyCode,
    as_refusal,
    not_found,
    precondition_failed,
)
from leveret.broker.queue.due_times import DueTime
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
from leveret.message.table import value_in
from leveret.runtime.future import Future, next_turn
from leveret.storage.entry import QueueEntry

SKIPPED_MAX = 100_000
PER_TURN = 256

_PARKING_HEADERS = [PARKED_REASON, PARKED_AT, PARKED_AT_LEAST_ONCE, PARKED_BY]

Plan = tuple[list[Queue], Message]  # A message's targets, and the message as they get it.


def resolve_move(
    client: Client, source: str, destination: str | None, *, is_copy: bool = False
) -> tuple[Queue, Queue | None]:
    """Return the source and the destination queue, if the client may move between them."""
    queue = readable_queue(client, source)
    queue.require_undamaged()
    if queue.stream is not None and not is_copy:
        raise precondition_failed(
            f"{queue.description()} is a stream, whose messages cannot be taken out; copy them"
        )
    client.require_permission(WRITE, "exchange", "")  # As for a publish straight to a queue.
    return queue, None if destination is None else client.queue(destination)


def exchange_that_parked(queue: Queue, message: Message) -> str | None:
    """Return the delayed exchange that parked this message for want of a route, if one did."""
    if queue.name != PARKED_QUEUE:
        return None
    name = value_in(Properties(message.properties).headers(), PARKED_BY)
    return name if isinstance(name, str) else None


def origin_of(queue: Queue, message: Message) -> str | None:
    """Return the delayed exchange that parked a message, or else the queue that it last died in."""
    return exchange_that_parked(queue, message) or last_death(message)[0]


class Transfer:
    """The base of a move and a copy: it chooses the targets, sends, and awaits their confirms.

    With no `destination`, each message goes to the queue in its newest `x-death`, or is routed
    again by the delayed exchange that parked it. With `origin`, only those of that queue or
    exchange go. A target that is full or down ends a transfer to a `destination`. When sending
    back, that target is skipped, and the others still get theirs.

    When `done` resolves, the transfer is durable. `problem` says what kept some messages back.
    """

    done: Future

    def __init__(
        self, client: Client, source: Queue, destination: Queue | None, origin: str | None
    ) -> None:
        self._client = client
        self._vhost, self._context = client.vhost, client.vhost.context
        self._source, self._destination = source, destination
        self._origin = origin
        self._vacated: Queue | None = None  # The source, if the messages leave it.
        self._outcome = PublishOutcome()
        self._unconfirmed: list[tuple[QueueEntry | None, list[Queue], Future]] = []
        self._awaited_targets: set[Queue] = set()  # Those of `_unconfirmed`.
        self._seen = 0
        self._is_halted = False
        self.moved = 0
        self.skipped = 0
        self.problem: RefusalError | None = None
        self.blocked: dict[str, None] = {}  # The targets that were full or down.

    def keeps_originals(self) -> bool:
        return self._vacated is None

    def _on_accepted(self, entry: QueueEntry | None) -> None:
        """Note that the targets have a message. `entry` is what was given to `_send`."""
        self.moved += 1

    def _on_refused(self, entry: QueueEntry | None) -> None:
        """Note that a target has refused a message that was sent."""

    def _wants_more(self, wanted: int) -> bool:
        is_over = self._is_halted or self._source.deleted or self._context.stopping
        return self.moved + len(self._unconfirmed) < wanted and not is_over

    def _wait_for_room(self) -> Future | None:
        """Return what the next message must wait for, or refuse to go on."""
        flow_control = self._context.flow_control
        if flow_control.alarm is not None:
            raise precondition_failed(f"the broker is {flow_control.alarm}").because("alarm")
        if flow_control.blocks_publishers():
            return flow_control.next_change()
        readable_queue(self._client, self._source.name)  # The permission may have been withdrawn.
        return None

    async def _pace(self) -> None:
        """Give way to others after a message, if a target asks for that or a turn is used up."""
        self._seen += 1
        pause = self._outcome.pause
        if pause is not None or self._seen % PER_TURN == 0:
            await (next_turn() if pause is None else pause.wait())
            await self._await_confirms()

    async def _await_confirms(self) -> None:
        sent, self._unconfirmed = self._unconfirmed, []
        self._awaited_targets.clear()
        for entry, targets, answer in sent:
            await answer.wait()
            if answer.error is None:
                self._on_accepted(entry)
            else:
                refusal = as_refusal(answer.error)
                if refusal.code == ReplyCode.PRECONDITION_FAILED:  # Other nodes send no cause.
                    refusal = refusal.with_detail(refusal.detail).because("queue_full")
                self._block(targets, refusal)
                self._on_refused(entry)

    def _plan(self, original: Message, *, is_delayed: bool = False) -> Plan | None:
        """Return where a message goes, or None if it must be skipped."""
        self._outcome.reset(1)
        targets, message = self._targets_of(original)
        if not targets or any(target.name in self.blocked for target in targets):
            self.skipped += 1
            return None
        for target in targets:
            if is_delayed and target.stream is not None:
                self.problem = self.problem or precondition_failed(
                    f"{target.description()} is a stream, which cannot hold a delayed message back;"
                    " release it first"
                )
                self.skipped += 1
                return None
            if obstacle := self._refusal_by(target, message):
                self._block([target], obstacle)
                return None
        return targets, message

    def _send(self, plan: Plan, entry: QueueEntry | None, due: DueTime | None = None) -> None:
        (targets, message), outcome = plan, self._outcome
        is_atomic = entry is not None and all(map(self._source.moves_atomically_to, targets))
        for target in targets:
            options = self._check_options(target)
            options.sender_keeps_copy = options.wants_commit = not is_atomic
            options.ignore_limits = target is self._vacated
            options.refuse_if_last_refused = target in self._awaited_targets
            options.due = due
            if target.try_publish(message, options, outcome) is not None:  # A feature refuses it.
                self._block([target], _full(target))
                self._on_refused(entry)
                return
        if outcome.commit is None:
            self._on_accepted(entry)
        else:
            self._awaited_targets.update(targets)
            if entry is not None:
                entry.subqueue.release_message(entry)
            self._unconfirmed.append((entry, targets, outcome.commit))

    def _block(self, targets: list[Queue], obstacle: RefusalError) -> None:
        self.problem = self.problem or obstacle
        self.blocked |= dict.fromkeys(target.name for target in targets)
        if self._destination is None:
            self.skipped += 1
        else:
            self._is_halted = True

    def _refusal_by(self, target: Queue, message: Message) -> RefusalError | None:
        if self.keeps_originals() and not self._vhost.stored_bytes.has_room_for(message.size()):
            detail = f"vhost '{self._vhost.name}' has reached its max-stored-bytes"
            return precondition_failed(detail).because("queue_full")
        obstacle = target.obstacle_for(message, self._check_options(target))
        if obstacle is None:
            return None
        if obstacle == TARGET_FULL:
            return _full(target)
        if target.backend.is_reachable():
            return not_found(f"{target.description()} is down, or is being deleted")
        refusal = not_found(f"home node '{target.owner_node}' of {target.description()} is down")
        return refusal.because("node_down", node=target.owner_node)

    def _check_options(self, target: Queue) -> PublishOptions:
        """Return the options by which a target is checked. The vacated queue is never too full."""
        return PublishOptions(is_move=True, refuse_if_full=target is not self._vacated)

    def _targets_of(self, parked: Message) -> Plan:
        died_in, address = last_death(parked)
        held_by = exchange_that_parked(self._source, parked)
        if self._origin is not None and self._origin != origin_of(self._source, parked):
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


def _full(target: Queue) -> RefusalError:
    return precondition_failed(f"{target.description()} is full").because("queue_full")
