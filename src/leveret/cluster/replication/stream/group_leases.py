"""The leader's side of single-active-consumer groups whose members are on several nodes.

Invariant: a member is activated only once every other has stopped, or has outlived its lease.

A node reports all its members, and the answer grants some of them a lease that counts from the
making of the report. The answer waits for a commit, which proves that this node led after that. So
every lease of an earlier leader ends within one lease of this leader's first commit.
"""

from collections.abc import Callable
from functools import partial

from leveret.broker.stream.groups import GroupMember, Groups
from leveret.cluster.replication.stream_requests import MemberReport
from leveret.message.table import to_text
from leveret.runtime.future import Future
from leveret.runtime.scheduler import Scheduler, Timer

_MARGIN = 1.1  # For clocks that run at different rates, and for the last delivery to leave.


class _ReportedMember(GroupMember):
    """Stands in a group for a consumer of some node, which may be this one."""

    def __init__(self, report: MemberReport, prompt: Callable[[], None]) -> None:
        super().__init__(to_text(report.group), report.partition, report.priority)
        self.is_active = report.may_deliver
        self.stopped = Future(done=True)
        self._prompt = prompt

    def activate(self) -> None:
        self._prompt()

    def deactivate(self) -> Future:
        self.stopped = Future()
        self._prompt()
        return self.stopped


class GroupLeases:
    """Keeps the members that the nodes have reported in a stream's groups, for one epoch."""

    def __init__(
        self,
        scheduler: Scheduler,
        groups: Groups,
        lease_ms: int,
        commit: Callable[[], Future],
        prompt: Callable[[str], None],
    ) -> None:
        self._scheduler = scheduler
        self._groups = groups
        self._wait_ms = round(_MARGIN * lease_ms)
        self._commit = commit
        self._prompt = prompt  # Asks a node for a report.
        self._members: dict[str, dict[int, _ReportedMember]] = {}  # By node, and by id.
        self._expiries: dict[str, Timer] = {}

    def wait_out_earlier_leases(self) -> None:
        """Activate nobody while a member may still be active by a grant of an earlier leader."""
        self._groups.reserve_until(self._scheduler.sleep(self._wait_ms))

    async def report(self, node: str, reports: list[MemberReport]) -> list[int]:
        """Take a node's members. Return the ids of those that may be active for one lease."""
        self._set_members(node, reports)
        if any(report.group for report in reports):  # A mere reader must not cost a sync.
            await self._commit()
        return [key for key, member in self._members.get(node, {}).items() if member.is_active]

    def readers_by_node(self) -> dict[str, int]:
        """Count each node's readers. Every reader is reported once with no group."""
        return {
            node: sum(not member.group for member in members.values())
            for node, members in self._members.items()
        }

    def close(self) -> None:
        for timer in self._expiries.values():
            timer.close()
        self._members, self._expiries = {}, {}

    def _set_members(self, node: str, reports: list[MemberReport]) -> None:
        former, members = self._members.pop(node, {}), {}
        for report in reports:
            member = former.pop(report.id, None)
            if member is None:
                member = _ReportedMember(report, partial(self._prompt, node))
                self._groups.join(member)
            elif not report.may_deliver and not member.stopped.done:
                # A node has one report under way at a time, so no grant is on its way to it.
                member.stopped.resolve()
            members[report.id] = member
        for member in former.values():
            self._groups.leave(member)
        if node in self._expiries:
            self._expiries.pop(node).close()
        if members:
            self._members[node] = members
            expiry = Timer(self._scheduler, partial(self._set_members, node, []), steady=True)
            expiry.set(self._scheduler.now_ms + self._wait_ms)
            self._expiries[node] = expiry
