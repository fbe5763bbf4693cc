"""All the replicated queues, as this node takes part in them."""

import contextlib
import logging
from collections.abc import Callable
from functools import partial

import msgspec

from leveret.broker.errors import RefusalError
from leveret.broker.queue.ending import count_as_deleted
from leveret.broker.queue.queue import Queue
from leveret.cluster.definitions import keys
from leveret.cluster.definitions.batches import Proposal
from leveret.cluster.definitions.registry import ClusterRegistry
from leveret.cluster.errors import MetadataError
from leveret.cluster.forwarding.forwarding import Forwarding
from leveret.cluster.membership.peer import Peer
from leveret.cluster.metadata.operations import Change, Entry, Put, Unchanged
from leveret.cluster.replica_group import ReplicaGroup
from leveret.cluster.replication.group_creation import GroupCreation
from leveret.cluster.replication.link import ReplicationLink
from leveret.cluster.replication.placement import replication_policy_of
from leveret.cluster.replication.protocol.member import Timing
from leveret.cluster.replication.protocol.messages import Message
from leveret.cluster.replication.protocol.throttle import CatchUpThrottle
from leveret.cluster.replication.replica_host import ReplicaHost
from leveret.cluster.replication.stored_replica import StoredReplica
from leveret.protocols.common.link import Link
from leveret.runtime.scheduler import Procedure, Timer

_TICK_MS = 50
_POSTS_PER_TURN = 64

_log = logging.getLogger("leveret.replication")


class Replication:
    def __init__(self, registry: ClusterRegistry, traffic: Forwarding) -> None:
        self.registry = registry
        self.broker = registry.broker
        self.members = members = registry.members
        self.traffic = traffic
        lease = members.timing.lease
        self.timing = Timing(follower=lease / 5, resign=lease)
        traffic.limits.leader_timeout_ms = round(3000 * lease)
        self.throttle = CatchUpThrottle()
        self.groups = registry.groups
        self.hosts: dict[
            int, ReplicaHost
        ] = {}  # Of those that this node has, or should have, a copy of.
        self.links: dict[str, ReplicationLink] = {}
        self.draining: set[str] = set()
        self.founding = GroupCreation(self)
        self._idle_copies: dict[int, list[StoredReplica]] = {}  # Those that have no post, by queue.
        self._ticking: dict[ReplicaHost, None] = {}
        self._timer = Timer(self.broker.scheduler, self._tick, steady=True)
        self._is_running = False
        members.serve_replication(self._connect)
        members.on_gone.append(self._on_gone)
        members.on_up.append(self._on_up)
        members.handle("replication.draining", bool, self._on_draining)

    def catch_up(self) -> None:
        """Once the definitions are in step. Nobody is elected before `start`."""
        for queue_id, records in list(self.broker.replica_records.items()):
            ordered = sorted(records, key=lambda record: record.generation)
            self._idle_copies[queue_id] = [StoredReplica(self.broker, record) for record in ordered]
        self._note_if_restored()
        for entry in self.members.mirror.with_prefix(keys.STATES):
            self._take_state(entry)
        self.founding.sweep(self._idle_copies)
        self.members.mirror.subscribe(self._on_revision)

    def start(self) -> None:
        """Once it has links to the nodes that can be reached."""
        self._is_running = True
        self.traffic.on_options = self._on_options
        for queue in list(self.traffic.all_queues.values()):
            self._on_options(queue)  # Which also asks again for the ticks that were not given.
        self._for_each_post(lambda post: post.member.review())

    def stop(self) -> None:
        self._is_running = False
        self._timer.close()
        for post in self.hosts.values():
            post.member.end()
        self.hosts = {}

    def set_draining(self, is_draining: bool) -> None:
        self._note_draining(self.members.local_name, is_draining)
        self.members.broadcast("replication.draining", is_draining)

    def _note_if_restored(self) -> None:
        if not self.registry.backups.is_backup():
            return
        _log.info("This node runs on a backup. Its copies lead only if no other copy is newer.")
        for copies in self._idle_copies.values():
            for copy in copies:
                copy.set_restored(True)

    # For posts

    def take_copies(self, queue_id: int) -> list[StoredReplica]:
        return self._idle_copies.pop(queue_id, [])

    def idle_copies(self, queue_id: int) -> list[StoredReplica]:
        return self._idle_copies.get(queue_id, [])

    def keep_idle(self, copy: StoredReplica) -> None:
        self._idle_copies.setdefault(copy.record.queue_id, []).append(copy)

    def request_ticks(self, post: ReplicaHost) -> None:
        if not self._ticking:
            self._timer.set_if_sooner(self.broker.scheduler.now_ms + _TICK_MS)
        self._ticking[post] = None

    def swap(
        self, queue: Queue, group: ReplicaGroup, revision: int, ended: Callable[[], None]
    ) -> None:
        key = keys.state_key(queue.vhost.name, queue.id)
        self.members.spawn(self._swap(key, revision, msgspec.json.encode(group), ended))

    async def _swap(self, key: str, revision: int, value: bytes, ended: Callable[[], None]) -> None:
        proposer, unchanged = self.registry.proposer, Unchanged(key, revision)
        proposal = Proposal([unchanged], [Put(key, value)])
        with contextlib.suppress(MetadataError, RefusalError):
            while proposer.unchanged(key) == unchanged:  # It can fail by another in its batch.
                await self.members.wait_applied(
                    (await proposer.batcher.submit(proposal, True)).revision
                )
        self.broker.scheduler.read_clock()
        ended()

    # Events

    def _on_revision(self, revision: int, changes: list[Change]) -> None:
        for change in changes:
            if not change.key.startswith(keys.STATES):
                continue
            if change.new is not None:
                self._take_state(change.new)
            else:
                self._end(keys.queue_id_of_state_key(change.key))
        if any(change.key.startswith(("node/", "live/")) for change in changes):
            self._for_each_post(lambda post: post.member.review())

    def _take_state(self, entry: Entry) -> None:
        queue_id, own = keys.queue_id_of_state_key(entry.key), self.members.local_name
        queue = self.traffic.all_queues.get(queue_id)
        if queue is None or queue.deleted:
            return
        group = self.groups[queue_id] = self._unless_outdated(queue, entry)
        if group.needs_recovery:
            self.founding.offer_own_messages(queue)
        is_named = (group.leader, group.boot_id) == (own, self.members.boot_id)
        post = self.hosts.get(queue_id)
        is_concerned = own in group.nodes or group.needs_recovery
        is_new = post is None and (is_concerned or queue_id in self._idle_copies)
        if is_new:
            post = self.hosts[queue_id] = ReplicaHost(self, queue, group, entry.mod_revision)
        if post is not None and not is_new:
            post.member.on_group(group, entry.mod_revision)
        if queue.remote is not None or not is_named:
            leader = "" if group.leader == own else group.leader
            self.traffic.follow(queue, leader, group.epoch, has_successor=group.nodes != (leader,))
        if post is not None and is_new:
            post.member.discard_spare_copies()
            if self._is_running:
                post.member.review()
        if post is not None and not is_concerned and not post.member.copies:
            self.hosts.pop(queue_id).member.end()

    def _unless_outdated(self, queue: Queue, entry: Entry) -> ReplicaGroup:
        """The group in an entry, or an unproven one if a copy here has seen a later epoch."""
        group = msgspec.json.decode(entry.value, type=ReplicaGroup)
        copies = self.broker.replica_records.get(queue.id, [])
        if group.needs_recovery or all(copy.fence <= group.epoch for copy in copies):
            return group
        _log.warning("etcd has gone back to an earlier epoch of %r.", queue.description())
        self.members.spawn(
            self.registry.proposer.propose_until_done(partial(self._plan_reset, entry))
        )
        return group.reset_for_recovery()

    def _plan_reset(self, outdated: Entry) -> Proposal | None:
        if self.members.mirror.entries.get(outdated.key) != outdated:
            return None
        group = msgspec.json.decode(outdated.value, type=ReplicaGroup).reset_for_recovery()
        unchanged = Unchanged(outdated.key, outdated.mod_revision)
        return Proposal([unchanged], [Put(outdated.key, msgspec.json.encode(group))])

    def _end(self, queue_id: int) -> None:
        """End a queue's replication, since its group's key is gone from etcd.

        Unless the queue has been deleted, the key is put back and the copies stay.
        """
        queue = self.traffic.all_queues.get(queue_id)
        if queue is not None and not queue.deleted and queue.vhost.deletion is None:
            self.registry.orphans.write_back_group(queue)
            return
        self.groups.pop(queue_id, None)
        post = self.hosts.pop(queue_id, None)
        if post is not None:
            count_as_deleted(post.queue)
            post.member.end()
            for copy in post.member.copies:
                copy.discard()
            post.member.copies.clear()

    def _on_options(self, queue: Queue) -> None:
        post = self.hosts.get(queue.id)
        if post is not None:
            post.policy = replication_policy_of(queue)
            self.request_ticks(post)
        elif (
            queue.id not in self.groups
            and queue.owner_node == self.members.local_name
            and replication_policy_of(queue)
        ):
            self.founding.convert(queue)

    def _connect(self, node: str, link: Link) -> ReplicationLink:
        receive, on_lost = partial(self._receive, node), partial(self._on_lost, node)
        clock_ahead_ms = self.broker.scheduler.peer_clocks.ahead_ms(node)
        self.links[node] = ReplicationLink(
            self.broker, link, receive, self._review_sharing, on_lost, clock_ahead_ms
        )
        self._tell_of_link(node)
        return self.links[node]

    def _on_lost(self, node: str) -> None:
        del self.links[node]
        self._review_sharing()
        self._tell_of_link(node)

    def _review_sharing(self) -> None:
        is_outdated = any(link.is_outdated for link in self.links.values())
        self.broker.store.sharing.is_allowed = not is_outdated

    def _tell_of_link(self, node: str) -> None:
        """At once, since no message of a new link may come before it."""
        for post in list(self.hosts.values()) if self._is_running else []:
            post.member.on_link(node)

    def _receive(self, node: str, queue_id: int, message: Message | None) -> None:
        post = self.hosts.get(queue_id)
        if post is None:  # Once it has one, that polls its leader.
            return
        if message is None:
            post.member.follower.give_up()
        else:
            post.member.on_message(node, message)

    def _on_up(self, peer: Peer) -> None:
        self.members.send(
            peer.name, "replication.draining", self.members.local_name in self.draining
        )

    def _on_gone(self, peer: Peer) -> None:
        self.draining.discard(peer.name)

    def _on_draining(self, peer: Peer, is_draining: bool) -> None:
        self._note_draining(peer.name, is_draining)

    def _note_draining(self, node: str, is_draining: bool) -> None:
        if is_draining != (node in self.draining):
            self.draining ^= {node}
            self._for_each_post(lambda post: post.member.review())

    def _tick(self) -> None:
        ticking, self._ticking = list(self._ticking), {}
        self.broker.scheduler.spawn(self._visit(ticking, self._tick_one))

    def _tick_one(self, post: ReplicaHost) -> None:
        if post.member.tick():
            self.request_ticks(post)

    def _for_each_post(self, act: Callable[[ReplicaHost], None]) -> None:
        self.broker.scheduler.spawn(self._visit(list(self.hosts.values()), act))

    def _visit(self, posts: list[ReplicaHost], act: Callable[[ReplicaHost], None]) -> Procedure:
        for count, post in enumerate(posts, 1):
            if self._is_running and self.hosts.get(post.queue.id) is post:
                act(post)
            if count % _POSTS_PER_TURN == 0:
                yield None
