"""Keeps one `Peer` for each other node in the metadata store, and gives each its incoming links."""

import math
from urllib.parse import unquote

from leveret.cluster.errors import ClusterError, LinkError
from leveret.cluster.links.connection import PeerConnection
from leveret.cluster.links.handshake import PROBE, Greeting
from leveret.cluster.links.listener import NotReadyError, PeerListener
from leveret.cluster.membership.lease_grant import LeaseGrant
from leveret.cluster.membership.node_lease import NodeLease
from leveret.cluster.membership.peer import Peer
from leveret.cluster.membership.peer_links import LinkContext, PeerLinks
from leveret.cluster.membership.records import (
    CLUSTER_KEY,
    LINKED_PREFIX,
    LIVE_PREFIX,
    NODE_PREFIX,
    SNAPSHOT_PREFIX,
    LiveRecord,
    MemberRecord,
    read_json,
)
from leveret.cluster.metadata.operations import Change, MetadataEntry
from leveret.cluster.options import Timing


class PeerTable:
    """Fills `peers` and `links` from the keys that each node has."""

    def __init__(
        self, peers: dict[str, Peer], context: LinkContext, lease: NodeLease, timing: Timing
    ) -> None:
        self.peers = peers
        self.links: dict[str, PeerLinks] = {}
        self._context = context
        self._mirror = context.mirror
        self._now = context.tasks.now
        self._lease = lease
        self._timing = timing
        self.is_started = False

    def watch_member_keys(self) -> None:
        """Add the nodes that the mirror has now, and follow later changes."""
        mirror = self._mirror
        prefixes = NODE_PREFIX, LIVE_PREFIX, LINKED_PREFIX, SNAPSHOT_PREFIX
        present = [entry for key, entry in mirror.entries.items() if key.startswith(prefixes)]
        self._on_revision(mirror.revision, [Change(entry.key, None, entry) for entry in present])
        mirror.subscribe(self._on_revision)

    def start(self, listener: PeerListener) -> None:
        """Start accepting and dialling links."""
        self.is_started = True
        listener.open(self._check_greeting, self._on_incoming_link)
        for links in self.links.values():
            links.start_dialling()

    def _check_greeting(self, greeting: Greeting) -> None:
        if greeting.purpose == PROBE:
            return
        if greeting.sender in self.links:
            self.links[greeting.sender].check_greeting(greeting)
        elif greeting.booted_at > self._mirror.revision:
            self._mirror.catch_up_to(greeting.booted_at)
            raise NotReadyError("this node has not heard of it yet")
        else:
            raise LinkError(f"node {greeting.sender!r} is not in the cluster")

    def _on_incoming_link(self, connection: PeerConnection, greeting: Greeting) -> None:
        if greeting.purpose == PROBE:
            connection.close()
        else:
            self.links[greeting.sender].attach(connection, greeting)

    def _on_revision(self, _revision: int, changes: list[Change]) -> None:
        for key, _old, new in changes:
            if key == CLUSTER_KEY and new is None:
                raise ClusterError("the cluster has been deleted from etcd")
            if key.startswith(NODE_PREFIX):
                self._on_node_key(key.removeprefix(NODE_PREFIX), new)
        for key, _old, new in changes:  # The other keys need their peer, so they come second.
            if key.startswith(LIVE_PREFIX):
                self._on_live_key(key.removeprefix(LIVE_PREFIX), new)
            elif key.startswith(LINKED_PREFIX):
                self._on_linked_key(key.removeprefix(LINKED_PREFIX), new)
            elif key.startswith(SNAPSHOT_PREFIX) and (
                peer := self.peers.get(unquote(key.removeprefix(SNAPSHOT_PREFIX)))
            ):
                peer.has_snapshot = new is not None

    def _on_node_key(self, name: str, entry: MetadataEntry | None) -> None:
        if name == self._context.local_name:
            if self.is_started:
                self._lease.require_registered(entry)
        elif entry is None:
            del self.peers[name]
            links = self.links.pop(name)
            links.stop_dialling()
            links.end_boot()
        else:
            record = read_json(entry, MemberRecord)
            if name not in self.peers:
                self.peers[name] = Peer(name, record, LeaseGrant(self._mirror), self._now)
                self.links[name] = PeerLinks(self.peers[name], self._context)
                if self.is_started:
                    self.links[name].start_dialling()
            peer = self.peers[name]
            peer.record = record
            peer.timing = Timing(max(record.lease_seconds, self._timing.node_lease))

    def _on_linked_key(self, name: str, entry: MetadataEntry | None) -> None:
        if (peer := self.peers.get(name)) is None:
            return
        if entry is not None:
            peer.linked_since = self._now()
        elif LIVE_PREFIX + name in self._mirror.entries or self._mirror.is_reloading:
            peer.linked_since = math.inf  # Otherwise it went with the lease: no renewal counts.

    def _on_live_key(self, name: str, entry: MetadataEntry | None) -> None:
        if name == self._context.local_name:
            self._lease.renewal_due.fire()
        elif (peer := self.peers.get(name)) is not None:
            peer.live_entry = entry
            if entry is None:
                peer.lease_ended_at = self._now()
                return
            self.links[name].on_boot_seen(read_json(entry, LiveRecord).boot_id, entry.mod_revision)
            peer.seen_live_at = self._now()
            is_linked = LINKED_PREFIX + name in self._mirror.entries
            peer.linked_since = self._now() if is_linked else math.inf
            peer.closed_last_link = peer.refuses_connections = False
            peer.seems_dead = peer.is_leaving = False
            peer.redial.fire()
