"""Waits until every node has applied the changes that this node has."""

from functools import partial

from leveret.cluster.definitions.proposer import CoalescedTask, Proposer
from leveret.cluster.definitions.transient_snapshots import SnapshotWriter
from leveret.cluster.membership.members import Members
from leveret.runtime.future import Future

_CASCADE_DEPTH_AWAITED = 8


class ChangeBarrier:
    """Delays the reply to a change until every node has applied it."""

    def __init__(self, members: Members, proposer: Proposer, snapshots: SnapshotWriter) -> None:
        self._snapshots = snapshots
        self._members = members
        self._proposer = proposer
        self._task = CoalescedTask(proposer, self._run)
        self._follow_ups: dict[Future, None] = {}

    def request(self) -> Future:
        """Return a future that is done when all nodes have every change made before this call."""
        return self._task.request()

    async def wait(self) -> None:
        await self._proposer.wait(self.request())

    def include(self, follow_up: Future) -> None:
        """Also wait for a change that another has caused, such as an exchange's auto-delete."""
        self._follow_ups[follow_up] = None
        follow_up.then(partial(self._follow_ups.pop, follow_up))

    async def _run(self) -> None:
        for _ in range(_CASCADE_DEPTH_AWAITED):  # One follow-up may cause the next.
            for follow_up in list(self._follow_ups):
                await self._proposer.wait(follow_up)
        await self._proposer.wait_until_applied()
        await self._members.barrier(self._members.mirror.revision)
        await self._members.flush()
        await self._snapshots.wait_until_known()
