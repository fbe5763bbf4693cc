"""Founding a cluster or being let into one. A node that is refused has written nothing."""

import asyncio
import logging
import time
import uuid
from collections.abc import Awaitable, Callable
from typing import TypeVar

from msgspec.structs import replace

from leveret.cluster.errors import (
    ClusterError,
    LinkError,
    MetadataError,
    MetadataTlsError,
    MetadataUnavailableError,
)
from leveret.cluster.links.handshake import PROBE, ClusterKeys, NodeIdentity
from leveret.cluster.links.listener import PeerListener
from leveret.cluster.membership.encryption_upgrade import EncryptionUpgrade
from leveret.cluster.membership.records import (
    CLUSTER_KEY,
    FORMAT,
    LIVE_PREFIX,
    NODE_PREFIX,
    PLAIN_FORMAT,
    SECRET_KEY,
    ClusterRecord,
    LiveRecord,
    NodeRecord,
    SecretRecord,
    put_json,
    read_json,
)
from leveret.cluster.membership.secret import change_secret, check_secret
from leveret.cluster.metadata.client import MetadataClient, rollback_message
from leveret.cluster.metadata.mirror import MetadataMirror
from leveret.cluster.metadata.operations import Entry, Unchanged
from leveret.cluster.options import ClusterOptions

_RETRY_SECONDS = 0.1
_QUIET_SECONDS = 2

_T = TypeVar("_T")

_log = logging.getLogger("leveret.cluster")


class ClusterJoiner:
    def __init__(
        self,
        options: ClusterOptions,
        identity: NodeIdentity,
        door: PeerListener,
        etcd: MetadataClient,
        mirror: MetadataMirror,
    ) -> None:
        self._options = options
        self._identity = identity
        self._door = door
        self._etcd = etcd
        self._mirror = mirror
        self._name = options.node_name
        self.encryption_upgrade: EncryptionUpgrade  # Once it is open.

    async def open(self, known_uuid: str, known_revision: int) -> bool:
        """True if this node is the founder, and the cluster is not ready yet."""
        await self._patiently(lambda: self._meet(known_uuid, known_revision))
        await self._patiently(self._mirror.start)
        await self._await_name()
        founder = self._cluster().founder
        began_at: float | None = time.monotonic()
        while self._cluster().state == "importing" and founder != self._name:
            if began_at is not None and time.monotonic() > began_at + _QUIET_SECONDS:
                _log.info("Waiting for node %r to finish founding the cluster.", founder)
                began_at = None
            await asyncio.sleep(_RETRY_SECONDS / 4)
        return self._cluster().state == "importing"

    async def mark_ready(self) -> None:
        entry, ready = self._mirror.entries[CLUSTER_KEY], replace(self._cluster(), state="ready")
        unchanged = [Unchanged(CLUSTER_KEY, entry.mod_revision)]
        outcome = await self._patiently(
            lambda: self._etcd.txn(unchanged, [put_json(CLUSTER_KEY, ready)])
        )
        await self._mirror.wait_applied(outcome.revision)

    async def register(self) -> tuple[int, int]:
        """Write `node/` and `live/`. Returns the lease, and the revision of that write."""
        return await self._patiently(self._register)

    async def _patiently(self, attempt: Callable[[], Awaitable[_T]]) -> _T:
        seconds = self._options.etcd_wait_seconds
        deadline, has_told = time.monotonic() + seconds, False
        while True:
            try:
                return await attempt()
            except MetadataUnavailableError as error:
                if isinstance(error, MetadataTlsError) or time.monotonic() >= deadline:
                    raise ClusterError(f"cannot reach etcd: {error}") from None
                if not has_told:
                    _log.warning("Waiting up to %d s for etcd: %s.", seconds, error)
                    has_told = True
            except MetadataError as error:
                raise ClusterError(f"etcd refuses this node: {error}") from None
            await asyncio.sleep(_RETRY_SECONDS)

    async def _meet(self, known_uuid: str, known_revision: int) -> None:
        while True:
            outcome = await self._etcd.get(CLUSTER_KEY, SECRET_KEY)
            cluster, secret = outcome.entries
            record = read_json(cluster, ClusterRecord) if cluster else None
            if known_uuid and (record is None or record.uuid != known_uuid):
                raise ClusterError(
                    f"this data directory belongs to the cluster {known_uuid}, but etcd holds"
                    f" {f'the cluster {record.uuid}' if record else 'none'} under"
                    f" {self._options.etcd.prefix}; check --etcd and cluster_name"
                )
            if outcome.revision < known_revision and not self._options.accepts_restored_etcd:
                raise ClusterError(rollback_message(known_revision, outcome.revision))
            if record is None:
                await self._found()
            elif await self._prove_secret(record, secret, known_revision):
                return

    async def _found(self) -> None:
        """Whichever of several nodes wins, each then reads what was written."""
        record = ClusterRecord(str(uuid.uuid4()), FORMAT, "importing", self._name)
        keys = await self._derive(record.uuid)
        writes = [
            put_json(CLUSTER_KEY, record),
            put_json(SECRET_KEY, SecretRecord(keys.verifier)),
            put_json(NODE_PREFIX + self._name, self._own_record()),
        ]
        if (await self._etcd.txn([Unchanged(CLUSTER_KEY, 0)], writes)).succeeded:
            _log.info("Founding a cluster under %s in etcd.", self._options.etcd.prefix)

    async def _prove_secret(
        self, cluster: ClusterRecord, secret: Entry | None, known_revision: int
    ) -> bool:
        if cluster.format not in (PLAIN_FORMAT, FORMAT):
            raise ClusterError(
                f"the cluster's keys have format {cluster.format}; this release knows {FORMAT}"
            )
        keys = await self._derive(cluster.uuid)
        if secret is None:  # An operator has deleted it, to change the secret.
            await change_secret(self._etcd, self._options, cluster, keys, known_revision)
            return False
        check_secret(self._etcd, keys, secret)
        self.encryption_upgrade = EncryptionUpgrade(self._name, keys, self._etcd, self._mirror)
        self._identity.cluster, self._identity.key = cluster.uuid, keys.link
        return True

    async def _derive(self, cluster: str) -> ClusterKeys:
        return await asyncio.to_thread(ClusterKeys.derive, self._options.secret, cluster)

    def _require_fitting(self) -> None:
        for entry in self._mirror.with_prefix(NODE_PREFIX):
            name, record = entry.key.removeprefix(NODE_PREFIX), read_json(entry, NodeRecord)
            if name != self._name and record.disk_id == self._identity.disk_id:
                raise ClusterError(
                    f"this data directory belongs to the node {name!r}, and cannot serve as"
                    f" {self._name!r}: give it --node-name {name}"
                )
            is_other_live = name != self._name and LIVE_PREFIX + name in self._mirror.entries
            if is_other_live and record.tls != bool(self._options.tls):
                raise ClusterError(
                    f"node {name!r} has {'a' if record.tls else 'no'} certificate for its links:"
                    " set cluster_tls_certificate on all nodes or on none"
                )

    async def _register(self) -> tuple[int, int]:
        node_key, live_key = NODE_PREFIX + self._name, LIVE_PREFIX + self._name
        while True:
            await self._mirror.wait_applied((await self._etcd.get(node_key)).revision)
            node, live = await self._await_name()
            if live is not None:
                await self._etcd.revoke_lease(live.lease)
            lease = await self._etcd.grant_lease(self._options.timing.lease)
            outcome = await self._etcd.txn(
                [Unchanged(node_key, node.mod_revision if node else 0), Unchanged(live_key, 0)],
                [
                    put_json(node_key, self._own_record()),
                    put_json(live_key, LiveRecord(self._identity.boot_id), lease),
                ],
            )
            if outcome.succeeded:
                if (
                    node is not None
                    and read_json(node, NodeRecord).disk_id != self._identity.disk_id
                ):
                    _log.warning(
                        "Node %r has come back with ANOTHER DATA DIRECTORY. Whatever only the"
                        " former one held is out of reach until that returns.",
                        self._name,
                    )
                return lease, outcome.revision
            await asyncio.sleep(_RETRY_SECONDS)

    async def _await_name(self) -> tuple[Entry | None, Entry | None]:
        """Until no running node has it. Returns its `node/` key, and a `live/` key that is stale.

        This directory's lock shows that its own last process has ended, so that lease need not run
        out. Should this be a copy, and the original frozen, that stops when it finds itself
        replaced.
        """
        began_at, has_told = time.monotonic(), False
        while True:
            self._require_fitting()
            node, live = (
                self._mirror.entries.get(kind + self._name) for kind in (NODE_PREFIX, LIVE_PREFIX)
            )
            if node is None:
                return None, live
            record = read_json(node, NodeRecord)
            is_own = record.disk_id == self._identity.disk_id
            is_founding = self._cluster().state == "importing"
            if live is None and (is_own or not is_founding):
                return node, None
            is_renewed = time.monotonic() - began_at > 2 * record.lease_seconds
            if (not is_own and (is_founding or is_renewed)) or await self._answers(record):
                raise ClusterError(
                    f"the node name {self._name!r} is in use at {record.host}:{record.port},"
                    f" with {'a copy of this' if is_own else 'another'} data directory;"
                    " stop that node, or choose another --node-name"
                )
            if is_own:
                return node, live
            if not has_told:
                _log.info("Waiting for the lease of the former node %r to end.", self._name)
                has_told = True
            await asyncio.sleep(_RETRY_SECONDS)

    async def _answers(self, node: NodeRecord) -> bool:
        try:
            stream, _ = await self._door.dial(node.host, node.port, self._name, PROBE)
        except (ConnectionRefusedError, LinkError):
            return False
        stream.drop()
        return True

    def _cluster(self) -> ClusterRecord:
        if CLUSTER_KEY not in self._mirror.entries:
            raise ClusterError("the cluster has been deleted from etcd")
        return read_json(self._mirror.entries[CLUSTER_KEY], ClusterRecord)

    def _own_record(self) -> NodeRecord:
        options = self._options
        place = options.advertised_host, options.advertised_port or self._door.port
        return NodeRecord(*place, self._identity.disk_id, options.timing.lease, bool(options.tls))
