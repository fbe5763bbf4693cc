"""What this node does for one other, with the queues that live here."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Final, final

from mypy_extensions import i64

from leveret.broker.errors import (
    RefusalError,
    ReplyCode,
    as_refusal,
    not_found,
    precondition_failed,
)
from leveret.broker.queue.queue import Queue
from leveret.broker.queue.receipt import Receipt
from leveret.broker.session import topology
from leveret.broker.session.client import Client
from leveret.cluster.forwarding import frames
from leveret.cluster.forwarding.client.publishes import accept_offer
from leveret.cluster.forwarding.frame_writer import FrameWriter
from leveret.cluster.forwarding.server.consumer_proxy import ConsumerProxy
from leveret.cluster.forwarding.server.staged_transaction import StagedTransaction
from leveret.message.message import Message
from leveret.message.table import MalformedError, to_bytes
from leveret.runtime.future import Future, NotYetError
from leveret.runtime.scheduler import Procedure

if TYPE_CHECKING:
    from leveret.cluster.forwarding.forwarding import Forwarding

_NEEDS_QUEUE: Final = frames.IS_OWED | frames.IS_REPLICATED | frames.IS_NEW

# Two numbers, and what the reply must wait for.
Reply = tuple[int, int, Future | None]


@final
class _Answer:
    """For the offers of one batch that have arrived together."""

    def __init__(self, batch: i64) -> None:
        self.batch = batch
        self.count: i64 = 0
        self.receipt = Receipt()
        self.refusal: RefusalError | None = None


@final
class PeerServer:
    def __init__(self, traffic: Forwarding, sender: FrameWriter) -> None:
        self._traffic = traffic
        self._broker = traffic.broker
        self._sender = sender
        self._is_up = True
        self.peer_revision: i64 = 0
        self._answers: dict[int, _Answer] = {}
        self._recent_answer: _Answer | None = None
        self._recent_queue: Queue | None = None
        self._has_refused = False  # The last offer, because its queue was full.
        self._supplies: dict[int, ConsumerProxy] = {}
        self._stagings: dict[int, StagedTransaction] = {}

    def offer(self, queue_id: i64, batch: i64, flags: i64, message: Message | None) -> None:
        answer, queue = self._recent_answer, self._recent_queue
        if answer is None or answer.batch != batch:
            answer = self._recent_answer = self._answers.get(batch) or _Answer(batch)
            self._answers[batch] = answer
            queue = self._recent_queue = self._traffic.served(queue_id)
        answer.count += 1
        if message is None:
            answer.refusal = RefusalError(ReplyCode.RESOURCE_ERROR, "the disk of its home is full")
        elif queue is not None and not queue.deleted:
            self._enqueue(queue, message, flags, answer)
        # To a publisher, a deletion is as if it had come just after.
        elif flags & _NEEDS_QUEUE or queue_id in self._traffic.replicated_ids:
            answer.refusal = not_found("the queue is not there")

    def answer_offers(self) -> None:
        if self._answers:
            answers, self._answers = self._answers, {}
            self._recent_answer = self._recent_queue = None
            for answer in answers.values():
                self._answer_when_due(answer)

    def settle(self, feed: i64, first: i64, count: i64, outcome: i64) -> None:
        supply = self._supplies.get(feed)
        if supply is not None:
            supply.settle(first, count, outcome)

    def standby_feeds(self) -> list[int]:
        """Those whose consumer waits behind a single active one."""
        return [
            feed
            for feed, supply in self._supplies.items()
            if any(each.ring is None for each in supply.session.subscriptions.values())
        ]

    def staging(self, number: i64) -> StagedTransaction:
        staging = self._stagings.get(number)
        if staging is None:
            staging = self._stagings[number] = StagedTransaction(
                self._traffic.served, self._traffic.replicated_ids
            )
        return staging

    def receive(self, kind: i64, a: i64, b: i64, c: i64, tail: bytes) -> None:
        if kind == frames.CREDIT:
            if a in self._supplies:
                self._supplies[a].grant(b, c)
        elif kind == frames.PASSED:
            if a in self._supplies:
                self._supplies[a].note_passed(b)
        elif kind == frames.STAGE_SETTLE:
            if b in self._supplies:
                self._supplies[b].note_passed(c >> frames.LOW_BITS)
            self.staging(a).settle(self._supplies.get(b), c >> frames.LOW_BITS, c & frames.LOW_MASK)
        elif kind in (frames.CONSUME, frames.GET):
            self._begin_taking(kind == frames.GET, a, b, c, tail)
        elif frames.COUNT <= kind <= frames.SYNC:
            self._broker.scheduler.spawn(self._reply(a, partial(self._act, kind, b, c)))
        else:
            raise MalformedError(f"it sent an unexpected frame of kind {kind}")

    def end(self) -> None:
        """Whatever its clients had not settled goes to other consumers."""
        self._is_up = False
        self._broker.scheduler.spawn(self._end())

    def _end(self) -> Procedure:
        for staging in list(self._stagings.values()):
            yield from staging.abandon()
        for supply in self._supplies.values():
            supply.stop_deliveries()  # First, or one would get what another gives back.
        for supply in self._supplies.values():
            supply.abandon(self.peer_revision >= frames.REVISION_WITH_PASSED)
        self._supplies, self._stagings = {}, {}

    def _enqueue(self, queue: Queue, message: Message, flags: i64, answer: _Answer) -> None:
        receipt = answer.receipt
        receipt.wants_commit = flags & frames.WANTS_COMMIT != 0 or queue.is_replicated
        receipt.due_ms = 0
        if flags & frames.HAS_WAIT:
            receipt.due_ms = self._broker.scheduler.now_ms + (flags >> frames.LOW_BITS)
        elif flags & frames.HAS_WALL_TIME:
            receipt.due_ms = ~(flags >> frames.LOW_BITS)
        would_overtake = self._has_refused and flags & frames.FOLLOWS == frames.FOLLOWS
        self._has_refused = would_overtake or not accept_offer(queue, message, flags, receipt)
        if self._has_refused:
            answer.refusal = precondition_failed(f"{queue.description()} is full")

    def _answer_when_due(self, answer: _Answer) -> None:
        """The answer returns credit, so it also waits for whatever would hold up a publisher."""
        gate, receipt = self._broker.flow_control, answer.receipt
        awaited = gate.next_change() if gate.is_disk_behind() else None
        for pending in (receipt.commit, receipt.pause):
            if pending is not None and not pending.done:
                awaited = pending
        if awaited is None:
            refusal = answer.refusal
            if receipt.commit is not None and receipt.commit.error is not None:
                refusal = as_refusal(receipt.commit.error)
            code, detail = (0, "") if refusal is None else (int(refusal.code), refusal.detail)
            self._sender.send(frames.ANSWER, answer.batch, answer.count, code, to_bytes(detail))
        elif self._is_up:
            awaited.then(partial(self._answer_when_due, answer))

    def _reply(self, question: i64, act: Callable[[], Reply]) -> Procedure:
        while self._is_up:
            try:
                first, second, awaited = act()
            except NotYetError as delay:
                yield delay.pending
                continue
            except RefusalError as refusal:
                self._sender.send_refusal(question, refusal)
                return
            if awaited is not None:
                yield awaited
            if awaited is not None and awaited.error is not None:
                self._sender.send_refusal(question, as_refusal(awaited.error))
            else:
                self._sender.send(frames.REPLY, question, first, second)
            return

    def _act(self, kind: i64, b: i64, c: i64) -> Reply:
        if kind == frames.SYNC:
            synced = self._traffic.served(b)
            if synced is None and (c or b in self._traffic.replicated_ids):
                raise not_found("the queue has changed its leader")
            return 0, 0, (synced.backlog if synced else self._broker.store.journal).committed()
        if kind == frames.COMMIT:
            return 0, 0, self._commit(b)
        if kind == frames.CANCEL:
            supply = self._supplies.get(b)
            return 0, 0, None if supply is None else supply.cancel(c)
        if kind == frames.PAUSE:
            return self._supplies[b].pause(c) if b in self._supplies else 0, 0, None
        if kind == frames.CLOSE:
            supply = self._supplies.pop(b, None)
            return 0, 0, None if supply is None else supply.close(c)
        queue = self._traffic.served(b)
        if queue is None or queue.deleted:
            if kind == frames.DELETE and not c & frames.IS_REPLICATED:
                if queue is None and b in self._traffic.replicated_ids:
                    raise not_found("the queue has changed its leader")
                return 0, 0, None
            raise not_found("the queue was deleted")
        if kind == frames.ATTACH:
            return 0, 0, None
        return self._manage(kind, queue, c)

    def _manage(self, kind: i64, queue: Queue, conditions: i64) -> Reply:
        client = Client(queue.vhost, self._broker.users.local_operator)  # The ingress has checked.
        if kind == frames.COUNT:
            ready, consumers = topology.count_queue(client, queue)
            return ready, consumers, queue.committed
        if kind == frames.PURGE:
            count, committed = topology.purge_queue(client, queue.name)
        else:
            if_unused, if_empty = conditions & frames.IF_UNUSED, conditions & frames.IF_EMPTY
            count, committed = topology.delete_queue(
                client, queue.name, if_unused != 0, if_empty != 0
            )
        return count, 0, committed

    def _begin_taking(
        self, is_get: bool, question: i64, queue_id: i64, c: i64, tail: bytes
    ) -> None:
        """The supply is made at once, so that a close that overtakes a wait finds it."""
        feed, queue = c if is_get else question, self._traffic.served(queue_id)
        if queue is None or queue.deleted or queue.vhost.deletion is not None:
            self._sender.send_refusal(question, not_found("the queue was deleted"))
            return
        supply = self._supplies.get(feed) or ConsumerProxy(self._sender, feed, queue)
        self._supplies[feed] = supply

        def take() -> Reply:
            if is_get:
                supply.get()
            else:
                supply.consume(c & frames.IS_EXCLUSIVE != 0, c & frames.IS_AT_WORK != 0, tail)
            return 0, 0, None

        self._broker.scheduler.spawn(self._reply(question, take))

    def _commit(self, number: i64) -> Future:
        try:
            committed = self.staging(number).commit()
        except RefusalError:
            del self._stagings[number]
            raise
        committed.then(lambda: self._forget_staging(number))
        return committed

    def _forget_staging(self, number: i64) -> None:
        self._stagings.pop(number, None)
