"""Gets a change into etcd, and waits until this node has applied it."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from functools import partial
from itertools import count
from typing import Any

from leveret.broker.errors import RefusalError, ReplyCode, precondition_failed
from leveret.broker.faults import stop_if_fatal
from leveret.cluster.definitions.batches import Batcher, Proposal
from leveret.cluster.errors import (
    ClusterError,
    LeaseEndedError,
    MetadataError,
    MetadataUnavailableError,
    PeerDownError,
)
from leveret.cluster.membership.members import Members
from leveret.cluster.metadata.operations import Change, Unchanged
from leveret.runtime.future import Future
from leveret.runtime.scheduler import Scheduler
from leveret.storage.errors import StorageError

_RETRY_SECONDS = 0.02
_UNAVAILABLE_RETRY_SECONDS = 0.2
_SHARED_ATTEMPTS = 2

_log = logging.getLogger("leveret.cluster")


class RetryLaterError(Exception):
    """A plan cannot be made until word has come from another node."""


# Looks at the present state, and says what to change. None if there is nothing to do.
Plan = Callable[[], Proposal | None]


class Proposer:
    def __init__(self, members: Members, scheduler: Scheduler) -> None:
        self._members = members
        self._scheduler = scheduler
        self.batcher = Batcher(members)
        self._seen_revision = 0
        members.mirror.subscribe(self._on_revision)

    def start(self, work: Coroutine[Any, Any, object]) -> Future:
        """Done when it is, and failed if it is refused."""
        ended = Future()
        self._members.spawn(self._run(work)).add_done_callback(partial(self._end, work, ended))
        return ended

    def unchanged(self, key: str) -> Unchanged:
        """That the key is as this node sees it, present or absent."""
        entry = self._members.mirror.entries.get(key)
        return Unchanged(key, 0 if entry is None else entry.mod_revision)

    async def wait_until_applied(self) -> None:
        """Until the broker's state and the mirror's entries are of the same revision."""
        while self._members.mirror.revision < self._seen_revision:
            await self._members.wait_applied(self._seen_revision)

    async def propose(self, plan: Plan) -> bool:
        """Plan again until a proposal goes through. False if there was nothing left to do.

        A proposal that timed out may still be applied. So each must compare what it changes, and
        each plan must recognise its own work.
        """
        patience = self._members.timing.lease
        try:
            async with asyncio.timeout(patience):
                return await self._propose(plan)
        except TimeoutError:
            raise RefusalError(
                ReplyCode.INTERNAL_ERROR,
                f"the cluster could not agree on the change within {patience:g} s; is etcd up?",
            ) from None
        except MetadataError as error:
            raise precondition_failed(f"etcd refused the change: {error}") from None

    async def propose_until_done(self, plan: Plan) -> None:
        """For as long as it takes. The plan must give None once the change is no longer wanted."""
        while True:
            try:
                await self.propose(plan)
            except RefusalError:
                await asyncio.sleep(self._members.timing.retry_interval)
            else:
                return

    def _on_revision(self, revision: int, changes: list[Change]) -> None:
        self._seen_revision = revision

    async def _propose(self, plan: Plan) -> bool:
        members, attempts = self._members, count()
        while True:
            await self.wait_until_applied()
            try:
                proposal = plan()
                if proposal is None:
                    return False
                outcome = await self.batcher.submit(proposal, next(attempts) < _SHARED_ATTEMPTS)
            except RetryLaterError:
                await asyncio.sleep(_RETRY_SECONDS)
            except LeaseEndedError:  # A node can serve before it has its next one.
                members.lease.renewal_due.fire()
                await asyncio.sleep(_RETRY_SECONDS)
            except MetadataUnavailableError:
                await asyncio.sleep(_UNAVAILABLE_RETRY_SECONDS)
            else:
                await members.wait_applied(outcome.revision)
                if outcome.succeeded:
                    return True

    async def _run(self, work: Coroutine[Any, Any, object]) -> RefusalError | None:
        try:
            await work
        except RefusalError as refusal:
            return refusal
        except PeerDownError as error:
            return RefusalError(ReplyCode.NOT_FOUND, f"the queue's home is out of reach: {error}")
        except (ClusterError, StorageError):
            raise
        except Exception as error:  # As on a single node, a fault in a check stops nothing.
            if stop_if_fatal(self._scheduler, error):
                raise
            _log.exception("A fault in Leveret on a change of definitions.")
            return RefusalError(ReplyCode.INTERNAL_ERROR, "a fault in the broker; see its log")
        return None

    def _end(
        self,
        work: Coroutine[Any, Any, object],
        ended: Future,
        task: asyncio.Task[RefusalError | None],
    ) -> None:
        """Also when it was cancelled, or a client that waits for it would hold up the stop."""
        work.close()
        self._scheduler.read_clock()
        if task.cancelled():
            ended.fail(RefusalError(ReplyCode.CONNECTION_FORCED, "this node is stopping"))
        elif task.exception() is None:
            ended.fail(task.result())


class SerialChanges:
    """Changes that are made one at a time, in the order in which they came."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._outage: RefusalError | None = None  # The last that timed out.

    @contextlib.asynccontextmanager
    async def lock(self) -> AsyncIterator[None]:
        earlier = self._outage
        async with self._lock:
            if self._outage is not None and self._outage is not earlier:
                # Each in the line would wait as long again.
                raise RefusalError(self._outage.code, self._outage.detail)
            try:
                yield
            except RefusalError as refusal:
                if refusal.code == ReplyCode.INTERNAL_ERROR:
                    self._outage = refusal
                raise


class CoalescedTask:
    """Work of which one run serves everybody who asked before it began."""

    def __init__(self, proposer: Proposer, work: Callable[[], Awaitable[None]]) -> None:
        self._proposer = proposer
        self._work = work
        self._next: Future | None = None

    def request(self) -> Future:
        if self._next is None:
            self._next = self._proposer.start(self._run())
        return self._next

    async def _run(self) -> None:
        self._next = None
        await self._work()
