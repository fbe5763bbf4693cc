"""Changes a temporary definition through etcd or, while etcd takes no write, among the nodes.

These are temporary: a queue that is not stored; an unreplicated queue with auto-delete or
`x-expires`, and its bindings; and an exchange that is transient or auto-delete, but not delayed.
"""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from functools import partial

from leveret.broker.binding import Destination
from leveret.broker.queue.queue import Queue
from leveret.broker.routing.exchange import DELAYED_EXCHANGE_TYPE, Exchange
from leveret.cluster.definitions import keys
from leveret.cluster.definitions.batches import Proposal
from leveret.cluster.definitions.proposer import Plan, Proposer, RetryLaterError
from leveret.cluster.definitions.provisional import ProvisionalDefinitions, TemporaryRecord
from leveret.cluster.definitions.reservations import Intent, Purpose, Reservations
from leveret.cluster.errors import MetadataError
from leveret.cluster.membership.members import Members
from leveret.cluster.replication_policy import replication_policy_of
from leveret.runtime.future import Future

_ETCD_PATIENCE_SECONDS = 0.5
_RETRY_SECONDS = 0.02
_ARGUMENT_BYTES_MAX = 64 * 1024  # What is made without etcd must be sure to fit into it.


def is_temporary_exchange(exchange: Exchange) -> bool:
    return exchange.type != DELAYED_EXCHANGE_TYPE and (exchange.auto_delete or not exchange.stored)


def is_temporary_queue(queue: Destination) -> bool:
    if not isinstance(queue, Queue) or queue.is_replicated or replication_policy_of(queue):
        return False
    return queue.auto_delete or queue.options.expires_ms is not None


class TemporaryChanges:
    """Chooses between etcd and the other nodes for each change."""

    def __init__(
        self,
        members: Members,
        proposer: Proposer,
        provisional: ProvisionalDefinitions,
        reservations: Reservations,
    ) -> None:
        self._members = members
        self._proposer = proposer
        self.provisional = provisional
        self.reservations = reservations
        self._asking: set[str] = set()  # Keys.
        provisional.when_known = self._when_released

    async def propose(self, intent: Intent, plan: Plan) -> bool:
        """Commit a change that only etcd can make, but that may contend with a temporary one."""
        with self._resolving(intent):
            return await self._proposer.propose(partial(self._plan, intent, plan))

    async def create(
        self,
        intent: Intent,
        plan: Plan,
        record: TemporaryRecord,
        is_still_needed: Callable[[], bool],
    ) -> None:
        if len(record.arguments) > _ARGUMENT_BYTES_MAX:
            await self.propose(intent, plan)
        else:
            create = partial(self.provisional.create, intent.key, record)
            await self.commit(intent, plan, is_still_needed, create)

    async def commit(
        self,
        intent: Intent,
        plan: Plan,
        is_still_needed: Callable[[], bool],
        change: Callable[[], object],
    ) -> bool:
        """Commit `plan` to etcd or, while etcd takes no write, call `change` if the nodes agree.

        Return False if there was nothing left to do. `is_still_needed` may refuse, as a plan does.
        """
        with self._resolving(intent):
            async with self._proposer.time_limit():
                while True:
                    if self.provisional.is_etcd_stalled and self._can_agree():
                        outcome = await self._try_nodes(intent, is_still_needed, change)
                    else:
                        outcome = await self._try_etcd(partial(self._plan, intent, plan))
                    if outcome is not None:
                        return outcome

    def _can_agree(self) -> bool:
        return self.provisional.has_room() and self.reservations.links() is not None

    def _when_released(self, key: str) -> Future:
        return self._proposer.start(self.reservations.wait_until_released(key))

    # Through etcd

    @contextlib.contextmanager
    def _resolving(self, intent: Intent) -> Iterator[None]:
        """On exit, mark a change as no longer in doubt, or rewrite the fence if it still is."""
        is_resolved = False
        try:
            yield
            is_resolved = not self.provisional.is_etcd_stalled
        finally:
            if is_resolved:
                self.reservations.remove_doubt(intent)
            elif self.reservations.is_in_doubt(intent):
                self.provisional.write_fence()

    def _plan(self, intent: Intent, plan: Plan) -> Proposal | None:
        if self.reservations.is_reserved(intent.key):
            raise RetryLaterError
        proposal = plan()
        is_create = intent.purpose is Purpose.CREATE
        if proposal is None or (is_create and self.provisional.is_superseded(intent.record_id)):
            return None
        if self.provisional.is_outdated(intent.key):
            raise RetryLaterError
        proposal.compares.append(self._members.mirror.unchanged(keys.FENCE))
        if any(change.key == intent.key for change in proposal.changes):  # A late claim is no harm.
            self.reservations.add_doubt(intent)
        return proposal

    async def _try_etcd(self, plan: Plan) -> bool | None:
        """Propose until that is done. Return None if the nodes should take over."""
        try:
            async with asyncio.timeout(None) as patience:
                watchdog = self._members.spawn(self._expire_when_stalled(patience))
                try:
                    return await self._proposer.propose_without_limit(plan)
                finally:
                    watchdog.cancel()
        except TimeoutError:
            pass
        except MetadataError:  # It may be full.
            if not self._can_agree():
                raise
        self.provisional.note_stall()
        return None

    async def _expire_when_stalled(self, patience: asyncio.Timeout) -> None:
        mirror, revision = self._members.mirror, None
        while revision != mirror.revision or not self._can_agree():
            revision = mirror.revision
            await asyncio.sleep(_ETCD_PATIENCE_SECONDS)
        patience.reschedule(0)

    # Among the nodes

    async def _try_nodes(
        self, intent: Intent, is_still_needed: Callable[[], bool], change: Callable[[], object]
    ) -> bool | None:
        """Make the change on all nodes. Return None if one of them refuses."""
        key, reservations = intent.key, self.reservations
        await reservations.wait_until_released(key)
        if key not in self._asking and not reservations.is_reserved(key):
            if not is_still_needed():
                return False
            self._asking.add(key)
            try:
                with reservations.releasing(key) as asked:
                    rivals = await reservations.reserve(intent, asked)
                    if rivals is not None and is_still_needed():
                        for record_id in rivals:
                            self.provisional.delete(key, record_id)
                        change()
                        await self._wait_until_known()
                        return True
            finally:
                self._asking.remove(key)
        await asyncio.sleep(_RETRY_SECONDS)
        return None

    async def _wait_until_known(self) -> None:
        """Wait until every node has the changes so far, or else can get them from etcd."""
        while not await self.reservations.has_reached_all():
            if self.provisional.is_written():
                return await self._members.barrier(self._members.mirror.revision)
            await self._members.monitor.changed.wait()
