"""Gets a change into etcd, and waits until this node has applied it."""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from leveret.broker.errors import Code, RefusalError, precondition_failed
from leveret.cluster.errors import EtcdError, EtcdUnavailableError, PeerDownError
from leveret.cluster.etcd.operations import (
    OPERATIONS_MAX,
    TXN_BYTES_MAX,
    Change,
    Compare,
    Delete,
    Outcome,
    Put,
    Unchanged,
)
from leveret.cluster.membership.members import Members
from leveret.runtime.pending import Pending
from leveret.runtime.scheduler import Scheduler

_RETRY_SECONDS = 0.02
_UNAVAILABLE_RETRY_SECONDS = 0.2
_OPERATION_BYTES = 1024  # Room for a key.


@dataclass(frozen=True)
class Proposal:
    compares: list[Compare]
    changes: list[Put | Delete]


class TooSoonError(Exception):
    """A plan cannot be made until word has come from another node."""


# Looks at the present state, and says what to change. None if there is nothing to do.
Plan = Callable[[], Proposal | None]
_Waiting = tuple[Proposal, asyncio.Future[Outcome]]


class Proposer:
    def __init__(self, members: Members, scheduler: Scheduler) -> None:
        self._members = members
        self._scheduler = scheduler
        self._waiting: list[_Waiting] = []
        self._seen = 0
        members.mirror.subscribe(self._note_revision)

    def start(self, work: Coroutine[Any, Any, object]) -> Pending:
        """Done when it is, and failed if it is refused."""
        ended = Pending()
        self._members.spawn(self._run(work, ended))
        return ended

    def unchanged(self, key: str) -> Unchanged:
        """That the key is as this node sees it, present or absent."""
        entry = self._members.mirror.entries.get(key)
        return Unchanged(key, 0 if entry is None else entry.mod_revision)

    async def caught_up(self) -> None:
        """Until the broker's state and the mirror's entries are of the same revision."""
        while self._members.mirror.revision < self._seen:
            await self._members.applied(self._seen)

    async def agree(self, plan: Plan) -> bool:
        """Plan again until a proposal goes through. False if there was nothing left to do.

        A proposal that timed out may still be applied. So each must compare what it changes, and
        each plan must recognise its own work.
        """
        patience = self._members.timing.lease
        try:
            async with asyncio.timeout(patience):
                return await self._agree(plan)
        except TimeoutError:
            raise RefusalError(
                Code.INTERNAL_ERROR,
                f"the cluster could not agree on the change within {patience:g} s; is etcd up?",
            ) from None
        except EtcdError as error:
            raise precondition_failed(f"etcd refused the change: {error}") from None

    def _note_revision(self, revision: int, changes: list[Change]) -> None:
        self._seen = revision

    async def _agree(self, plan: Plan) -> bool:
        members = self._members
        while True:
            await self.caught_up()
            try:
                proposal = plan()
                if proposal is None:
                    return False
                outcome = await self._submit(proposal)
            except TooSoonError:
                await asyncio.sleep(_RETRY_SECONDS)
            except EtcdUnavailableError:
                await asyncio.sleep(_UNAVAILABLE_RETRY_SECONDS)
            else:
                await members.applied(outcome.revision)
                if outcome.succeeded:
                    return True

    async def _run(self, work: Coroutine[Any, Any, object], ended: Pending) -> None:
        failure: RefusalError | None = None
        try:
            await work
        except RefusalError as refusal:
            failure = refusal
        except PeerDownError as error:
            failure = RefusalError(Code.NOT_FOUND, f"the queue's home is out of reach: {error}")
        self._scheduler.read_clock()
        ended.fail(failure)

    def _submit(self, proposal: Proposal) -> asyncio.Future[Outcome]:
        """Proposals that are made together share a transaction."""
        if not self._waiting:
            self._members.spawn(self._send_waiting())
        outcome: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
        self._waiting.append((proposal, outcome))
        return outcome

    async def _send_waiting(self) -> None:
        waiting, self._waiting = self._waiting, []
        await asyncio.gather(*map(self._send, _in_batches(waiting)))

    async def _send(self, batch: list[_Waiting]) -> None:
        compares = [compare for proposal, _ in batch for compare in proposal.compares]
        changes = [change for proposal, _ in batch for change in proposal.changes]
        try:
            outcome = await self._members.etcd.txn(compares, changes)
        except EtcdError as error:
            for future in [future for _, future in batch if not future.done()]:
                future.set_exception(error)
            return
        if not outcome.succeeded and len(batch) > 1:  # Only one of them may be at fault.
            await asyncio.gather(*[self._send([each]) for each in batch if not each[1].done()])
            return
        for future in [future for _, future in batch if not future.done()]:
            future.set_result(outcome)


def _in_batches(waiting: list[_Waiting]) -> list[list[_Waiting]]:
    """Only proposals that put one key each can share, and only if none compares another's key."""
    alone: list[list[_Waiting]] = []
    shared: list[list[_Waiting]] = []
    written: set[str] = set()
    compared: set[str] = set()
    operations = size = 0
    for each in waiting:
        compares, (change, *more) = each[0].compares, each[0].changes
        if more or not isinstance(change, Put):
            alone.append([each])
            continue
        keys = {getattr(compare, "key", "") for compare in compares} | {change.key}
        operations += max(len(compares), 1)
        size += len(change.value) + _OPERATION_BYTES * (1 + len(compares))
        is_full = operations > OPERATIONS_MAX or size > TXN_BYTES_MAX // 2
        if not shared or is_full or change.key in compared or keys & written:
            shared.append([])
            written, compared = set(), set()
            operations, size = max(len(compares), 1), len(change.value) + _OPERATION_BYTES
        shared[-1].append(each)
        written.add(change.key)
        compared |= keys
    return alone + shared
