"""Changes etcd's members, one step at a time, until they are those that `plan` wants.

Each node adds, promotes and replaces its own member. Only the node that runs etcd's leader removes
surplus members, so that two nodes with different views cannot each remove one.

Invariant: a member never returns without its Raft log, since it could then vote twice or undo a
commit. It is removed, and its node adds a new member, which votes only once it has caught up.
"""

import contextlib
import logging
import math
from collections.abc import Callable

from leveret.cluster.builtin_etcd.addresses import peer_url
from leveret.cluster.builtin_etcd.directory import EtcdDirectory
from leveret.cluster.builtin_etcd.discovery import StatusServer
from leveret.cluster.builtin_etcd.plan import (
    Candidate,
    ClusterView,
    Member,
    chosen_nodes,
    has_quorum_without,
    is_removable,
    successor_of,
    surplus_member,
)
from leveret.cluster.builtin_etcd.process import EtcdProcess
from leveret.cluster.errors import ClusterError
from leveret.cluster.membership.records import LIVE_PREFIX, NODE_PREFIX, MemberRecord, read_json
from leveret.cluster.metadata.etcd.admin import EtcdAdmin
from leveret.cluster.metadata.etcd.replies import EtcdMember
from leveret.cluster.metadata.mirror import MetadataMirror
from leveret.cluster.options import ClusterOptions

_FAILURES_BEFORE_REPLACING = 5
_STABLE_SECONDS = 30  # After this long without a problem, earlier failures no longer count.
_HUNG_LEASES = 3  # A member that hangs this long is restarted. It doubles with each failure.
_ADD_AGAIN_SECONDS = 30

_log = logging.getLogger("leveret.cluster")


def view_of(
    mirror: MetadataMirror, listed: list[EtcdMember], problems: dict[int, str]
) -> ClusterView:
    """Match etcd's members to the nodes."""
    records = {
        entry.key.removeprefix(NODE_PREFIX): read_json(entry, MemberRecord)
        for entry in mirror.with_prefix(NODE_PREFIX)
    }
    nodes = [
        Candidate(name, record.zone, LIVE_PREFIX + name in mirror.entries)
        for name, record in records.items()
        if record.etcd_members
    ]
    # A member has no name until it has started.
    by_url = {
        peer_url(records[node.name].host, records[node.name].port): node.name
        for node in nodes
        if node.is_live
    }
    members = [
        Member(
            member.id,
            member.name if member.name in records else by_url.get(member.peer_urls[0]),
            member.is_learner,
            problems.get(member.id, ""),
        )
        for member in listed
    ]
    wanted_count = max([record.etcd_members for record in records.values()], default=0)
    return ClusterView(nodes, members, wanted_count)


class LocalMember:
    """This node's member of etcd, whether or not it has one at present."""

    def __init__(
        self,
        options: ClusterOptions,
        admin: EtcdAdmin,
        process: EtcdProcess,
        directory: EtcdDirectory,
        status_server: StatusServer,
        now: Callable[[], float],
    ) -> None:
        self._name = options.node_name
        self._hung_seconds = _HUNG_LEASES * options.timing.node_lease
        self._admin = admin
        self._process = process
        self._directory = directory
        self._status_server = status_server
        self._now = now
        self._is_well = True
        self._changed_at = now()  # When `_is_well` last changed, or the process was restarted.
        self._may_add_at = -math.inf

    async def step(self, view: ClusterView, listed: list[EtcdMember]) -> bool:
        """Take the next step, if one is due. Return True if this node has nothing left to do."""
        process, members = self._process, {member.id: member for member in view.members}
        at_address = next((m for m in listed if process.peer_url in m.peer_urls), None)
        own = next((m for m in listed if m.name == self._name), None)
        if own is None and at_address is not None and not at_address.name:
            own = at_address
        if at_address is not None and at_address is not own:
            return await self._free_address(members[at_address.id], own, view)
        if own is None:
            return await self._step_without_member(view)
        process.other_peers = self._other_peers(listed)
        if not process.is_started:
            _log.warning("Replacing this node's member of etcd, whose data is gone or out of date.")
            await self._admin.remove(own.id)
        elif self._keeps_failing(members[own.id]) and has_quorum_without(own.id, view):
            _log.warning("Replacing this node's member of etcd: %s", process.last_error)
            if own.is_learner:  # Even a new member fails here, so let other nodes try first.
                self._may_add_at = self._now() + _ADD_AGAIN_SECONDS
            await self._admin.remove(own.id)
        elif own is not at_address:
            await self._admin.set_peer_url(own.id, process.peer_url)
        elif not own.is_learner:
            return True
        elif own.name:
            await self._admin.promote(own.id)
            _log.info("This node runs a member of etcd.")
        return False

    async def discard(self) -> None:
        """Stop any member, and set its data aside."""
        await self._process.stop()
        self._directory.discard_member()
        with contextlib.suppress(ClusterError):  # A node that starts can ask another seed.
            await self._status_server.open(self._directory.tls)

    async def _step_without_member(self, view: ClusterView) -> bool:
        if self._process.is_started:
            _log.info("This node no longer runs a member of etcd.")
            await self.discard()
        elif self._name not in chosen_nodes(view) or self._now() < self._may_add_at:
            return True
        elif not any(member.is_learner for member in view.members):  # etcd allows one at a time.
            await self._add()
        return False

    async def _free_address(
        self, holder: Member, own: EtcdMember | None, view: ClusterView
    ) -> bool:
        """Take a step towards freeing this node's address, at which another member is listed."""
        if holder.node == self._name or not view.is_live(holder.node):
            if is_removable(holder, view):  # It may be running at another address.
                await self._admin.remove(holder.id)
        elif own is None:
            return await self._step_without_member(view) if self._process.is_started else False
        elif has_quorum_without(own.id, view):
            # Two nodes may have swapped addresses, and would wait for each other.
            await self._admin.remove(own.id)
        return False

    def _keeps_failing(self, own: Member) -> bool:
        """Return whether restarts have not helped. Restart a member that hangs."""
        process, now = self._process, self._now()
        is_well = not own.problem and not own.is_learner
        if is_well != self._is_well:
            self._is_well, self._changed_at = is_well, now
        if is_well:
            if now - self._changed_at > _STABLE_SECONDS:
                process.failures = 0
            return False
        # A large database takes a while to copy, so each attempt gets longer.
        if now - self._changed_at > self._hung_seconds * 2 ** min(process.failures, 4):
            self._changed_at = now
            process.restart(f"it hangs: {own.problem or 'it does not catch up'}")
        return process.failures >= _FAILURES_BEFORE_REPLACING

    async def _add(self) -> None:
        self._directory.discard_member()
        members = await self._admin.add_learner(self._process.peer_url)
        await self._status_server.close()
        self._process.start(self._other_peers(members))
        self._changed_at = self._now()

    def _other_peers(self, listed: list[EtcdMember]) -> dict[str, str]:
        urls = {f"{member.id:x}": member.peer_urls[0] for member in listed}
        return {name: url for name, url in urls.items() if url != self._process.peer_url}


async def remove_surplus(leader: EtcdAdmin, leader_id: int, view: ClusterView) -> None:
    """Remove one member that is not wanted, if there is one, through etcd's leader."""
    surplus = surplus_member(view)
    if surplus is not None and surplus.id != leader_id:
        await leader.remove(surplus.id)
        _log.info("Removed etcd's member on %s.", surplus.node or "a forgotten node")
    elif surplus is not None and (successor := successor_of(leader_id, view)) is not None:
        await leader.transfer_leadership(successor.id)
