"""Asks each member of etcd how it is, since a member can fail while its node runs."""

import asyncio

from leveret.cluster.errors import ClusterError, MetadataError
from leveret.cluster.metadata.etcd.admin import EtcdAdmin
from leveret.cluster.metadata.etcd.replies import EtcdMember, Reply
from leveret.cluster.options import ClusterOptions


class MemberMonitor:
    """Keeps the last answer of each member. One that has not been asked yet counts as running."""

    def __init__(self, options: ClusterOptions) -> None:
        self._options = options
        self._clients: dict[int, EtcdAdmin] = {}
        self._lock = asyncio.Lock()
        self.statuses: dict[int, Reply] = {}  # By member id.
        self.problems: dict[int, str] = {}  # Of the members that did not answer, or lack a leader.

    async def probe(self, listed: list[EtcdMember], own_urls: dict[str, str]) -> None:
        """Ask these members. `own_urls` maps this node's advertised URL to its local one."""
        async with self._lock:
            for gone in self._clients.keys() - {member.id for member in listed}:
                self.statuses.pop(gone, None)
                self.problems.pop(gone, None)
                await self._clients.pop(gone).close()
            await asyncio.gather(*[self._ask(member, own_urls) for member in listed])

    async def close(self) -> None:
        while self._clients:
            await self._clients.popitem()[1].close()

    async def _ask(self, member: EtcdMember, own_urls: dict[str, str]) -> None:
        if member.id not in self._clients:
            self._clients[member.id] = EtcdAdmin(self._options.etcd, self._options.timing)
        client, problem = self._clients[member.id], "it has not started"
        if member.client_urls:
            client.use_members([own_urls.get(url, url) for url in member.client_urls])
            try:
                status = await client.status()
                problem = "another member has its address"
                if status.header.member_id == member.id:
                    self.statuses[member.id] = status
                    self.problems.pop(member.id, None)
                    return
            except (MetadataError, ClusterError) as error:
                problem = str(error)
        self.statuses.pop(member.id, None)
        self.problems[member.id] = problem
