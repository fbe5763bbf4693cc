"""A node's side of a stream's single-active-consumer groups. `group_leases.py` is the leader's.

Invariant: a member is active only under a lease. So one that is cut off from the leader has stopped
before another starts, and one whose node soon finds the next leader never notices the failover.
"""

from collections.abc import Callable
from functools import partial

from leveret.broker.stream.groups import GroupMember
from leveret.cluster.replication.stream_requests import MemberReport
from leveret.message.table import to_bytes
from leveret.runtime.future import Future
from leveret.runtime.scheduler import Scheduler, Timer

_REPORTS_PER_LEASE = 4


class GroupMembers:
    """Reports this node's members to the leader, and starts and stops them by its answers."""

    def __init__(
        self,
        scheduler: Scheduler,
        lease_ms: int,
        new_id: Callable[[], int],
        send: Callable[[list[MemberReport]], Future[list[int]]],
    ) -> None:
        self._scheduler = scheduler
        self._lease_ms = lease_ms
        self._new_id = new_id
        self._send = send
        self._ids: dict[GroupMember, int] = {}  # In the order of joining.
        self._stopping: set[GroupMember] = set()
        self._is_reporting = False
        self._is_outdated = False  # Something has changed since the last report was made.
        self._next_answer = Future()  # Of the report that has yet to be made.
        self._next_report = Timer(scheduler, self._report, steady=True)
        self._expiry = Timer(scheduler, partial(self._activate_only, set()), steady=True)

    def join(self, member: GroupMember) -> None:
        if member not in self._ids:
            self._ids[member] = self._new_id()
            self.report_soon()

    def leave(self, member: GroupMember) -> None:
        if self._ids.pop(member, None) is not None:
            self.report_soon()

    def report_soon(self) -> None:
        self._is_outdated = True
        if not self._is_reporting:
            self._next_report.set_if_sooner(self._scheduler.now_ms)

    def reported(self) -> Future:
        """Return a future that is done when a new report has been answered, or has failed."""
        self.report_soon()
        return self._next_answer

    def close(self) -> None:
        self._ids = {}
        self._next_answer.resolve()
        self._next_report.close()
        self._expiry.close()

    def _report(self) -> None:
        self._is_reporting, self._is_outdated = True, False
        reports = [
            MemberReport(
                key,
                to_bytes(member.group),
                member.partition,
                member.priority,
                may_deliver=member.is_active or member in self._stopping,
            )
            for member, key in self._ids.items()
        ]
        answer, answered, self._next_answer = self._send(reports), self._next_answer, Future()
        answer.then(answered.resolve)
        answer.then(partial(self._on_answered, answer, self._scheduler.now_ms))

    def _on_answered(self, answer: Future[list[int]], made_ms: int) -> None:
        now_ms, until_ms = self._scheduler.now_ms, made_ms + self._lease_ms
        if answer.error is None and now_ms < until_ms:
            self._expiry.set(until_ms)
            self._activate_only(set(answer.result()))
        self._is_reporting = False
        if self._is_outdated and answer.error is None:
            self._next_report.set(now_ms)
        elif self._ids or self._is_outdated:
            self._next_report.set(made_ms + self._lease_ms // _REPORTS_PER_LEASE)

    def _activate_only(self, granted: set[int]) -> None:
        for member, key in list(self._ids.items()):
            if member not in self._ids or member in self._stopping:
                continue
            if key in granted and not member.is_active:
                member.is_active = True
                member.activate()
            elif key not in granted and member.is_active:
                member.is_active = False
                self._stopping.add(member)
                member.deactivate().then(partial(self._on_stopped, member))

    def _on_stopped(self, member: GroupMember) -> None:
        self._stopping.discard(member)
        self.report_soon()
