"""The commit of a transaction that involves other nodes.

One whose queues are unreplicated and share a node is sent there whole, and is atomic. Any other
commits its publishes everywhere first, and only then its settlements. So a failure in between may
repeat a message, and never loses one.
"""

from collections.abc import Callable
from typing import Final, final

from mypy_extensions import i64

from leveret.broker.errors import RefusalError, ReplyCode, precondition_failed
from leveret.broker.session.subscription import ACK, REQUEUE_ON_CLOSE
from leveret.broker.session.transaction import Transaction
from leveret.broker.session.unacked import Settlement
from leveret.cluster.forwarding import frames
from leveret.cluster.forwarding.client.peer_client import PeerClient
from leveret.cluster.forwarding.client.queue_proxy import QueueProxy
from leveret.cluster.forwarding.client.remote_consumer import PeerConsumer
from leveret.message.message import Message
from leveret.runtime.future import Future, NotYetError
from leveret.runtime.scheduler import Procedure

_WEIGHT_PER_TURN: Final = 2 << 20
_WEIGHT_PER_CLAIM: Final = 256

_Offer = tuple[int, bool, Message]  # The queue, and whether it is replicated.


@final
class _Part:
    def __init__(self) -> None:
        self.offers: list[_Offer] = []
        self.claims: list[tuple[int, Settlement]] = []  # Each after the number of its feed.


@final
class DistributedCommit:
    def __init__(self, transaction: Transaction, ended: Future) -> None:
        self._transaction = transaction
        self._ended = ended
        self._parts: dict[PeerClient, _Part] = {}
        self._has_local_part = False

    def run(self) -> Procedure:
        transaction = self._transaction
        try:
            yield from _patiently(self._split)
            is_atomic = len(self._parts) == 1 and not self._has_local_part
            is_atomic = is_atomic and not any(queue.is_replicated for queue in transaction.queues())
            transaction.require_room()
            yield from self._send(True, is_atomic)
            claims, transaction.settlements = transaction.settlements, []
            try:
                yield from self._commit_here()
            finally:
                transaction.settlements = [] if is_atomic else claims
                if is_atomic:
                    self._return_credit()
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
        transaction, self._parts, self._has_local_part = self._transaction, {}, False
        transaction.committed_remotely.clear()
        for publish in transaction.publishes:
            for queue in [queue for queue in publish.queues if not queue.deleted]:
                if isinstance(queue.remote, QueueProxy):
                    queue.require_known_to_owner()
                    part = self._part(queue.remote.require_ingress())
                    part.offers.append((queue.remote.key, queue.is_replicated, publish.message))
                    transaction.committed_remotely.add(queue)
                else:
                    self._has_local_part = True
        for claim in transaction.settlements:
            feed = claim.subscription.remote_consumer
            if claim.entry.is_stale() or (
                isinstance(feed, PeerConsumer) and not feed.ingress.is_up
            ):
                raise precondition_failed(
                    f"a message that it settles was requeued, since the link to the home of"
                    f" {claim.subscription.queue.description()} was lost"
                )
            if isinstance(feed, PeerConsumer):
                self._part(feed.ingress).claims.append((feed.number, claim))
            else:
                self._has_local_part = True

    def _part(self, ingress: PeerClient) -> _Part:
        part = self._parts.get(ingress)
        if part is None:
            part = self._parts[ingress] = _Part()
        return part

    def _send(self, with_offers: bool, with_claims: bool) -> Procedure:
        answers: list[tuple[PeerClient, Future]] = []
        for part in self._parts.values() if with_claims else ():
            if any(claim.entry.is_stale() for _, claim in part.claims):
                raise RefusalError(
                    ReplyCode.INTERNAL_ERROR,
                    "a queue has changed its leader; the commit is partial",
                )
        for ingress, part in self._parts.items():
            offers = part.offers if with_offers else []
            claims = part.claims if with_claims else []
            if offers or claims:
                number = ingress.new_number()
                yield from _stage(ingress, number, offers, claims)
                answers.append((ingress, ingress.ask(frames.COMMIT, number, 0).answered))
        yield from [answer for _, answer in answers]
        for ingress, answer in answers:
            if answer.error is not None and not ingress.is_up:
                detail = f"{ingress.loss().detail}; the commit may or may not have happened"
                raise RefusalError(ReplyCode.INTERNAL_ERROR, detail)
            if answer.error is not None:
                raise answer.error

    def _commit_here(self) -> Procedure:
        commits: list[Future] = []
        yield from _patiently(lambda: commits.append(self._transaction.commit_locally()))
        yield commits[0]
        if commits[0].error is not None:
            raise commits[0].error

    def _return_credit(self) -> None:
        session = self._transaction.session
        for part in self._parts.values():
            claims, part.claims = part.claims, []
            for _, claim in claims:
                if claim.outcome == ACK:
                    session.counts.ack += 1
                claim.subscription.settle(claim.entry, REQUEUE_ON_CLOSE)
        session.resume_consumers()


def _patiently(call: Callable[[], None]) -> Procedure:
    while True:
        try:
            call()
        except NotYetError as delay:
            yield delay.pending
        else:
            return


def _stage(
    ingress: PeerClient, number: i64, offers: list[_Offer], claims: list[tuple[int, Settlement]]
) -> Procedure:
    sender = ingress.sender
    weight: i64 = 0
    for key, is_replicated, message in offers:
        sender.send_message(frames.STAGE_OFFER, number, key, int(is_replicated), message, None)
        weight += message.memory_bytes()
        if weight > _WEIGHT_PER_TURN:
            weight = 0
            yield None
    for feed, claim in claims:
        packed = (claim.entry.position << frames.LOW_BITS) | claim.outcome
        sender.send(frames.STAGE_SETTLE, number, feed, packed)
        weight += _WEIGHT_PER_CLAIM
        if weight > _WEIGHT_PER_TURN:
            weight = 0
            yield None
