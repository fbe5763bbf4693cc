"""Finds or creates the built-in etcd when a node starts, and looks after it from then on."""

import asyncio
import contextlib
import logging
import math
from typing import Literal

from msgspec.structs import replace

from leveret.cluster.builtin_etcd.addresses import client_url
from leveret.cluster.builtin_etcd.bootstrap import Bootstrap, RebuildOrder
from leveret.cluster.builtin_etcd.directory import EtcdDirectory
from leveret.cluster.builtin_etcd.discovery import ANNOUNCE_SECONDS, StatusServer, announce
from leveret.cluster.builtin_etcd.founding import Status
from leveret.cluster.builtin_etcd.leaving import leave
from leveret.cluster.builtin_etcd.membership import LocalMember, remove_surplus, view_of
from leveret.cluster.builtin_etcd.monitor import MemberMonitor
from leveret.cluster.builtin_etcd.plan import ClusterView, Member, surplus_member
from leveret.cluster.builtin_etcd.process import EtcdProcess
from leveret.cluster.builtin_etcd.space import SpaceKeeper
from leveret.cluster.builtin_etcd.stores import survey
from leveret.cluster.errors import ClusterError, MetadataError
from leveret.cluster.membership.generations import REBUILT_MESSAGE
from leveret.cluster.membership.members import Members
from leveret.cluster.metadata.etcd.admin import EtcdAdmin
from leveret.cluster.metadata.etcd.replies import EtcdMember
from leveret.cluster.metadata.etcd.store import EtcdStore
from leveret.cluster.options import BuiltinEtcdOptions, ClusterOptions
from leveret.cluster.tasks import BrokerHost, Signal, Tasks
from leveret.cluster.tls import TlsContextLoader

_BUSY_POLL_SECONDS = 0.05
_IDLE_POLL_SECONDS = 1.0
_SETTLE_SECONDS_MAX = 10
_LEAVE_SECONDS = 3
_REBUILT_POLL_SECONDS = 3

Role = Literal["leader", "follower", "learner", "down"]

_log = logging.getLogger("leveret.cluster")


class BuiltinEtcd:
    """One node's part in the built-in etcd. Call `open`, then `manage`, and finally `close`."""

    def __init__(
        self,
        options: ClusterOptions,
        builtin: BuiltinEtcdOptions,
        directory: EtcdDirectory,
        store: EtcdStore,
        host: BrokerHost,
    ) -> None:
        self._options = options
        self._directory = directory
        self._store = store
        self._tasks = tasks = Tasks(host)
        self._process = process = EtcdProcess(options, builtin, directory, host)
        self._server = server = StatusServer(options.bind, options.port, tasks.now)
        self._admin = EtcdAdmin(options.etcd, options.timing)
        self._local_admin = EtcdAdmin(options.etcd, options.timing)
        self._member = LocalMember(options, self._admin, process, directory, server, tasks.now)
        self._monitor = MemberMonitor(options)
        self._space = SpaceKeeper(self._local_admin, builtin.quota_bytes, tasks.now)
        self._members: Members | None = None  # Set once the node has joined.
        self._listed: list[EtcdMember] = []  # As etcd last listed them.
        self._listing_changed = Signal()
        self._is_settled = asyncio.Event()
        self._step_error = ""

    # Starting

    async def open(self, status: Status, order: RebuildOrder | None) -> None:
        """Wait until etcd has a quorum and this node may join. Found it if this node is chosen."""
        self._server.status = replace(status, etcd_version=self._process.version)
        start = Bootstrap(
            self._options, self._directory, self._process, self._server, self._tasks, order
        )
        self._use_members(await start.run())

    def _use_members(self, urls: list[str]) -> None:
        """Send this node's requests to these members, and to its own first."""
        process, server = self._process, self._server
        # If the member's data may be old, keep the saved URLs, by which the next start sees that.
        is_held_back = not process.is_started and self._directory.has_member()
        if urls != server.status.member_urls and not is_held_back:
            server.status = replace(server.status, member_urls=urls)
            with contextlib.suppress(OSError):  # The seeds will do, if the disk is full.
                self._directory.save_urls(urls)
        if process.is_started:
            self._local_admin.use_members([process.local_url])
            if process.client_url in urls:
                urls = [process.local_url, *[url for url in urls if url != process.client_url]]
        self._admin.use_members(urls)
        self._store.use_members(urls)

    # Reporting

    def view(self) -> ClusterView:
        """Return the nodes and members as last seen. It never waits, and is empty at the start."""
        if self._members is None or not self._listed:
            return ClusterView([], [], 0)
        return view_of(self._members.mirror, self._listed, self._monitor.problems)

    async def fresh_view(self) -> ClusterView:
        """Return the view after asking every member. A silent one costs a request's timeout."""
        process = self._process
        own_urls = {process.client_url: process.local_url} if process.is_started else {}
        await self._monitor.probe(self._listed, own_urls)
        return self.view()

    def role_of(self, member: Member) -> Role:
        if member.problem:
            return "down"
        if member.is_learner:
            return "learner"
        status = self._monitor.statuses.get(member.id)
        return "leader" if status is not None and status.leader == member.id else "follower"

    def version_of(self, member: Member) -> str:
        status = self._monitor.statuses.get(member.id)
        return "" if status is None else status.version

    def local_problem(self) -> str:
        """Return the last failure of this node's member, or of its attempts to get one."""
        return self._process.last_error if self._process.failures else self._step_error

    async def wait_for_removals(self) -> None:
        """Wait a while until the members of forgotten nodes are gone, and no longer count."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_SETTLE_SECONDS_MAX):
                await self._listing_changed.until(
                    lambda: all(member.node is not None for member in self.view().members)
                )

    # Running

    async def manage(self, members: Members) -> None:
        """Start looking after etcd. Wait a while for this node's member to vote, if it gets one."""
        self._members = members
        status = self._server.status
        self._server.status = replace(status, cluster=members.uuid, generation=members.generation)
        if not self._process.is_started:
            await self._member.discard()
        self._tasks.spawn(self._keep_managing(members))
        self._tasks.spawn(self._keep_probing())
        self._tasks.spawn(self._keep_announcing(members))
        self._tasks.spawn(self._stop_if_rebuilt(members))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_SETTLE_SECONDS_MAX):
                await self._is_settled.wait()

    async def _keep_managing(self, members: Members) -> None:
        busy_since = math.inf
        while True:
            is_settled = False
            try:
                is_settled = await self._manage_once(members)
                self._step_error = ""
            except (MetadataError, OSError) as error:
                _log.debug("Could not look after etcd: %s.", error)
                self._step_error = str(error)
            busy_since = math.inf if is_settled else min(busy_since, self._tasks.now())
            is_busy = 0 <= self._tasks.now() - busy_since < _SETTLE_SECONDS_MAX
            await asyncio.sleep(_BUSY_POLL_SECONDS if is_busy else _IDLE_POLL_SECONDS)

    async def _manage_once(self, members: Members) -> bool:
        """Take whatever step is due. Return True if there was none."""
        self._directory.limit_log()
        revision, listed = await self._admin.members()
        if urls := [url for each in listed if not each.is_learner for url in each.client_urls]:
            self._use_members(urls)
        await members.wait_applied(revision)
        if listed != self._listed:
            self._listed = listed
            self._listing_changed.fire()
        if not await self._member.step(self.view(), listed):
            return False
        surplus = surplus_member(self.view())
        status = await self._local_admin.status() if self._process.is_started else None
        self._is_settled.set()
        if status is None:
            return surplus is None
        rank = sum(member.id < status.header.member_id for member in listed)
        await self._space.reclaim_if_due(status, rank)
        if surplus is not None and status.leader == status.header.member_id:
            await remove_surplus(self._local_admin, status.leader, await self.fresh_view())
        return surplus is None

    async def _keep_probing(self) -> None:
        while True:
            listed = self._listed
            await self.fresh_view()
            if listed is self._listed:
                await self._listing_changed.wait(_IDLE_POLL_SECONDS)

    async def _keep_announcing(self, members: Members) -> None:
        """Tell the absent seeds of this cluster, so that one with an empty disk founds no other."""
        tls, seeds = TlsContextLoader(self._directory.tls).context(), self._options.etcd.urls
        while True:
            records = [peer.record for peer in members.peers.values() if peer.is_up]
            present = {self._process.client_url, *[client_url(r.host, r.port) for r in records]}
            absent = [url for url in seeds if url not in present and self._process.is_started]
            await asyncio.gather(
                announce(absent, tls, self._server.status.member_urls),
                asyncio.sleep(ANNOUNCE_SECONDS),
            )

    async def _stop_if_rebuilt(self, members: Members) -> None:
        """Stop this node if an unlinked node uses a later generation of the store."""
        tls, options = TlsContextLoader(self._directory.tls).context(), self._options
        while True:
            await asyncio.sleep(_REBUILT_POLL_SECONDS)
            records = [peer.record for peer in members.peers.values() if not peer.is_up]
            absent = [client_url(record.host, record.port) for record in records]
            if absent:
                urls = [*absent, *options.etcd.urls]
                found = await survey(urls, tls, options.etcd, options.timing, [])
                if found.newest_generation(members.uuid) > members.generation:
                    raise ClusterError(REBUILT_MESSAGE)

    # Stopping

    async def close(self) -> None:
        """Stop this node's member, after it has made sure that the others can go on."""
        self._process.stop_restarting()
        try:
            await self._tasks.cancel()
            with contextlib.suppress(MetadataError, ClusterError, OSError, TimeoutError):
                async with asyncio.timeout(_LEAVE_SECONDS):
                    await self._leave()
        finally:
            await self._process.stop()
            await self._server.close()
            for client in (self._admin, self._local_admin, self._monitor):
                await client.close()

    async def _leave(self) -> None:
        if (
            self._listed
            and self._process.is_started
            and await leave(self._local_admin, self.view())
        ):
            _log.info("Removed this node's member of etcd, so that the other one can go on alone.")
            await self._process.stop()
            self._directory.discard_member()
