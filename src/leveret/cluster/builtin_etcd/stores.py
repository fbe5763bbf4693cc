"""Finds the stores that answer at some addresses, and tells which of them is current.

After a rebuild there can be two, since the members of the old store may return and regain their
quorum. Only the one of the highest generation that any answer shows may be used.
"""

import asyncio
import contextlib
import ssl
from typing import NamedTuple

import msgspec

from leveret.cluster.builtin_etcd.discovery import Answer, ask_all
from leveret.cluster.errors import MetadataError
from leveret.cluster.membership.records import CLUSTER_KEY, ClusterRecord
from leveret.cluster.metadata.etcd.admin import EtcdAdmin
from leveret.cluster.options import EtcdOptions, Timing

UNREADABLE = ClusterRecord("", 0, "ready", "")  # Joining says what is wrong with it.


class FoundStore(NamedTuple):
    """A member of etcd that has a quorum."""

    url: str
    member_urls: tuple[str, ...]
    cluster: ClusterRecord | None  # None until its first node has written that key.


class Survey(NamedTuple):
    """The answers of all the addresses, and the stores among them."""

    answers: list[Answer]
    stores: list[FoundStore]

    def newest_generation(self, cluster_uuid: str) -> int:
        """Return the highest generation that is shown for a cluster, or for any if given ""."""
        clusters = [store.cluster for store in self.stores if store.cluster]
        shown = [(cluster.uuid, cluster.generation) for cluster in clusters]
        statuses = [answer.status for answer in self.answers if answer.status]
        shown += [(status.cluster, status.generation) for status in statuses]
        return max((number for uuid, number in shown if cluster_uuid in ("", uuid)), default=0)

    def current_store(self, cluster_uuid: str, known_generation: int) -> FoundStore | None:
        """Return a store that holds the cluster, unless a later generation is known to exist."""
        newest = max(known_generation, self.newest_generation(cluster_uuid))
        for store in self.stores:
            cluster = store.cluster
            if cluster and cluster_uuid in ("", cluster.uuid) and cluster.generation == newest:
                return store
        return None

    def problems(self) -> str:
        return "; ".join(f"{each.url}: {each.problem}" for each in self.answers if each.problem)


async def survey(
    urls: list[str], tls: ssl.SSLContext, etcd: EtcdOptions, timing: Timing, announced: list[str]
) -> Survey:
    """Ask each address, and read the key `cluster` from each member of etcd that answers."""

    async def read_store(answer: Answer) -> FoundStore | None:
        admin = EtcdAdmin(etcd, timing)  # A client stays with the first store that answers it.
        admin.use_members([answer.url])
        try:
            entry = await admin.get(CLUSTER_KEY)
        except MetadataError:
            return None
        finally:
            await admin.close()
        return FoundStore(
            answer.url, answer.member_urls, None if entry is None else _decode(entry.value)
        )

    answers = await ask_all(list(dict.fromkeys(urls)), tls, announced)
    stores = await asyncio.gather(*[read_store(each) for each in answers if each.member_urls])
    return Survey(answers, [store for store in stores if store is not None])


def _decode(value: bytes) -> ClusterRecord:
    with contextlib.suppress(ValueError, msgspec.DecodeError):
        return msgspec.json.decode(value, type=ClusterRecord)
    return UNREADABLE
