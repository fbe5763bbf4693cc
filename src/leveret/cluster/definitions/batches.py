"""Sends proposals to etcd: a few transactions at a time, and many proposals in each."""

import asyncio
from collections import deque
from dataclasses import dataclass

from leveret.cluster.definitions import keys
from leveret.cluster.errors import MetadataError
from leveret.cluster.membership.generations import is_generation
from leveret.cluster.membership.members import Members
from leveret.cluster.metadata.operations import (
    OPERATIONS_MAX,
    TXN_BYTES_MAX,
    Compare,
    Delete,
    NoneNewer,
    NotOlder,
    Put,
    TxnResult,
    revision_of,
)

PROPOSAL_OPERATIONS_MAX = OPERATIONS_MAX - 3  # Leaves room for the guards and the change markers.

_TRANSACTIONS_AT_ONCE = 8
_OPERATION_BYTES = 2048  # Room for a key.


@dataclass(frozen=True)
class Proposal:
    """Changes to etcd that are made only if all the compares hold."""

    compares: list[Compare]
    changes: list[Put | Delete]


class ProposalBatch:
    """Proposals that succeed or fail together. None writes what another compares or writes."""

    def __init__(self) -> None:
        self.compares: list[Compare] = []
        self.changes: list[Put | Delete] = []
        self._compared: set[Compare] = set()
        self._bytes = 0
        self._written: set[str] = set()
        self._touched: set[str] = set()
        self._prefixes: tuple[str, ...] = ()

    def add(self, proposal: Proposal) -> bool:
        """Add a proposal, and return whether it fitted. The first one always fits."""
        compares = [compare for compare in proposal.compares if compare not in self._compared]
        changes = proposal.changes
        written = {change.key for change in changes}
        touched = written | {
            compare.prefix if isinstance(compare, NoneNewer) else compare.key
            for compare in proposal.compares
        }
        prefixes = (
            *[compare.prefix for compare in proposal.compares if isinstance(compare, NoneNewer)],
            *[change.key for change in changes if isinstance(change, Delete) and change.prefix],
        )
        size = self._bytes + _OPERATION_BYTES * (len(compares) + len(changes))
        size += sum(len(change.value) for change in changes if isinstance(change, Put))
        operations = max(len(self.compares) + len(compares), len(self.changes) + len(changes))
        if self.changes and (
            operations > PROPOSAL_OPERATIONS_MAX
            or size > TXN_BYTES_MAX // 2
            or written & self._touched
            or touched & self._written
            or _any_under(self._prefixes, touched)
            or _any_under(prefixes, self._touched)
        ):
            return False
        self.compares += compares
        self._compared.update(compares)
        self.changes += changes
        self._bytes = size
        self._written |= written
        self._touched |= touched
        self._prefixes += prefixes
        return True


class Batcher:
    """Packs waiting proposals into transactions, and keeps a few of those in flight."""

    def __init__(self, members: Members) -> None:
        self._members = members
        self._mirror = members.mirror
        self._waiting: deque[tuple[Proposal, bool, asyncio.Future[TxnResult]]] = deque()
        self._senders = 0

    def submit(self, proposal: Proposal, *, may_share: bool) -> asyncio.Future[TxnResult]:
        """Queue a proposal. If it may share a transaction, another's compare may fail it."""
        result: asyncio.Future[TxnResult] = asyncio.get_running_loop().create_future()
        self._waiting.append((proposal, may_share, result))
        if self._senders < _TRANSACTIONS_AT_ONCE:
            self._senders += 1
            self._members.spawn(self._send_waiting())
        return result

    async def _send_waiting(self) -> None:
        while self._waiting:
            batch, results = self._next_batch()
            if not results:
                break
            # This compare keeps writes out of an etcd that was restored, until it is repaired.
            is_current = NotOlder(keys.CHANGED, revision_of(self._mirror.entries.get(keys.CHANGED)))
            guards = [is_current, is_generation(self._members.generation)]
            try:
                outcome = await self._members.metadata.txn(
                    [*batch.compares, *guards], [*batch.changes, *self._change_markers(batch)]
                )
            except MetadataError as error:
                for result in [result for result in results if not result.done()]:
                    result.set_exception(error)
            else:
                for result in [result for result in results if not result.done()]:
                    result.set_result(outcome)
        self._senders -= 1

    def _change_markers(self, batch: ProposalBatch) -> list[Put]:
        """Return the writes by which a node can tell later that etcd has lost this batch."""
        kinds = (*keys.DEFINITIONS, keys.REPLICA_GROUPS)
        if not any(change.key.startswith(kinds) for change in batch.changes):
            return [keys.MARK_CHANGED]
        return [keys.MARK_CHANGED, Put(keys.changed_by_key(self._members.local_name), b"")]

    def _next_batch(self) -> tuple[ProposalBatch, list[asyncio.Future[TxnResult]]]:
        batch, results = ProposalBatch(), list[asyncio.Future[TxnResult]]()
        while self._waiting:
            proposal, may_share, result = self._waiting[0]
            if result.done():  # Its caller has given up.
                self._waiting.popleft()
                continue
            if (results and not may_share) or not batch.add(proposal):
                break
            results.append(self._waiting.popleft()[2])
            if not may_share:
                break
        return batch, results


def _any_under(prefixes: tuple[str, ...], keys: set[str]) -> bool:
    return bool(prefixes) and any(key.startswith(prefixes) for key in keys)
