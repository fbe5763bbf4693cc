"""Changes etcd's members, one step at a time, until they are those that `plan` wants.

Each node adds, promotes and replaces its own member. Only the node that runs etcd's leader removes
other members, so that two nodes with different views cannot each remove one.

Invariant: a member never returns without its Raft log, since it could then vote twice or undo a
commit. It is removed, and its node adds a new member, which votes only once it has caught up.
"""

import contextlib
import logging

from leveret.cluster.builtin_etcd.addresses import peer_url
from leveret.cluster.builtin_etcd.directory import EtcdDirectory
from leveret.cluster.builtin_etcd.discovery import StatusServer
from leveret.cluster.builtin_etcd.plan import Candidate, Member, chosen_nodes, surplus_member
from leveret.cluster.builtin_etcd.process import EtcdProcess
from leveret.cluster.errors import ClusterError
from leveret.cluster.membership.records import LIVE_PREFIX, NODE_PREFIX, MemberRecord, read_json
from leveret.cluster.metadata.etcd.admin import EtcdAdmin
from leveret.cluster.metadata.etcd.replies import EtcdMember
from leveret.cluster.metadata.mirror import MetadataMirror

_EXITS_BEFORE_REPLACING = 5

_log = logging.getLogger("leveret.cluster")


class ClusterView:
    """The nodes and etcd's members at one moment, matched to each other."""

    def __init__(self, mirror: MetadataMirror, listed: list[EtcdMember]) -> None:
        records = {
            entry.key.removeprefix(NODE_PREFIX): read_json(entry, MemberRecord)
            for entry in mirror.with_prefix(NODE_PREFIX)
        }
        self.nodes = [
            Candidate(name, record.zone, LIVE_PREFIX + name in mirror.entries)
            for name, record in records.items()
            if record.etcd_members
        ]
        self.live = {node.name for node in self.nodes if node.is_live}
        self.wanted_count = max(record.etcd_members for record in records.values())
        # A member has no name until it has started.
        by_url = {
            peer_url(records[name].host, records[name].port): name for name in sorted(self.live)
        }
        self.members = [
            Member(
                member.id,
                member.name if member.name in records else by_url.get(member.peer_urls[0]),
                member.is_learner,
            )
            for member in listed
        ]
        self.chosen = chosen_nodes(self.nodes, self.members, self.wanted_count)

    def successor_of(self, leader: int) -> Member | None:
        """Return a running voter that can take over from etcd's leader."""
        others = [
            member
            for member in self.members
            if member.id != leader and not member.is_learner and member.node in self.live
        ]
        return min(others, key=lambda member: member.node not in self.chosen, default=None)


class LocalMember:
    """This node's member of etcd, whether or not it has one at present."""

    def __init__(
        self,
        node_name: str,
        admin: EtcdAdmin,
        process: EtcdProcess,
        directory: EtcdDirectory,
        status_server: StatusServer,
    ) -> None:
        self._name = node_name
        self._admin = admin
        self._process = process
        self._directory = directory
        self._status_server = status_server

    async def step(self, view: ClusterView, listed: list[EtcdMember]) -> bool:
        """Take the next step, if one is due. Return True if this node has nothing left to do."""
        process = self._process
        # A member at this node's address cannot be running, whichever node it belonged to.
        own = next(
            (m for m in listed if m.name == self._name or process.peer_url in m.peer_urls), None
        )
        if process.is_started and own is None:
            _log.info("This node no longer runs a member of etcd.")
            await self._discard()
        elif own is None:
            if self._name not in view.chosen:
                return True
            if not any(member.is_learner for member in listed):  # etcd allows one at a time.
                await self._add()
        elif not process.is_started:
            _log.warning("Replacing this node's member of etcd, whose data is gone.")
            await self._admin.remove(own.id)
        elif process.exits_in_a_row >= _EXITS_BEFORE_REPLACING and self._is_spare(own, view):
            _log.warning("This node's member of etcd keeps failing: %s", process.last_error)
            await self._discard()
        elif own.peer_urls != [process.peer_url]:
            await self._admin.set_peer_url(own.id, process.peer_url)
        elif own.is_learner:
            if own.name:
                await self._admin.promote(own.id)
                _log.info("This node runs a member of etcd.")
        else:
            return True
        return False

    @staticmethod
    def _is_spare(own: EtcdMember, view: ClusterView) -> bool:
        """Return whether the other members have a quorum without this one."""
        voters = [member for member in view.members if not member.is_learner]
        running = [voter for voter in voters if voter.id != own.id and voter.node in view.live]
        return 2 * len(running) > len(voters)

    async def _add(self) -> None:
        self._directory.discard_member()
        members = await self._admin.add_learner(self._process.peer_url)
        await self._status_server.close()
        urls = {f"{member.id:x}": member.peer_urls[0] for member in members}
        self._process.start({id: url for id, url in urls.items() if url != self._process.peer_url})

    async def _discard(self) -> None:
        await self._process.stop()
        self._directory.discard_member()
        with contextlib.suppress(ClusterError):  # A node that starts can ask another seed.
            await self._status_server.open(self._directory.tls)


async def remove_surplus(leader: EtcdAdmin, leader_id: int, view: ClusterView) -> bool:
    """Remove one member that is not wanted, through etcd's leader. Return False if none is."""
    surplus = surplus_member(view.nodes, view.members, view.wanted_count)
    if surplus is None:
        return False
    if surplus.id != leader_id:
        await leader.remove(surplus.id)
        _log.info("Removed etcd's member on %s.", surplus.node or "a forgotten node")
    elif (successor := view.successor_of(leader_id)) is not None:
        await leader.transfer_leadership(successor.id)
    return True
