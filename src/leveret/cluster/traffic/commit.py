"""The commit of a transaction that involves queues on other nodes.

One that involves a single node is sent there whole, and is atomic. Any other commits its publishes
on every node first, and only then its settlements on other nodes. So a failure in between may
repeat a message, and never loses one.
"""

from typing import Final, final

from mypy_extensions import i64

from leveret.broker.errors import Code, RefusalError, precondition_failed
from leveret.broker.ledger import Claim
from leveret.broker.queue import Queue
from leveret.broker.subscription import ABANDON, ACK
from leveret.broker.transaction import Transaction
from leveret.cluster.traffic import frames
from leveret.cluster.traffic.feed import RemoteFeed
from leveret.cluster.traffic.ingress import Ingress
from leveret.cluster.traffic.proxy import Proxy
from leveret.message.message import Message
from leveret.runtime.pending import NotYetError, Pending
from leveret.runtime.scheduler import Procedure

_WEIGHT_PER_TURN: Final = 2 << 20
_WEIGHT_PER_CLAIM: Final = 256


@final
class _Part:
    def __init__(self) -> None:
        self.offers: list[tuple[Queue, Message]] = []
        self.claims: list[Claim] = []


@final
class Commit:
    def __init__(self, transaction: Transaction, ended: Pending) -> None:
        self._transaction = transaction
        self._ended = ended
        self._parts: dict[Ingress, _Part] = {}
        self._has_local_part = False

    def run(self) -> Procedure:
        try:
            self._split()
            is_atomic = len(self._parts) == 1 and not self._has_local_part
            self._transaction.require_room()
            yield from self._send(True, is_atomic)
            if is_atomic:
                self._return_credit()
                self._transaction.claims = []
            yield from self._commit_here()
            try:
                yield from self._send(False, True)
            finally:
                self._return_credit()
        except RefusalError as refusal:
            self._ended.fail(refusal)
        else:
            self._ended.resolve()

    def _split(self) -> None:
        for publish in self._transaction.publishes:
            for queue in [queue for queue in publish.queues if not queue.deleted]:
                if isinstance(queue.remote, Proxy):
                    part = self._part(queue.remote.require_ingress())
                    part.offers.append((queue, publish.message))
                else:
                    self._has_local_part = True
        for claim in self._transaction.claims:
            feed = claim.owner.feed
            if not isinstance(feed, RemoteFeed):
                self._has_local_part = True
            elif feed.ingress.is_up:
                self._part(feed.ingress).claims.append(claim)
            else:
                raise precondition_failed(
                    f"a message that it settles was requeued, since {feed.ingress.loss().detail}"
                )

    def _part(self, ingress: Ingress) -> _Part:
        part = self._parts.get(ingress)
        if part is None:
            part = self._parts[ingress] = _Part()
        return part

    def _send(self, with_offers: bool, with_claims: bool) -> Procedure:
        answers: list[tuple[Ingress, Pending]] = []
        for ingress, part in self._parts.items():
            offers = part.offers if with_offers else []
            claims = part.claims if with_claims else []
            if offers or claims:
                number = ingress.new_number()
                yield from _stage(ingress, number, offers, claims)
                answers.append((ingress, ingress.ask(frames.COMMIT, number, 0).answered))
        yield from [answer for _, answer in answers]
        for ingress, answer in answers:
            if answer.failure is not None and not ingress.is_up:
                detail = f"{ingress.loss().detail}; the commit may or may not have happened"
                raise RefusalError(Code.INTERNAL_ERROR, detail)
            if answer.failure is not None:
                raise answer.failure

    def _commit_here(self) -> Procedure:
        while True:
            try:
                committed = self._transaction.commit_here()
            except NotYetError as delay:
                yield delay.pending
            else:
                yield committed
                return

    def _return_credit(self) -> None:
        session = self._transaction.session
        for part in self._parts.values():
            claims, part.claims = part.claims, []
            for claim in claims:
                if claim.outcome == ACK:
                    session.counts.ack += 1
                claim.owner.conclude(claim.entry, ABANDON)
        session.release_waiting()


def _stage(
    ingress: Ingress, number: i64, offers: list[tuple[Queue, Message]], claims: list[Claim]
) -> Procedure:
    sender = ingress.sender
    weight: i64 = 0
    for queue, message in offers:
        sender.send_message(frames.STAGE_OFFER, number, queue.id, 0, message, None)
        weight += message.weight()
        if weight > _WEIGHT_PER_TURN:
            weight = 0
            yield None
    for claim in claims:
        feed = claim.owner.feed
        assert isinstance(feed, RemoteFeed)
        packed = (claim.entry.position << frames.LOW_BITS) | claim.outcome
        sender.send(frames.STAGE_SETTLE, number, feed.number, packed)
        weight += _WEIGHT_PER_CLAIM
        if weight > _WEIGHT_PER_TURN:
            weight = 0
            yield None
