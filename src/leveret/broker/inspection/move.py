"""Moving messages from one queue to another, or back to where they came from.

Each message is enqueued and settled within one journal batch, so no crash loses or doubles it.
One that leaves the node, or a replicated queue, or enters one, stays taken until its target has
committed it. So a crash or a change of leader may double it.
"""

from leveret.broker import delivery, intake
from leveret.broker.access.permissions import WRITE
from leveret.broker.client import Client
from leveret.broker.errors import Code, RefusalError, not_found, precondition_failed, refusal_in
from leveret.broker.features.origins import PARKED_AT, PARKED_AT_LEAST_ONCE, PARKED_QUEUE
from leveret.broker.queue import Queue
from leveret.broker.receipt import Receipt
from leveret.broker.topology import readable_queue
from leveret.message.headers import last_death, without_headers
from leveret.message.message import Message
from leveret.message.properties import Properties
from leveret.message.table import decode_value
from leveret.runtime.pending import NotYetError, Pending
from leveret.runtime.scheduler import Procedure
from leveret.storage.entry import Entry

SKIPPED_MAX = 100_000

_PER_TURN = 256
_PARKING_HEADERS = ["x-parked-reason", PARKED_AT, PARKED_AT_LEAST_ONCE, intake.PARKED_BY]


def ends_of_move(
    client: Client, source: str, destination: str | None
) -> tuple[Queue, Queue | None]:
    """Return the source and the destination queue, if the client may move between them."""
    queue = readable_queue(client, source)
    queue.require_undamaged()
    client.require(WRITE, "exchange", "")  # The right that a publish straight to a queue needs.
    return queue, None if destination is None else client.vhost.queue(destination, client)


def exchange_that_parked(queue: Queue, message: Message) -> str | None:
    """Return the delayed exchange that parked this message for want of a route, if one did."""
    if queue.name != PARKED_QUEUE:
        return None
    name = decode_value(Properties(message.properties).headers().get(intake.PARKED_BY, b"V"))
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
        self._source, self._destination = ends_of_move(client, source, destination)
        self._origin = origin
        self._lane, self._era = self._source.lane, self._source.lane.era
        self._skipped: list[Entry] = []
        self._sent: list[tuple[Entry, list[Queue], Pending]] = []  # Awaiting their confirms.
        self.moved = 0
        self.skipped = 0
        self.problem: RefusalError | None = None
        self.blocked: dict[str, None] = {}  # The targets that were full or down.
        self._is_halted = False
        wanted = self._source.ready() if count is None else count
        self._ended = Pending()
        self._source.borrowers.append(self._ended)
        self.done = client.vhost.broker.scheduler.spawn(self._run(wanted))

    def _run(self, wanted: int) -> Procedure:
        broker, source = self._client.vhost.broker, self._source
        looks = source.ready()
        receipt = Receipt(True)
        receipt.spares = True
        while looks and self.moved + len(self._sent) < wanted and not self._is_halted:
            if source.deleted or broker.stopping or self._is_deposed():
                break
            try:
                if not self._step(receipt):
                    if not self._sent:
                        break
                    yield from self._conclude_sent()  # Their groups may have more behind them.
                    continue
            except NotYetError as delay:
                yield delay.pending
                continue
            except RefusalError as refusal:
                self.problem = refusal
                break
            looks -= 1
            if receipt.pause is not None or looks % _PER_TURN == 0:
                yield receipt.pause
                yield from self._conclude_sent()
        yield from self._conclude_sent()
        for number, entry in enumerate(self._skipped, 1):
            if not self._is_deposed():
                source.put_back(entry)
            if number % (16 * _PER_TURN) == 0:
                yield None
        source.borrowers.remove(self._ended)
        self._ended.resolve()
        committed = source.backlog.committed()
        yield broker.store.journal.committed().joined(committed)
        if committed.failure is not None or self._is_deposed():
            self.problem = not_found(f"{source.description()} has changed its leader").because(
                "no_leader"
            )

    def _is_deposed(self) -> bool:
        return self._source.lane is not self._lane or self._lane.era != self._era

    def _conclude_sent(self) -> Procedure:
        sent, self._sent = self._sent, []
        for entry, targets, answer in sent:
            if not answer.done:
                yield answer
            if answer.failure is None:
                if not self._is_deposed():
                    self._source.settle(entry)
                self.moved += 1
            else:
                refusal = refusal_in(answer.failure)
                if refusal.code == Code.PRECONDITION_FAILED:  # Other nodes send no cause.
                    refusal = refusal.reworded(refusal.detail).because("queue_full")
                self._hold_back(entry, targets, refusal)

    def _hold_back(self, entry: Entry, blocked: list[Queue], obstacle: RefusalError) -> None:
        self._skipped.append(entry)
        self.problem = self.problem or obstacle
        self.blocked |= dict.fromkeys(target.name for target in blocked)
        if self._destination is None:
            self.skipped += 1
        else:
            self._is_halted = True

    def _step(self, receipt: Receipt) -> bool:
        """False if the source has run empty."""
        gate = self._client.vhost.broker.gate
        if gate.alarm is not None:
            raise precondition_failed(f"the broker is {gate.alarm}").because("alarm")
        if gate.is_closed():
            raise NotYetError(gate.changed())
        if self.skipped >= SKIPPED_MAX:
            raise precondition_failed(f"{SKIPPED_MAX} messages could not be moved")
        readable_queue(self._client, self._source.name)  # The right may have been withdrawn.
        entry = delivery.take(self._source)
        if entry is None:
            return False
        assert entry.message is not None
        receipt.reset(1)
        targets, message = self._targets_of(entry.message)
        if not targets or any(target.name in self.blocked for target in targets):
            entry.lane.lighten(entry)
            self._skipped.append(entry)
            self.skipped += 1
            return True
        for target in targets:
            if obstacle := self._obstacle(target, message):
                self._hold_back(entry, [target], obstacle)
                return True
        self._send(entry, message, targets, receipt)
        return True

    def _obstacle(self, target: Queue, message: Message) -> RefusalError | None:
        if target.remote is not None and not target.remote.is_reachable():
            refusal = not_found(f"home node '{target.home}' of {target.description()} is down")
            return refusal.because("node_down", node=target.home)
        if target.is_sealed:
            return not_found(f"{target.description()} is down, or is being deleted")
        if target is not self._source and intake.is_full_for(target, message.size()):
            return precondition_failed(f"{target.description()} is full").because("queue_full")
        return None

    def _send(self, entry: Entry, message: Message, targets: list[Queue], receipt: Receipt) -> None:
        is_atomic = all(intake.is_atomic_move(self._source, target) for target in targets)
        receipt.is_owed = receipt.wants_commit = not is_atomic
        for target in targets:
            if target.remote is None:
                intake.enqueue(target, message, receipt)
            else:
                target.remote.forward(message, receipt)
        if receipt.commit is None:
            self._source.settle(entry)
            self.moved += 1
        else:
            entry.lane.lighten(entry)
            self._sent.append((entry, targets, receipt.commit))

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
        if exchange is None or exchange.waiting_room is None:
            return []
        try:
            return vhost.router.route(exchange, message)
        except RefusalError:
            return []
