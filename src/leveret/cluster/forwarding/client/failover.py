"""Following a replicated queue from leader to leader.

Publishes are held until their leader has committed them. Those that it has not are sent again, in
order, to the next. So a failover may repeat a message, and loses none.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Final, final

from mypy_extensions import i64

from leveret.broker.discards import NODE_DOWN
from leveret.broker.errors import RefusalError, ReplyCode, not_found, precondition_failed
from leveret.broker.queue.queue import Queue
from leveret.broker.queue.receipt import Receipt
from leveret.cluster.forwarding import frames
from leveret.cluster.forwarding.client.peer_client import (
    QUEUE_CREDIT_BYTES,
    Batch,
    PeerClient,
    Question,
)
from leveret.cluster.forwarding.client.publishes import accept_offer
from leveret.cluster.forwarding.frame_writer import cost_of, flags_of
from leveret.message.message import Message
from leveret.runtime.future import Future, NotYetError
from leveret.runtime.scheduler import Timer

if TYPE_CHECKING:
    from leveret.cluster.forwarding.client.queue_proxy import QueueProxy
    from leveret.cluster.forwarding.forwarding import Forwarding

_GRACE_MS: Final = 200  # For a leader that has given way to answer what it has committed.
_RETRY_MS_MIN: Final = 5
_RETRY_MS_MAX: Final = 250
_OFFERS_MAX: Final = 4096


@final
class _Held:
    """Publishes that are confirmed or refused together."""

    def __init__(self, since_ms: i64, is_owed: bool) -> None:
        self.is_owed = is_owed  # Their senders keep them, and try again.
        self.since_ms = since_ms
        self.offers: list[tuple[Message, i64, i64]] = []  # With flags and due time.
        self.accepted: i64 = 0  # So many of the first were committed by an earlier leader.
        self.cost: i64 = 0
        self.batch: Batch | None = None  # While a leader has them.
        self.committed = Future()


@final
class Failover:
    def __init__(self, proxy: QueueProxy, queue: Queue, traffic: Forwarding) -> None:
        self._proxy = proxy
        self._queue = queue
        self._traffic = traffic
        self._scheduler = queue.scheduler
        self.is_worth_waiting = True  # Not for a leader that is down and has the only copy.
        self._leader: PeerClient | None = None  # Once it has said that it serves.
        self._question: Question | None = None
        self._held: dict[_Held, None] = {}
        self._open: _Held | None = None
        self._cost: i64 = 0
        self._awaited: Future | None = None
        self._sought_ms: i64 = 0  # Since when a leader has been wanted in vain, or 0.
        self._retry = Timer(self._scheduler, self.seek, steady=True)
        self._deadline = Timer(self._scheduler, self._give_up_on_the_old, steady=True)

    def keep_leader(self, ingress: PeerClient | None) -> None:
        """A queue that has just become replicated is still served where it was."""
        self._leader = ingress

    def require_leader(self) -> PeerClient | None:
        """Raises `NotYetError` while one may soon be found."""
        leader = self._current_leader()
        if leader is None:
            if self._awaited is None:
                self._awaited = Future()
            awaited = self._awaited
            self.seek()
            if self._scheduler.now_ms - self._sought_ms < self._traffic.leader_timeout_ms // 2:
                self._deadline.set_if_sooner(self._sought_ms + self._traffic.leader_timeout_ms // 2)
                raise NotYetError(awaited)
        return leader

    def delete_without_leader(self) -> Question:
        """As if the leader had been asked, and had found no message."""
        question = Question(0)
        question.answered = self._traffic.delete_leaderless(self._queue)
        return question

    def forward(self, message: Message, receipt: Receipt) -> None:
        leader, held = self._current_leader(), self._open
        if (
            held is None
            or held.is_owed != receipt.sender_keeps_copy
            or not _takes_more(held, leader)
        ):
            held = self._open = _Held(self._scheduler.now_ms, receipt.sender_keeps_copy)
            self._held[held] = None
            self._deadline.set_if_sooner(held.since_ms + self._traffic.leader_timeout_ms)
        flags, cost = flags_of(receipt) | frames.IS_REPLICATED, cost_of(message)
        held.offers.append((message, flags, receipt.due_ms))
        held.cost += cost
        self._count(cost)
        if message.file is not None:
            self._queue.backlog.store.bodies.retain(message.file)
        if receipt.wants_commit:
            receipt.add_commit(held.committed)
            if self._proxy.offers.may_refuse(receipt):
                self._open = None  # So that it has an answer of its own.
        if leader is None:
            self.seek()
        else:
            self._proxy.offers.send(
                leader, self._batch_of(held, leader), message, flags, receipt.due_ms
            )
        if self._cost > QUEUE_CREDIT_BYTES or not self._traffic.held.has_room(0):
            receipt.add_pause(next(iter(self._held)).committed)

    def note_detached(self) -> None:
        self._leader = self._open = self._question = None
        self._retry.set(self._scheduler.now_ms)

    def seek(self) -> None:
        """Ask the leader whether it serves, if anything waits for it."""
        is_wanted = self._held or self._awaited is not None or self._queue.consumers.all
        if not is_wanted:
            self._sought_ms = 0  # Whoever comes next waits afresh.
        if self._leader is not None or self._question is not None or not is_wanted:
            return
        self._sought_ms = self._sought_ms or self._scheduler.now_ms
        ingress = self._proxy.route.ingress
        if ingress is None:
            self._try_later()
            if not self.is_worth_waiting:
                self._refuse(list(self._held))
        else:
            question = self._question = ingress.ask(frames.ATTACH, self._proxy.key, 0)
            question.answered.then(partial(self._on_attach, ingress, question))

    def offer_here(self) -> None:
        """This node leads now."""
        for held in list(self._held):
            receipt, is_refused = Receipt(), False
            receipt.wants_commit = True
            for message, flags, due_ms in held.offers[held.accepted :]:
                receipt.due_ms = due_ms
                is_refused = not accept_offer(self._queue, message, flags, receipt) or is_refused
            self._let_go(held)
            commit = receipt.commit or Future(True)
            commit.then(partial(_pass_on, commit, held.committed, is_refused))
        self.stop()

    def stop(self) -> None:
        self._retry.close()
        self._deadline.close()
        self._question = None
        for held in list(self._held):
            self._finish(held, not_found("the queue was deleted") if held.is_owed else None)
        self._wake()

    def _current_leader(self) -> PeerClient | None:
        if self._leader is not None and not self._leader.is_up:
            self._proxy.detach()
        return self._leader

    def _batch_of(self, held: _Held, leader: PeerClient) -> Batch:
        if held.batch is None:
            batch = held.batch = leader.open_batch(self._proxy.offers, self._proxy.key)
            batch.committed.then(partial(self._on_answer, held, batch, leader))
        return held.batch

    def _on_answer(self, held: _Held, batch: Batch, leader: PeerClient) -> None:
        if held.batch is not batch or held not in self._held:
            return
        held.batch, failure = None, batch.failure
        if failure is None or failure.code != ReplyCode.NOT_FOUND:
            self._finish(held, failure)
            return
        held.accepted += batch.accepted
        if self._leader is leader:
            self._proxy.detach()

    def _on_attach(self, ingress: PeerClient, question: Question) -> None:
        if question is not self._question:
            return
        if self._held and not ingress.room_to_resend.done:
            ingress.room_to_resend.then(partial(self._on_attach, ingress, question))
            return
        self._question = None
        is_early = self._scheduler.now_ms - self._sought_ms < _GRACE_MS
        if (
            question.answered.error is not None
            or not ingress.is_up
            or (is_early and any(held.batch is not None for held in self._held))
        ):
            self._try_later()
            return
        self._leader, self._open, self._sought_ms = ingress, None, 0
        for held in self._held:
            self._resend(held, ingress)
        self._proxy.subscribe_again(ingress)
        self._wake()

    def _resend(self, held: _Held, leader: PeerClient) -> None:
        held.batch, output = None, leader.sender.output
        batch, before = self._batch_of(held, leader), output.unsent_bytes()
        for message, flags, due_ms in held.offers[held.accepted :]:
            self._proxy.offers.send(leader, batch, message, flags, due_ms)
        leader.note_resent(batch, output.unsent_bytes() - before)

    def _try_later(self) -> None:
        now_ms = self._scheduler.now_ms
        pause_ms = min(_RETRY_MS_MIN + (now_ms - self._sought_ms) // 8, i64(_RETRY_MS_MAX))
        self._retry.set_if_sooner(now_ms + pause_ms)

    def _give_up_on_the_old(self) -> None:
        before_ms = self._scheduler.now_ms - self._traffic.leader_timeout_ms
        # Moves that come later fail with the first, or they would overtake it.
        ends_moves = any(held.is_owed and held.since_ms <= before_ms for held in self._held)
        self._refuse(
            [
                held
                for held in self._held
                if held.since_ms <= before_ms or (held.is_owed and ends_moves)
            ]
        )
        if self._held:
            self._deadline.set(next(iter(self._held)).since_ms + self._traffic.leader_timeout_ms)
        self._wake()

    def _refuse(self, some: list[_Held]) -> None:
        for held in some:
            if not held.is_owed:
                self._queue.discards().count(NODE_DOWN, i64(len(held.offers)) - held.accepted)
            self._finish(held, not_found(f"{self._queue.description()} has no leader that commits"))

    def _finish(self, held: _Held, failure: RefusalError | None) -> None:
        self._let_go(held)
        held.committed.fail(failure)

    def _let_go(self, held: _Held) -> None:
        del self._held[held]
        if held is self._open:
            self._open = None
        self._count(-held.cost)
        for message, _, _ in held.offers:
            if message.file is not None:
                self._queue.backlog.store.bodies.release(message.file)
        held.offers = []

    def _count(self, cost: i64) -> None:
        self._cost += cost
        self._traffic.held.used += cost

    def _wake(self) -> None:
        awaited, self._awaited = self._awaited, None
        if awaited is not None:
            awaited.resolve()


def _takes_more(held: _Held, leader: PeerClient | None) -> bool:
    if leader is None:
        return len(held.offers) < _OFFERS_MAX
    return held.batch is not None and held.batch.turn == leader.sender.turn


def _pass_on(commit: Future, to: Future, is_refused: bool) -> None:
    to.fail(precondition_failed("the queue is full") if is_refused else commit.error)
