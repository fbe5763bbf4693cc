"""Commits a change to etcd, and waits until this node has applied it."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from functools import partial
from itertools import count
from typing import Any

from leveret.broker.errors import RefusalError, ReplyCode, precondition_failed
from leveret.broker.faults import stop_if_fatal
from leveret.cluster.definitions.batches import PROPOSAL_OPERATIONS_MAX, Batcher, Proposal
from leveret.cluster.errors import (
    ClusterError,
    LeaseEndedError,
    MetadataError,
    MetadataUnavailableError,
    PeerDownError,
)
from leveret.cluster.membership.members import Members
from leveret.cluster.metadata.operations import Change, Delete
from leveret.runtime.future import Future
from leveret.runtime.scheduler import Scheduler
from leveret.storage.errors import StorageError

_RETRY_SECONDS = 0.02
_UNAVAILABLE_RETRY_SECONDS = 0.2
_SHARED_ATTEMPTS = 2  # After these, a proposal gets a transaction of its own.

_log = logging.getLogger("leveret.cluster")


class RetryLaterError(Exception):
    """Raised by a plan that cannot be made until a message from another node has arrived."""


# Returns what to change in etcd, given the present state, or None if there is nothing to do.
Plan = Callable[[], Proposal | None]
# Waits for a future of the broker's. It raises if that fails, or if the broker stops first.
Wait = Callable[[Future], Awaitable[None]]


class Proposer:
    """Runs plans with optimistic concurrency: if etcd has changed meanwhile, it plans again."""

    def __init__(self, members: Members, scheduler: Scheduler, wait: Wait) -> None:
        self.wait = wait
        self._members = members
        self._mirror = members.mirror
        self._scheduler = scheduler
        self.batcher = Batcher(members)
        self._seen_revision = 0
        members.mirror.subscribe(self._on_revision)

    def start(self, work: Coroutine[Any, Any, object]) -> Future:
        """Run a coroutine as a task. Return a future for its end, which fails with its refusal."""
        finished: Future = Future()
        task = self._members.spawn(self._run(work))
        task.add_done_callback(partial(self._on_task_done, work, finished))
        return finished

    async def wait_until_applied(self) -> None:
        """Wait until the broker's definitions and the mirror's entries have the same revision."""
        while self._mirror.revision < self._seen_revision:
            await self._members.wait_applied(self._seen_revision)

    async def propose(self, plan: Plan) -> bool:
        """Commit what a plan proposes. Return False if it had nothing left to do.

        A proposal that timed out may still be applied. So each must compare what it changes, and
        each plan must recognise its own work.
        """
        async with self.time_limit():
            return await self.propose_without_limit(plan)

    @contextlib.asynccontextmanager
    async def time_limit(self) -> AsyncIterator[None]:
        """Refuse a change that takes longer than a lease, or that etcd refuses."""
        timeout = self._members.timing.node_lease
        try:
            async with asyncio.timeout(timeout):
                yield
        except TimeoutError:
            raise RefusalError(
                ReplyCode.INTERNAL_ERROR,
                f"the cluster could not agree on the change within {timeout:g} s; is etcd up?",
            ) from None
        except MetadataError as error:
            raise precondition_failed(f"etcd refused the change: {error}") from None

    async def propose_until_done(self, plan: Plan) -> None:
        """Propose with no time limit. The plan must return None once the change is unwanted."""
        while True:
            try:
                await self.propose(plan)
            except RefusalError:
                await asyncio.sleep(self._members.timing.retry_interval)
            else:
                return

    async def delete_keys(self, keys: list[str]) -> None:
        """Delete any number of keys, in as many transactions as that takes."""
        for start in range(0, len(keys), PROPOSAL_OPERATIONS_MAX):
            chunk = keys[start : start + PROPOSAL_OPERATIONS_MAX]
            await self.propose(partial(self._plan_deletes, chunk))

    def _plan_deletes(self, keys: list[str]) -> Proposal | None:
        present = [key for key in keys if key in self._mirror.entries]
        if not present:
            return None
        return Proposal(
            [self._mirror.unchanged(key) for key in present], [Delete(key) for key in present]
        )

    def _on_revision(self, revision: int, changes: list[Change]) -> None:
        self._seen_revision = revision

    async def propose_without_limit(self, plan: Plan) -> bool:
        """Propose until etcd answers. Raise `MetadataError` if it refuses."""
        members, attempts = self._members, count()
        while True:
            await self.wait_until_applied()
            try:
                proposal = plan()
                if proposal is None:
                    return False
                may_share = next(attempts) < _SHARED_ATTEMPTS
                outcome = await self.batcher.submit(proposal, may_share=may_share)
            except RetryLaterError:
                await asyncio.sleep(_RETRY_SECONDS)
            except LeaseEndedError:  # A node may serve clients before it has its next lease.
                members.node_lease.renewal_due.fire()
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
            return RefusalError(ReplyCode.NOT_FOUND, f"the queue's node is unreachable: {error}")
        except (ClusterError, StorageError):
            raise
        except Exception as error:  # As on a single node, a fault in a check stops nothing.
            if stop_if_fatal(self._scheduler, error):
                raise
            _log.exception("A change of definitions failed with an internal error.")
            return RefusalError(ReplyCode.INTERNAL_ERROR, "a fault in the broker; see its log")
        return None

    def _on_task_done(
        self,
        work: Coroutine[Any, Any, object],
        finished: Future,
        task: asyncio.Task[RefusalError | None],
    ) -> None:
        work.close()
        self._scheduler.read_clock()
        if task.cancelled():  # A client that went on waiting would hold up the stop.
            finished.fail(RefusalError(ReplyCode.CONNECTION_FORCED, "this node is stopping"))
        elif task.exception() is None:
            refusal = task.result()
            if refusal is None:
                finished.resolve()
            else:
                finished.fail(refusal)


class ChangeLock:
    """A first-come lock for changes. If one times out, those that wait behind it fail too."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._last_timeout: RefusalError | None = None  # The refusal of the last that timed out.

    @contextlib.asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        earlier = self._last_timeout
        async with self._lock:
            if self._last_timeout is not None and self._last_timeout is not earlier:
                # Otherwise each waiter would take a whole timeout of its own.
                raise RefusalError(self._last_timeout.code, self._last_timeout.detail)
            try:
                yield
            except RefusalError as refusal:
                if refusal.code == ReplyCode.INTERNAL_ERROR:
                    self._last_timeout = refusal
                raise


class CoalescedTask:
    """A task of which one run serves all the requests made before it began."""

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
