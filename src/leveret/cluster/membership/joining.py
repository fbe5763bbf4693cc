"""Founds a cluster or joins one. A node that is refused has written nothing to the store."""

import asyncio
import logging
import uuid
from collections.abc import Awaitable, Callable
from typing import TypeVar

from msgspec.structs import replace

from leveret.cluster.environment import Environment
from leveret.cluster.errors import (
    ClusterError,
    MetadataError,
    MetadataSetupError,
    MetadataUnavailableError,
)
from leveret.cluster.links.dialer import PeerDialer
from leveret.cluster.links.handshake import ClusterKeys, NodeIdentity
from leveret.cluster.membership.encryption_upgrade import EncryptionUpgrade
from leveret.cluster.membership.generations import (
    REBUILD_ADVICE,
    KnownGeneration,
    generation_markers,
    require_generation,
    require_not_replaced,
)
from leveret.cluster.membership.records import (
    CLUSTER_KEY,
    FORMAT,
    LIVE_PREFIX,
    NODE_PREFIX,
    PLAIN_FORMAT,
    SECRET_KEY,
    ClusterRecord,
    LiveRecord,
    MemberRecord,
    SecretRecord,
    put_json,
    read_json,
)
from leveret.cluster.membership.secret import change_secret, check_secret, is_same_secret
from leveret.cluster.metadata.client import MetadataClient, rollback_message
from leveret.cluster.metadata.mirror import MetadataMirror
from leveret.cluster.metadata.operations import (
    Change,
    Delete,
    MetadataEntry,
    Unchanged,
    revision_of,
)
from leveret.cluster.options import ClusterOptions

_RETRY_SECONDS = 0.1
_LOG_WAIT_AFTER_SECONDS = 2

_T = TypeVar("_T")

_log = logging.getLogger("leveret.cluster")


class ClusterJoiner:
    """Takes a starting node into the cluster. Each refusal is raised as a `ClusterError`."""

    def __init__(
        self,
        options: ClusterOptions,
        environment: Environment,
        *,
        identity: NodeIdentity,
        port: int,
        dialer: PeerDialer,
        metadata: MetadataClient,
        mirror: MetadataMirror,
        now: Callable[[], float],
    ) -> None:
        self._options = options
        self._environment = environment
        self._identity = identity
        self._port = port
        self._dialer = dialer
        self._metadata = metadata
        self._mirror = mirror
        self._now = now
        self._name = options.node_name
        self.encryption_upgrade: EncryptionUpgrade  # Set by `open`.

    async def open(self, known_uuid: str, known_revision: int, known: KnownGeneration) -> bool:
        """Check the cluster and the secret, load the mirror, and wait until the cluster is ready.

        Return True instead of waiting if this node is the founder, and has yet to make it ready.
        Nor does a node wait for a rebuild that it can finish itself.
        """
        await self._retrying(lambda: self._find_or_found_cluster(known_uuid, known_revision, known))
        self._mirror.subscribe(self._on_revision)
        await self._retrying(self._mirror.start)
        await self._retrying(self._wait_until_name_is_free)
        founder, log_at = self._cluster().founder, self._now() + _LOG_WAIT_AFTER_SECONDS
        is_awaited = {"importing": founder != self._name, "rebuilding": not known.has_definitions}
        while is_awaited.get(self._cluster().state):
            if self._now() > log_at:
                _log.info("Waiting for node %r to finish founding the cluster.", founder)
                log_at = float("inf")
            await asyncio.sleep(_RETRY_SECONDS / 4)
        return self._cluster().state == "importing"

    async def mark_ready(self) -> None:
        if self._cluster().state == "ready":
            return
        unchanged = self._mirror.unchanged(CLUSTER_KEY)
        ready = put_json(CLUSTER_KEY, replace(self._cluster(), state="ready"))
        result = await self._retrying(lambda: self._metadata.txn([unchanged], [ready]))
        await self._mirror.wait_applied(result.revision)

    async def register(self) -> tuple[int, int]:
        """Write this node's `node/` and `live/` keys. Return the lease and the write's revision."""
        return await self._retrying(self._register)

    async def _retrying(self, attempt: Callable[[], Awaitable[_T]]) -> _T:
        """Repeat `attempt` while the store is unavailable, for up to `etcd_wait_seconds`."""
        seconds = self._options.etcd_wait_seconds
        deadline, has_logged = self._now() + seconds, False
        while True:
            try:
                return await attempt()
            except MetadataUnavailableError as error:
                if isinstance(error, MetadataSetupError) or self._now() >= deadline:
                    raise ClusterError(f"cannot reach etcd: {error}") from None
                if not has_logged:
                    _log.warning("Waiting up to %d s for etcd: %s.", seconds, error)
                    has_logged = True
            except MetadataError as error:
                raise ClusterError(f"etcd refuses this node: {error}") from None
            await asyncio.sleep(_RETRY_SECONDS)

    def _on_revision(self, _revision: int, changes: list[Change]) -> None:
        for change in changes:
            if change.key == CLUSTER_KEY:
                require_generation(change.new, self._identity.generation)

    async def _find_or_found_cluster(
        self, known_uuid: str, known_revision: int, known: KnownGeneration
    ) -> None:
        while True:
            result = await self._metadata.get(CLUSTER_KEY, SECRET_KEY)
            cluster_entry, secret = result.entries
            cluster = read_json(cluster_entry, ClusterRecord) if cluster_entry else None
            if cluster is None and known.ordered:
                await self._found_generation(known_uuid, known.ordered)
                continue
            if known_uuid and (cluster is None or cluster.uuid != known_uuid):
                raise ClusterError(
                    f"this data directory belongs to the cluster {known_uuid}, but etcd holds"
                    f" {f'the cluster {cluster.uuid}' if cluster else 'none'} under"
                    f" {self._options.etcd.prefix}; check --etcd and cluster_name"
                    f"{'' if cluster else f', or {REBUILD_ADVICE}'}"
                )
            if cluster is not None:
                require_not_replaced(cluster, known.number)
                known_revision = known_revision if cluster.generation == known.number else 0
            if result.revision < known_revision and not self._options.accepts_restored_etcd:
                raise ClusterError(rollback_message(known_revision, result.revision))
            if cluster is None:
                await self._found_cluster()
                continue
            if cluster.format not in (PLAIN_FORMAT, FORMAT):
                raise ClusterError(
                    f"the cluster's keys have format {cluster.format}; this release knows {FORMAT}"
                )
            keys = await self._derive_keys(cluster.uuid)
            if secret and self._options.builtin_etcd and not is_same_secret(keys, secret):
                # The secret has been changed: the built-in etcd's TLS has accepted the new one.
                unchanged = Unchanged(SECRET_KEY, secret.mod_revision)
                await self._metadata.txn([unchanged], [Delete(SECRET_KEY)])
                continue
            if secret is not None:
                break
            # An operator has deleted the verifier, in order to change the secret.
            await change_secret(
                self._metadata, self._options, cluster, keys, known_revision, self._now
            )
        check_secret(self._metadata.protection, keys, secret)
        self.encryption_upgrade = EncryptionUpgrade(self._name, keys, self._metadata, self._mirror)
        self._identity.cluster, self._identity.key = cluster.uuid, keys.link
        self._identity.generation = cluster.generation

    async def _found_cluster(self) -> None:
        """Create the cluster's keys, unless another node does so first."""
        cluster_uuid = str(uuid.UUID(bytes=self._environment.random.randbytes(16), version=4))
        keys = await self._derive_keys(cluster_uuid)
        writes = [
            put_json(CLUSTER_KEY, ClusterRecord(cluster_uuid, FORMAT, "importing", self._name)),
            put_json(SECRET_KEY, SecretRecord(keys.verifier)),
            put_json(NODE_PREFIX + self._name, self._node_record()),
        ]
        if (await self._metadata.txn([Unchanged(CLUSTER_KEY, 0)], writes)).succeeded:
            _log.info("Founding a cluster under %s in etcd.", self._options.etcd.prefix)

    async def _found_generation(self, cluster_uuid: str, generation: int) -> None:
        """Begin to rebuild the cluster in an emptied store, unless another node does so first."""
        keys, is_absent = await self._derive_keys(cluster_uuid), [Unchanged(CLUSTER_KEY, 0)]
        cluster = ClusterRecord(cluster_uuid, FORMAT, "rebuilding", self._name, generation)
        writes = [put_json(CLUSTER_KEY, cluster), put_json(SECRET_KEY, SecretRecord(keys.verifier))]
        # Keys that are left over might pass for a whole and current copy.
        await self._metadata.txn(is_absent, [Delete("", prefix=True)])
        result = await self._metadata.txn(is_absent, [*writes, *generation_markers(generation)])
        if result.succeeded:
            _log.warning("Rebuilding etcd from the nodes' data directories.")

    async def _derive_keys(self, cluster_uuid: str) -> ClusterKeys:
        derive = self._environment.derive_keys
        return await asyncio.to_thread(derive, self._options.secret, cluster_uuid)

    async def _register(self) -> tuple[int, int]:
        node_key, live_key = NODE_PREFIX + self._name, LIVE_PREFIX + self._name
        while True:
            await self._mirror.wait_applied((await self._metadata.get(node_key)).revision)
            node, stale_live = await self._wait_until_name_is_free()
            if stale_live is not None:
                await self._metadata.revoke_lease(stale_live.lease)
            lease = await self._metadata.grant_lease(self._options.timing.node_lease)
            result = await self._metadata.txn(
                [Unchanged(node_key, revision_of(node)), Unchanged(live_key, 0)],
                [
                    put_json(node_key, self._node_record()),
                    put_json(live_key, LiveRecord(self._identity.boot_id), lease),
                ],
            )
            if result.succeeded:
                break
            await asyncio.sleep(_RETRY_SECONDS)
        if node is not None and read_json(node, MemberRecord).disk_id != self._identity.disk_id:
            _log.warning(
                "Node %r has come back with ANOTHER DATA DIRECTORY. Messages that were only in the"
                " former one are unavailable until it is put back.",
                self._name,
            )
        return lease, result.revision

    async def _wait_until_name_is_free(self) -> tuple[MetadataEntry | None, MetadataEntry | None]:
        """Wait until no running node has this name. Return its `node/` and stale `live/` entries.

        The lock on the data directory shows that its last process has ended, so that process's
        lease need not expire first. If the directory is a copy and the original's process is only
        frozen, that process stops when it finds itself replaced.
        """
        began_at, has_logged, entries = self._now(), False, self._mirror.entries
        while True:
            self._check_against_other_nodes()
            node, live = (entries.get(prefix + self._name) for prefix in (NODE_PREFIX, LIVE_PREFIX))
            if node is None:
                return None, live
            record = read_json(node, MemberRecord)
            is_same_disk = record.disk_id == self._identity.disk_id
            is_founding = self._cluster().state == "importing"
            if live is None and (is_same_disk or not is_founding):
                return node, None
            is_still_renewed = self._now() - began_at > 2 * record.lease_seconds
            is_taken = not is_same_disk and (is_founding or is_still_renewed)
            if is_taken or await self._dialer.probe(record.host, record.port, self._name):
                raise ClusterError(
                    f"the node name {self._name!r} is in use at {record.host}:{record.port},"
                    f" with {'a copy of this' if is_same_disk else 'another'} data directory;"
                    " stop that node, or choose another --node-name"
                )
            if is_same_disk:
                return node, live
            if not has_logged:
                _log.info("Waiting for the lease of the former node %r to end.", self._name)
                has_logged = True
            await asyncio.sleep(_RETRY_SECONDS)
            # An outage of the store extends every lease. This raises then, so the wait starts over.
            await self._metadata.get(LIVE_PREFIX + self._name)

    def _check_against_other_nodes(self) -> None:
        """Refuse another node's data directory, and a TLS setting unlike that of a live node."""
        for entry in self._mirror.with_prefix(NODE_PREFIX):
            name, record = entry.key.removeprefix(NODE_PREFIX), read_json(entry, MemberRecord)
            if name == self._name:
                continue
            if record.disk_id == self._identity.disk_id:
                raise ClusterError(
                    f"this data directory belongs to the node {name!r}, and cannot serve as"
                    f" {self._name!r}: give it --node-name {name}"
                )
            if LIVE_PREFIX + name in self._mirror.entries and record.tls != bool(self._options.tls):
                raise ClusterError(
                    f"node {name!r} has {'a' if record.tls else 'no'} certificate for its links:"
                    " set cluster_tls_certificate on all nodes or on none"
                )

    def _cluster(self) -> ClusterRecord:
        if CLUSTER_KEY not in self._mirror.entries:
            raise ClusterError("the cluster has been deleted from etcd")
        return read_json(self._mirror.entries[CLUSTER_KEY], ClusterRecord)

    def _node_record(self) -> MemberRecord:
        options = self._options
        return MemberRecord(
            host=options.advertised_host,
            port=options.advertised_port or self._port,
            disk_id=self._identity.disk_id,
            lease_seconds=options.timing.node_lease,
            tls=bool(options.tls),
            zone=options.zone,
            etcd_members=options.builtin_etcd.member_count if options.builtin_etcd else 0,
        )
