"""Finds or creates the built-in etcd when a node starts, and looks after it from then on."""

import asyncio
import contextlib
import logging
import math

from msgspec.structs import replace

from leveret.cluster.builtin_etcd.addresses import client_url
from leveret.cluster.builtin_etcd.directory import EtcdDirectory
from leveret.cluster.builtin_etcd.discovery import Answer, StatusServer, ask_all
from leveret.cluster.builtin_etcd.founding import Status, is_elected, vote_for
from leveret.cluster.builtin_etcd.membership import ClusterView, LocalMember, remove_surplus
from leveret.cluster.builtin_etcd.process import EtcdProcess
from leveret.cluster.builtin_etcd.space import needs_space, reclaim_space
from leveret.cluster.errors import ClusterError, MetadataError
from leveret.cluster.membership.members import Members
from leveret.cluster.membership.records import CLUSTER_KEY
from leveret.cluster.metadata.etcd.admin import EtcdAdmin
from leveret.cluster.metadata.etcd.store import EtcdStore
from leveret.cluster.options import BuiltinEtcdOptions, ClusterOptions
from leveret.cluster.tasks import BrokerHost, Tasks
from leveret.cluster.tls import TlsContextLoader

_BUSY_POLL_SECONDS = 0.05
_IDLE_POLL_SECONDS = 1.0
_FIRST_LOG_SECONDS = 2
_NEXT_LOG_SECONDS = 60
_SETTLE_SECONDS_MAX = 20
_RECLAIM_INTERVAL_SECONDS = 10
_HAND_OVER_SECONDS = 1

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
        self._builtin = builtin
        self._directory = directory
        self._store = store
        self._tasks = Tasks(host)
        self._seed_urls = [client_url(*seed) for seed in builtin.seeds]
        self._member_urls: list[str] = []
        self._status: Status  # Set by `open`.
        self._process = process = EtcdProcess(options, builtin, directory, self._tasks)
        self._server = StatusServer(options.bind, options.port, lambda: self._status)
        self._admin = EtcdAdmin(options.etcd, options.timing)
        self._local_admin = EtcdAdmin(options.etcd, options.timing)
        self._member = LocalMember(options.node_name, self._admin, process, directory, self._server)
        self._is_settled = asyncio.Event()
        self._reclaimed_at = -math.inf
        self.view: ClusterView | None = None  # The latest. It is None until the node has joined.

    # Starting

    async def open(self, status: Status) -> None:
        """Wait until etcd has a quorum and this node may join. Found it if this node is chosen.

        There is no time limit, since a node that gave up would take its member from the quorum.
        """
        self._status = status
        await self._wait_for_free_ports()
        if self._directory.has_member():
            self._process.start({})
        else:
            await self._server.open(self._directory.tls)
        tls = TlsContextLoader(self._directory.tls).context()
        began_at = self._tasks.now()
        log_at = began_at + _FIRST_LOG_SECONDS
        while True:
            known = [self._process.local_url] if self._process.is_started else []
            known += self._member_urls or self._directory.known_urls()
            answers = await ask_all(list(dict.fromkeys([*self._seed_urls, *known])), tls)
            obstacle = await self._act_on(answers)
            if obstacle is None:
                return
            if self._tasks.now() > log_at:
                _log.warning("Waiting to join the cluster: %s.", obstacle)
                log_at = self._tasks.now() + _NEXT_LOG_SECONDS
            is_early = self._tasks.now() - began_at < _SETTLE_SECONDS_MAX
            await asyncio.sleep(_BUSY_POLL_SECONDS if is_early else _IDLE_POLL_SECONDS / 4)

    async def _wait_for_free_ports(self) -> None:
        """Require etcd's ports, which the etcd of a killed node holds for a moment longer."""
        for _ in range(20):
            with contextlib.suppress(ClusterError):
                return self._server.require_free_ports()
            await asyncio.sleep(_BUSY_POLL_SECONDS)
        self._server.require_free_ports()

    async def _act_on(self, answers: list[Answer]) -> str | None:
        """Use the store that an answer names, or vote. Return what this node still waits for."""
        statuses = [answer.status for answer in answers if answer.status is not None]
        urls = [url for answer in answers for url in answer.member_urls]
        if urls:
            self._use_members(urls)
            try:
                # Only the first member may write the cluster's keys: its definitions are kept.
                if await self._admin.has_key(CLUSTER_KEY) or self._process.is_started:
                    return None
            except MetadataError as error:
                return f"etcd does not answer: {error}"
            return "its first node has not started it yet"
        if hearsay := [url for status in statuses for url in status.member_urls]:
            self._member_urls = list(dict.fromkeys([*self._member_urls, *hearsay]))
        if self._process.is_started:
            return self._process.last_error or f"etcd has no quorum ({_problems(answers)})"
        seeds = [answer for answer in answers if answer.url in self._seed_urls]
        self._require_same_secret(seeds)
        if any(answer.status is None for answer in seeds):
            return f"no etcd answers, and a new cluster needs every seed ({_problems(answers)})"
        return await self._vote([answer.status for answer in seeds if answer.status is not None])

    def _require_same_secret(self, seeds: list[Answer]) -> None:
        """Refuse to start if it is this node's secret that differs, as far as one can tell."""
        others = [s for s in seeds if s.status is None or s.status.boot_id != self._status.boot_id]
        is_one_of_two = len(others) == 1 < len(seeds)
        if others and not is_one_of_two and all(seed.has_other_secret for seed in others):
            raise ClusterError(
                "wrong secret: LEVERET_CLUSTER_SECRET or cluster_name is not that of the seeds"
            )

    async def _vote(self, seeds: list[Status]) -> str:
        own = self._status
        if is_elected(own, seeds):
            _log.info("Creating the cluster's etcd, since no seed has one.")
            await self._server.close()
            self._directory.discard_member()
            self._process.start({}, is_founding=True)
            return "etcd is starting"
        boot_ids = sorted({seed.boot_id for seed in seeds})
        self._status = replace(own, seed_boot_ids=boot_ids, vote=vote_for(seeds))
        if own.cluster or not vote_for(seeds):
            return "the cluster's etcd runs on no seed; see 'If etcd is lost' in the manual"
        if own.boot_id not in boot_ids:
            return "the seeds have not formed it yet"
        differing = [seed.node for seed in seeds if seed.seed_boot_ids != boot_ids]
        return f"{', '.join(differing) or 'a seed'} has other seeds, or cannot reach them all"

    def _use_members(self, urls: list[str]) -> None:
        """Send this node's requests to these members, and to its own first."""
        process = self._process
        self._member_urls = urls
        if urls != self._status.member_urls:
            self._status = replace(self._status, member_urls=urls)
            with contextlib.suppress(OSError):  # The seeds will do, if the disk is full.
                self._directory.save_urls(urls)
        if process.is_started:
            self._local_admin.use_members([process.local_url])
            if process.client_url in urls:
                urls = [process.local_url, *[url for url in urls if url != process.client_url]]
        self._admin.use_members(urls)
        self._store.use_members(urls)

    # Running

    async def manage(self, members: Members) -> None:
        """Start looking after etcd. Wait a while for this node's member to vote, if it gets one."""
        self._tasks.spawn(self._keep_managing(members))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_SETTLE_SECONDS_MAX):
                await self._is_settled.wait()

    async def _keep_managing(self, members: Members) -> None:
        busy_since = math.inf
        while True:
            is_settled = False
            try:
                is_settled = await self._manage_once(members)
            except (MetadataError, OSError) as error:
                _log.debug("Could not look after etcd: %s.", error)
            busy_since = math.inf if is_settled else min(busy_since, self._tasks.now())
            is_busy = 0 <= self._tasks.now() - busy_since < _SETTLE_SECONDS_MAX
            await asyncio.sleep(_BUSY_POLL_SECONDS if is_busy else _IDLE_POLL_SECONDS)

    async def _manage_once(self, members: Members) -> bool:
        """Take whatever step is due. Return True if there was none."""
        self._directory.limit_log()
        revision, listed = await self._admin.members()
        urls = [url for member in listed if not member.is_learner for url in member.client_urls]
        self._use_members(urls or self._member_urls)
        await members.wait_applied(revision)
        view = self.view = ClusterView(members.mirror, listed)
        if not await self._member.step(view, listed):
            return False
        self._is_settled.set()
        if not self._process.is_started:
            return True
        status = await self._local_admin.status()
        may_reclaim = self._tasks.now() > self._reclaimed_at + _RECLAIM_INTERVAL_SECONDS
        if may_reclaim and needs_space(status, self._builtin.quota_bytes):
            self._reclaimed_at = self._tasks.now()
            await reclaim_space(self._local_admin, status, self._builtin.quota_bytes)
        is_leader = status.leader == status.header.member_id
        return not (is_leader and await remove_surplus(self._local_admin, status.leader, view))

    # Stopping

    async def close(self) -> None:
        """Stop this node's member. If it leads etcd, it first hands over, to spare an election."""
        try:
            with contextlib.suppress(MetadataError, ClusterError, TimeoutError):
                async with asyncio.timeout(_HAND_OVER_SECONDS):
                    await self._hand_over()
        finally:
            await self._tasks.cancel()
            await self._server.close()
            await self._admin.close()
            await self._local_admin.close()

    async def _hand_over(self) -> None:
        view, self.view = self.view, None
        if view is not None and self._process.is_started:
            status = await self._local_admin.status()
            successor = view.successor_of(status.leader)
            if status.leader == status.header.member_id and successor is not None:
                await self._local_admin.transfer_leadership(successor.id)


def _problems(answers: list[Answer]) -> str:
    return "; ".join(f"{answer.url}: {answer.problem}" for answer in answers if answer.problem)
