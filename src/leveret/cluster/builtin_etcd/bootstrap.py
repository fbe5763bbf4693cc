"""Finds the built-in etcd when a node starts, or founds it if `founding` chooses this node."""

import asyncio
import contextlib
import logging
import math
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from msgspec.structs import replace

from leveret.cluster.builtin_etcd.directory import EtcdDirectory
from leveret.cluster.builtin_etcd.discovery import ANNOUNCE_SECONDS, Answer, StatusServer
from leveret.cluster.builtin_etcd.founding import is_elected, vote_for
from leveret.cluster.builtin_etcd.process import EtcdProcess
from leveret.cluster.builtin_etcd.stores import UNREADABLE, FoundStore, Survey, survey
from leveret.cluster.errors import ClusterError
from leveret.cluster.membership.generations import REBUILD_ADVICE
from leveret.cluster.options import ClusterOptions
from leveret.cluster.tasks import Tasks
from leveret.cluster.tls import TlsContextLoader

_EARLY_SECONDS = 10
_EARLY_POLL_SECONDS = 0.05
_LATE_POLL_SECONDS = 0.25
_FIRST_LOG_SECONDS = 2
_NEXT_LOG_SECONDS = 60
_LISTEN_SECONDS = 2.5 * ANNOUNCE_SECONDS  # Long enough to hear an existing cluster's announcement.
_SEEDS_ADVISED = 3
_URLS_MAX = 32
_IF_LOST = f"start its nodes, or {REBUILD_ADVICE}"

_log = logging.getLogger("leveret.cluster")


class RebuildOrder(NamedTuple):
    """An operator's order to create a new generation of the store."""

    generation: int
    record_generation: Callable[[], Awaitable[None]]  # Makes it the data directory's, durably.


class Bootstrap:
    """Polls the seeds until etcd has a quorum and this node may join.

    There is no time limit, since a node that gave up would take its member from the quorum.
    """

    def __init__(
        self,
        options: ClusterOptions,
        directory: EtcdDirectory,
        process: EtcdProcess,
        server: StatusServer,
        tasks: Tasks,
        order: RebuildOrder | None,
    ) -> None:
        self._order = order
        self._tls = TlsContextLoader(directory.tls).context()
        self._options = options
        self._directory = directory
        self._process = process
        self._server = server
        self._now = tasks.now
        self._seed_urls = options.etcd.urls
        self._known_urls = directory.known_urls()
        self._heard_urls: list[str] = []
        self._may_vote_at = -math.inf

    async def run(self) -> list[str]:
        """Return the client URLs of etcd's voters."""
        await self._wait_for_free_ports()
        if not await self._start_rebuilding():
            await self._start_member_or_server()
        began_at = self._now()
        log_at = began_at + _FIRST_LOG_SECONDS
        if len(self._seed_urls) < _SEEDS_ADVISED:  # All may have lost their disks, so listen first.
            self._may_vote_at = began_at + _LISTEN_SECONDS
        while True:
            found, own = await self._survey(), self._server.status
            if own.cluster and found.newest_generation(own.cluster) > own.generation:
                await self._discard_replaced_member()
            if (store := self._usable_store(found)) is not None:
                return list(store.member_urls)
            if found.stores:
                obstacle = self._obstacle_in(found.stores[0])
            elif any(answer.member_urls for answer in found.answers):
                obstacle = "etcd lists its members, but answers no read"
            else:
                obstacle = await self._act_without_etcd(found)
            if obstacle and self._now() > log_at:
                _log.warning("Waiting to join the cluster: %s.", obstacle)
                log_at = self._now() + _NEXT_LOG_SECONDS
            is_early = self._now() - began_at < _EARLY_SECONDS
            await asyncio.sleep(_EARLY_POLL_SECONDS if is_early else _LATE_POLL_SECONDS)

    async def _wait_for_free_ports(self) -> None:
        """Wait until etcd's ports are free. A killed node's etcd holds them a moment longer."""
        for _ in range(100):
            with contextlib.suppress(ClusterError):
                return self._server.require_free_ports()
            await asyncio.sleep(_EARLY_POLL_SECONDS / 2)
        self._server.require_free_ports()

    async def _survey(self) -> Survey:
        own = [self._process.local_url] if self._process.is_started else []
        urls = [*self._seed_urls, *own, *self._known_urls, *self._heard_urls]
        announced = self._known_urls if self._server.status.cluster else []
        return await survey(urls, self._tls, self._options.etcd, self._options.timing, announced)

    async def _start_rebuilding(self) -> bool:
        """Start the first member of a new generation, if that is ordered and no store works.

        The old member's data goes before the generation is recorded. So whatever data there is
        after that belongs to the new store, which other nodes may have joined already.
        """
        order, own, directory = self._order, self._server.status, self._directory
        if order is None:
            return False
        if own.generation == order.generation and directory.has_member():
            self._process.start({})
            return True
        if (await self._survey()).current_store(own.cluster, own.generation):
            return False
        directory.discard_member()
        await order.record_generation()
        self._server.status = replace(own, generation=order.generation)
        self._process.start({}, is_founding=True)
        return True

    async def _start_member_or_server(self) -> None:
        """Start this node's member at once, unless its data may be from an old disk.

        If such a member was once the only voter, it would be a second store. So it starts only
        once the others turn out to have no quorum without it.
        """
        directory = self._directory
        if not self._known_urls and not self._server.status.cluster:
            directory.discard_member()  # It was founded, but killed before it ever answered.
        if directory.is_backup():
            directory.discard_member()  # It lacks the votes and entries since the backup.
        if not directory.has_member():
            await self._server.open(directory.tls)
        elif len(self._known_urls) > 1:
            self._process.start({})

    async def _discard_replaced_member(self) -> None:
        if self._process.is_started or self._directory.has_member():
            _log.warning("etcd has been rebuilt, so this node sets its old member aside.")
            await self._process.stop()
            self._directory.discard_member()
            await self._server.open(self._directory.tls)

    def _usable_store(self, found: Survey) -> FoundStore | None:
        """Return the store to join through. If it holds another cluster, joining says so."""
        own, process = self._server.status, self._process
        current = found.current_store(own.cluster, own.generation)
        for store in [current] if current else found.stores:
            # Only the first member may write the cluster's keys: its definitions are kept.
            if store.cluster is None:
                is_first = process.is_started and store.url == process.local_url
                is_usable = is_first and (not own.cluster or self._order is not None)
            elif store is current or own.cluster not in ("", store.cluster.uuid):
                is_usable = process.is_started or store.cluster.state != "importing"
            else:
                is_usable = store.cluster is UNREADABLE
            if is_usable:
                return store
        return None

    def _obstacle_in(self, store: FoundStore) -> str:
        if store.cluster is not None and store.cluster.state != "importing":
            return f"etcd has been rebuilt, and only the old one answers, at {store.url}"
        if store.cluster is None and self._server.status.cluster:
            return f"the etcd at {store.url} does not hold it; {REBUILD_ADVICE}"
        return "its first node has not finished founding it"

    async def _act_without_etcd(self, found: Survey) -> str:
        """Start this node's member, or vote. Return what this node waits for, if that is news."""
        process, server, answers = self._process, self._server, found.answers
        statuses = [answer.status for answer in answers if answer.status is not None]
        heard = [url for status in statuses for url in status.member_urls]
        announced = server.announced_within(_LISTEN_SECONDS)
        self._heard_urls = list(dict.fromkeys([*announced, *heard, *self._heard_urls]))[:_URLS_MAX]
        if process.is_started:
            failure = f"; this node's member failed: {process.last_error}" * bool(process.failures)
            return f"etcd has no quorum ({found.problems()}){failure}; {_IF_LOST}"
        if self._directory.has_member():
            process.start({})
            return ""
        seeds = [answer for answer in answers if answer.url in self._seed_urls]
        self._require_same_secret(seeds)
        if server.status.cluster or announced or heard or any(each.cluster for each in statuses):
            server.status = replace(server.status, vote="")
            problems = found.problems() or "no node runs a member"
            return f"its etcd has no quorum ({problems}); {_IF_LOST}"
        if any(answer.status is None for answer in seeds):
            return f"no etcd answers, and a new cluster needs every seed ({found.problems()})"
        return await self._vote(seeds) if self._now() > self._may_vote_at else ""

    def _require_same_secret(self, seeds: list[Answer]) -> None:
        """Refuse to start if all other seeds have another secret. With two seeds, only wait."""
        boot_id = self._server.status.boot_id
        others = [seed for seed in seeds if seed.status is None or seed.status.boot_id != boot_id]
        is_one_of_two = len(others) == 1 < len(seeds)
        if others and not is_one_of_two and all(seed.has_other_secret for seed in others):
            raise ClusterError(
                "wrong secret: LEVERET_CLUSTER_SECRET or cluster_name is not that of the seeds"
            )

    async def _vote(self, answers: list[Answer]) -> str:
        own = self._server.status
        seeds = [answer.status for answer in answers if answer.status is not None]
        boot_ids = sorted({seed.boot_id for seed in seeds})
        if len(boot_ids) > len({seed.node for seed in seeds}):
            names = ", ".join(seed.node for seed in seeds)
            return f"the seeds are named {names}; give each its own node_name"
        if is_elected(own, seeds):
            _log.info("Creating the cluster's etcd, since no seed has one.")
            await self._server.close()
            self._directory.discard_member()
            self._process.start({}, is_founding=True)
            return ""
        self._server.status = replace(own, seed_boot_ids=boot_ids, vote=vote_for(seeds))
        if own.boot_id not in boot_ids:
            return "the seeds have not formed it yet"
        differing = [seed.node for seed in seeds if seed.seed_boot_ids != boot_ids]
        if differing and own.seed_boot_ids == boot_ids:
            return f"{', '.join(differing)} has other seeds, or cannot reach them all"
        return ""
