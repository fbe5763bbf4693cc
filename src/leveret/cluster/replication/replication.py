"""All the replicated queues, as this node takes part in them."""

import contextlib
import logging
from collections.abc import Callable
from functools import partial

import msgspec

from leveret.broker.ending import count_as_deleted
from leveret.broker.errors import RefusalError
from leveret.broker.queue import Queue
from leveret.cluster.definitions import keys
from leveret.cluster.definitions.batches import Proposal
from leveret.cluster.definitions.registry import ClusterRegistry
from leveret.cluster.errors import EtcdError
from leveret.cluster.etcd.operations import Change, Entry, Put, Unchanged
from leveret.cluster.membership.peer import Peer
from leveret.cluster.replication.copy import StoredCopy
from leveret.cluster.replication.founding import Founding
from leveret.cluster.replication.post import Post
from leveret.cluster.replication.protocol.group import Group
from leveret.cluster.replication.protocol.messages import Message
from leveret.cluster.replication.protocol.replica import Timing
from leveret.cluster.replication.protocol.throttle import Throttle
from leveret.cluster.replication.replication_link import ReplicationLink
from leveret.cluster.replication.shapes import wish_of
from leveret.cluster.traffic.traffic import Traffic
from leveret.runtime.scheduler import Procedure, Timer
from leveret.wire.link import Link

_TICK_MS = 50
_POSTS_PER_TURN = 64

_log = logging.getLogger("leveret.replication")


class Replication:
    def __init__(self, registry: ClusterRegistry, traffic: Traffic) -> None:
        self.registry = registry
        self.broker = registry.broker
        self.members = members = registry.members
        self.traffic = traffic
        lease = members.timing.lease
        self.timing = Timing(follower=lease / 5, resign=lease)
        traffic.hold_ms = round(3000 * lease)
        self.throttle = Throttle()
        self.groups = registry.groups
        self.posts: dict[int, Post] = {}  # Of those that this node has, or should have, a copy of.
        self.links: dict[str, ReplicationLink] = {}
        self.draining: set[str] = set()
        self.founding = Founding(self)
        self._idle_copies: dict[int, list[StoredCopy]] = {}  # Those that have no post, by queue.
        self._ticking: dict[Post, None] = {}
        self._timer = Timer(self.broker.scheduler, self._tick, steady=True)
        self._is_running = False
        members.carry_replication(self._connect)
        members.on_gone.append(self._on_gone)
        members.on_up.append(self._on_up)
        members.handle("replication.draining", bool, self._on_draining)

    def catch_up(self) -> None:
        """Once the definitions are in step. Nobody is elected before `start`."""
        for queue_id, records in list(self.broker.copies.items()):
            ordered = sorted(records, key=lambda record: record.generation)
            self._idle_copies[queue_id] = [StoredCopy(self.broker, record) for record in ordered]
        self._note_if_restored()
        for entry in self.members.mirror.under(keys.STATES):
            self._take_state(entry)
        self.founding.sweep(self._idle_copies)
        self.members.mirror.subscribe(self._on_revision)

    def start(self) -> None:
        """Once it has links to the nodes that can be reached."""
        self._is_running = True
        self.traffic.on_options = self._on_options
        for queue in list(self.traffic.everything.values()):
            self._on_options(queue)  # Which also asks again for the ticks that were not given.
        self._for_each_post(lambda post: post.replica.review())

    def stop(self) -> None:
        self._is_running = False
        self._timer.retire()
        for post in self.posts.values():
            post.replica.end()
        self.posts = {}

    def set_draining(self, is_draining: bool) -> None:
        self._note_draining(self.members.name, is_draining)
        self.members.broadcast("replication.draining", is_draining)

    def _note_if_restored(self) -> None:
        if not self.registry.backups.is_backup():
            return
        _log.info("This node runs on a backup. Its copies lead only if no other copy is newer.")
        for copies in self._idle_copies.values():
            for copy in copies:
                copy.set_restored(True)

    # For posts

    def take_copies(self, queue_id: int) -> list[StoredCopy]:
        return self._idle_copies.pop(queue_id, [])

    def idle_copies(self, queue_id: int) -> list[StoredCopy]:
        return self._idle_copies.get(queue_id, [])

    def keep_idle(self, copy: StoredCopy) -> None:
        self._idle_copies.setdefault(copy.record.queue_id, []).append(copy)

    def request_ticks(self, post: Post) -> None:
        if not self._ticking:
            self._timer.set_by(self.broker.scheduler.now_ms + _TICK_MS)
        self._ticking[post] = None

    def swap(self, queue: Queue, group: Group, revision: int, ended: Callable[[], None]) -> None:
        key = keys.state_key(queue.vhost.name, queue.id)
        self.members.spawn(self._swap(key, revision, msgspec.json.encode(group), ended))

    async def _swap(self, key: str, revision: int, value: bytes, ended: Callable[[], None]) -> None:
        proposer, unchanged = self.registry.proposer, Unchanged(key, revision)
        proposal = Proposal([unchanged], [Put(key, value)])
        with contextlib.suppress(EtcdError, RefusalError):
            while proposer.unchanged(key) == unchanged:  # It can fail by another in its batch.
                await self.members.applied((await proposer.batcher.submit(proposal, True)).revision)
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
                self._end(keys.queue_id_in(change.key))
        if any(change.key.startswith(("node/", "live/")) for change in changes):
            self._for_each_post(lambda post: post.replica.review())

    def _take_state(self, entry: Entry) -> None:
        queue_id, own = keys.queue_id_in(entry.key), self.members.name
        queue = self.traffic.everything.get(queue_id)
        if queue is None or queue.deleted:
            return
        group = self.groups[queue_id] = self._unless_outdated(queue, entry)
        if group.is_unproven:
            self.founding.offer_own_messages(queue)
        is_named = (group.leader, group.boot_id) == (own, self.members.boot_id)
        post = self.posts.get(queue_id)
        is_concerned = own in group.nodes or group.is_unproven
        is_new = post is None and (is_concerned or queue_id in self._idle_copies)
        if is_new:
            post = self.posts[queue_id] = Post(self, queue, group, entry.mod_revision)
        if post is not None and not is_new:
            post.replica.on_group(group, entry.mod_revision)
        if queue.remote is not None or not is_named:
            leader = "" if group.leader == own else group.leader
            self.traffic.follow(queue, leader, group.epoch, group.nodes != (leader,))
        if post is not None and is_new:
            post.replica.discard_spare_copies()
            if self._is_running:
                post.replica.review()
        if post is not None and not is_concerned and not post.replica.copies:
            self.posts.pop(queue_id).replica.end()

    def _unless_outdated(self, queue: Queue, entry: Entry) -> Group:
        """The group in an entry, or an unproven one if a copy here has seen a later epoch."""
        group = msgspec.json.decode(entry.value, type=Group)
        copies = self.broker.copies.get(queue.id, [])
        if group.is_unproven or all(copy.fence <= group.epoch for copy in copies):
            return group
        _log.warning("etcd has gone back to an earlier epoch of %r.", queue.description())
        self.members.spawn(self.registry.proposer.insist(partial(self._plan_reset, entry)))
        return group.unproven()

    def _plan_reset(self, outdated: Entry) -> Proposal | None:
        if self.members.mirror.entries.get(outdated.key) != outdated:
            return None
        group = msgspec.json.decode(outdated.value, type=Group).unproven()
        unchanged = Unchanged(outdated.key, outdated.mod_revision)
        return Proposal([unchanged], [Put(outdated.key, msgspec.json.encode(group))])

    def _end(self, queue_id: int) -> None:
        """End a queue's replication, since its group's key is gone from etcd.

        Unless the queue has been deleted, the key is put back and the copies stay.
        """
        queue = self.traffic.everything.get(queue_id)
        if queue is not None and not queue.deleted and queue.vhost.deletion is None:
            self.registry.orphans.put_back_group(queue)
            return
        self.groups.pop(queue_id, None)
        post = self.posts.pop(queue_id, None)
        if post is not None:
            count_as_deleted(post.queue)
            post.replica.end()
            for copy in post.replica.copies:
                copy.discard()
            post.replica.copies.clear()

    def _on_options(self, queue: Queue) -> None:
        post = self.posts.get(queue.id)
        if post is not None:
            post.wish = wish_of(queue)
            self.request_ticks(post)
        elif queue.id not in self.groups and queue.home == self.members.name and wish_of(queue):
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
        for post in list(self.posts.values()) if self._is_running else []:
            post.replica.on_link(node)

    def _receive(self, node: str, queue_id: int, message: Message | None) -> None:
        post = self.posts.get(queue_id)
        if post is None:  # Once it has one, that polls its leader.
            return
        if message is None:
            post.replica.follower.give_up()
        else:
            post.replica.on_message(node, message)

    def _on_up(self, peer: Peer) -> None:
        self.members.send(peer.name, "replication.draining", self.members.name in self.draining)

    def _on_gone(self, peer: Peer) -> None:
        self.draining.discard(peer.name)

    def _on_draining(self, peer: Peer, is_draining: bool) -> None:
        self._note_draining(peer.name, is_draining)

    def _note_draining(self, node: str, is_draining: bool) -> None:
        if is_draining != (node in self.draining):
            self.draining ^= {node}
            self._for_each_post(lambda post: post.replica.review())

    def _tick(self) -> None:
        ticking, self._ticking = list(self._ticking), {}
        self.broker.scheduler.spawn(self._visit(ticking, self._tick_one))

    def _tick_one(self, post: Post) -> None:
        if post.replica.tick():
            self.request_ticks(post)

    def _for_each_post(self, act: Callable[[Post], None]) -> None:
        self.broker.scheduler.spawn(self._visit(list(self.posts.values()), act))

    def _visit(self, posts: list[Post], act: Callable[[Post], None]) -> Procedure:
        for count, post in enumerate(posts, 1):
            if self._is_running and self.posts.get(post.queue.id) is post:
                act(post)
            if count % _POSTS_PER_TURN == 0:
                yield None
