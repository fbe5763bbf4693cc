"""Commits a transaction that involves other nodes.

A transaction whose queues are all on one and the same node is sent there whole, and is atomic.
Any other commits its publishes everywhere first, and only then its settlements. So a failure in
between may repeat a message, and never loses one. Publishes that a node has refused because it no
longer leads their queue go to the next leader.
"""

from collections.abc import Coroutine
from typing import Any, Final, final

from mypy_extensions import i64

from leveret.broker.errors import RefusalError, ReplyCode, precondition_failed
from leveret.broker.queue.queue import Queue
from leveret.broker.session.subscription import ACK, REQUEUE_ON_CLOSE
from leveret.broker.session.transaction import LEADER_CHANGED, Settlement, Transaction
from leveret.cluster.forwarding import frames
from leveret.cluster.forwarding.client.peer_client import PeerClient
from leveret.cluster.forwarding.client.queue_proxy import QueueProxy
from leveret.cluster.forwarding.client.remote_consumer import RemoteConsumer
from leveret.cluster.forwarding.handlers import Reply
from leveret.message.message import Message
from leveret.runtime.future import Future, next_turn, wait_all

_STAGED_BYTES_PER_TURN: Final = 2 << 20
_BYTES_PER_SETTLEMENT: Final = 256
_RETRY_MS_MIN: Final = 5
_RETRY_MS_MAX: Final = 5120  # The pauses double, so all of them take about 10 s.


@final
class _RemotePart:
    """The publishes and settlements of a transaction that concern one other node."""

    def __init__(self, peer: PeerClient) -> None:
        self.peer = peer
        self.publishes: list[tuple[int, bool, Message]] = []  # Queue key, is replicated, message.
        self.queues: set[Queue] = set()  # Those of the publishes.
        self.settlements: list[tuple[int, Settlement]] = []  # Consumer id, settlement.

    async def stage_publishes(self, transaction_id: i64) -> None:
        writer = self.peer.writer
        staged_bytes: i64 = 0
        for queue_key, is_replicated, message in self.publishes:
            payload = writer.prepare_message(message, None)
            frames.write_stage_publish(
                writer.begin(), transaction_id, queue_key, is_replicated, payload
            )
            staged_bytes += message.memory_bytes()
            if staged_bytes > _STAGED_BYTES_PER_TURN:
                staged_bytes = 0
                await next_turn()

    async def stage_settlements(self, transaction_id: i64) -> None:
        for count, (consumer_id, settlement) in enumerate(self.settlements, 1):
            tag, outcome = settlement.entry.position, settlement.outcome
            frames.write_stage_settle(
                self.peer.writer.begin(), transaction_id, consumer_id, tag, outcome
            )
            if count % (_STAGED_BYTES_PER_TURN // _BYTES_PER_SETTLEMENT) == 0:
                await next_turn()


@final
class DistributedCommit:
    """One commit of a transaction, across this node and others."""

    def __init__(self, transaction: Transaction) -> None:
        self._transaction = transaction
        self._parts: dict[PeerClient, _RemotePart] = {}
        self._has_local_part = False

    async def run(self) -> None:
        transaction = self._transaction
        transaction.committed_remotely.clear()
        is_atomic = await self._commit_remote_publishes()
        # The local publishes are committed without the settlements, which must come last.
        settlements, transaction.settlements = transaction.settlements, []
        try:
            await transaction.commit_locally()
        finally:
            if is_atomic:
                self._release_remote_settlements()
            else:
                transaction.settlements = settlements
        await transaction.commit_locally()
        try:
            await self._commit_remotely(publishes=False, settlements=True)
        finally:
            self._release_remote_settlements()

    async def _commit_remote_publishes(self) -> bool:
        """Follow the queues to their leaders. Return whether the settlements went along."""
        transaction, pause_ms = self._transaction, _RETRY_MS_MIN
        while True:
            while (owner_found := self._split_by_node()) is not None:
                await owner_found.wait()
            is_atomic = self._can_be_atomic()
            transaction.require_room()
            is_whole = await self._commit_remotely(publishes=True, settlements=is_atomic)
            if is_whole and not self._has_queue_left_this_node():
                return is_atomic
            if pause_ms > _RETRY_MS_MAX:
                raise precondition_failed(LEADER_CHANGED)
            await transaction.session.context.scheduler.sleep(pause_ms)
            pause_ms *= 2

    def _can_be_atomic(self) -> bool:
        queues = self._transaction.queues()
        if len(self._parts) != 1 or self._has_local_part:
            return False
        # An earlier release does not check that a queue still has only one replica.
        if self._transaction.session.context.scheduler.peer_clocks.may_be_outdated():
            return not any(queue.is_replicated for queue in queues)
        return all(queue.is_on_one_node() for queue in queues)

    def _has_queue_left_this_node(self) -> bool:
        committed = self._transaction.committed_remotely
        return any(
            not (queue.deleted or queue.is_local() or queue in committed)
            for publish in self._transaction.publishes
            for queue in publish.queues
        )

    def _split_by_node(self) -> Future | None:
        """Sort the transaction's parts by node, or return what to wait for before trying again."""
        transaction, self._parts, self._has_local_part = self._transaction, {}, False
        for publish in transaction.publishes:
            for queue in publish.queues:
                if queue.deleted or queue in transaction.committed_remotely:
                    continue
                proxy = queue.backend
                if isinstance(proxy, QueueProxy):
                    found = proxy.wait_for_owner()
                    if found is not None:
                        return found
                    part, queue_key = self._part(proxy.require_owner()), proxy.address.queue_key
                    part.publishes.append((queue_key, queue.is_replicated, publish.message))
                    part.queues.add(queue)
                else:
                    self._has_local_part = True
        for settlement in transaction.settlements:
            consumer = settlement.subscription.remote_consumer
            is_link_lost = isinstance(consumer, RemoteConsumer) and not consumer.peer.is_up
            if settlement.entry.is_stale() or is_link_lost:
                raise precondition_failed(
                    f"a message that it settles was requeued, since the link to the node of"
                    f" {settlement.subscription.queue.description()} was lost"
                )
            if isinstance(consumer, RemoteConsumer):
                self._part(consumer.peer).settlements.append((consumer.id, settlement))
            else:
                self._has_local_part = True
        return None

    def _part(self, peer: PeerClient) -> _RemotePart:
        part = self._parts.get(peer)
        if part is None:
            part = self._parts[peer] = _RemotePart(peer)
        return part

    async def _commit_remotely(self, *, publishes: bool, settlements: bool) -> bool:
        """Stage and commit the chosen halves of the transaction on every other node at once.

        Return False if a node has applied none of its publishes, since a queue has left it.
        """
        if settlements:
            self._require_same_leaders()
        commits: dict[PeerClient, Future[Reply]] = {}
        for peer, part in self._parts.items():
            if (publishes and part.publishes) or (settlements and part.settlements):
                transaction_id = peer.new_id()
                if publishes:
                    await part.stage_publishes(transaction_id)
                if settlements:
                    await part.stage_settlements(transaction_id)
                request_id = peer.new_id()
                frames.write_commit(peer.writer.begin(), request_id, transaction_id)
                commits[peer] = peer.reply_to(request_id)
        await wait_all(commits.values())
        for peer, commit in commits.items():  # Before any error, so that a partial commit shows.
            if publishes and commit.error is None:
                self._transaction.committed_remotely.update(self._parts[peer].queues)
        is_whole = True
        for peer, commit in commits.items():
            error, queues = commit.error, self._parts[peer].queues
            if publishes and queues and _is_change_of_leader(error):
                is_whole = False
                continue
            if error is not None and not peer.is_up:
                detail = f"{peer.link_lost_error().detail}; the commit may or may not have happened"
                raise RefusalError(ReplyCode.INTERNAL_ERROR, detail)
            commit.result()
        return is_whole

    def _require_same_leaders(self) -> None:
        for part in self._parts.values():
            if any(settlement.entry.is_stale() for _, settlement in part.settlements):
                raise RefusalError(
                    ReplyCode.INTERNAL_ERROR,
                    "a queue has changed its leader; the commit is partial",
                )

    def _release_remote_settlements(self) -> None:
        """Give the consumers back the prefetch credit of what their queues' owners have settled."""
        session = self._transaction.session
        for part in self._parts.values():
            settlements, part.settlements = part.settlements, []
            for _, settlement in settlements:
                if settlement.outcome == ACK:
                    session.counts.ack += 1
                # This outcome sends the owner nothing.
                settlement.subscription.settle(settlement.entry, REQUEUE_ON_CLOSE)
        session.resume_consumers()


def _is_change_of_leader(error: Exception | None) -> bool:
    return isinstance(error, RefusalError) and error.detail == LEADER_CHANGED


def distributed_commit_of(transaction: Transaction) -> Coroutine[Any, Any, None] | None:
    """Return the commit of a transaction across nodes, or None if it concerns only this node."""
    needs_other_nodes = any(
        settlement.subscription.remote_consumer is not None
        for settlement in transaction.settlements
    ) or not all(queue.is_local() and queue.is_on_one_node() for queue in transaction.queues())
    return DistributedCommit(transaction).run() if needs_other_nodes else None
