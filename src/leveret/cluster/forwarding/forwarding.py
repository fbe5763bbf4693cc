"""All the traffic between this node and the others."""

from collections.abc import Callable
from functools import partial
from typing import Final, final

from mypy_extensions import i64

from leveret.broker.broker import Broker
from leveret.broker.errors import RefusalError, ReplyCode
from leveret.broker.limits import Budget
from leveret.broker.queue.ending import become_remote
from leveret.broker.queue.queue import Queue
from leveret.broker.queue.remote import Peers
from leveret.broker.session.client import Client
from leveret.broker.session.subscription import Subscription
from leveret.broker.session.transaction import Transaction
from leveret.cluster.forwarding import frames
from leveret.cluster.forwarding.client.distributed_commit import DistributedCommit
from leveret.cluster.forwarding.client.failover import Failover
from leveret.cluster.forwarding.client.peer_client import PeerClient, Question
from leveret.cluster.forwarding.client.queue_proxy import QueueProxy
from leveret.cluster.forwarding.delivered_positions import DeliveredPositions, delivered_positions
from leveret.cluster.forwarding.link import ForwardingLink
from leveret.cluster.forwarding.server.consumer_proxy import LinkSink
from leveret.protocols.common.link import Link
from leveret.runtime.future import Future
from leveret.storage.queue.backlog import Backlog
from leveret.storage.replica.delivery_counts import cap_delivery_counts

_WINDOW_BYTES: Final = 128 << 20
_INBOX_BYTES: Final = 64 << 20
_HELD_BYTES: Final = 64 << 20
_PLACE_KEPT_MS: Final = 1000  # For a single active consumer to find the new leader.


def _ignore(queue: Queue) -> None:
    pass


@final
class Route:
    """The way to one node. It outlasts its links."""

    def __init__(self) -> None:
        self.link: ForwardingLink | None = None
        self.ingress: PeerClient | None = None


@final
class Forwarding(Peers):
    def __init__(self, broker: Broker) -> None:
        """Before the broker starts, so that it sees every queue."""
        self.broker = broker
        self.local_queues: dict[int, Queue] = {}  # Those that live here, by id.
        self.queue_counts: dict[str, int] = {}  # How many queues each node has.
        self.all_queues: dict[int, Queue] = {}  # And those that live elsewhere.
        self.replicated_ids: set[int] = set()  # The ids of those that may move.
        self._led: dict[int, Queue] = {}  # By id plus epoch.
        self._keys: dict[int, int] = {}  # Of those, by id.
        self.on_options: Callable[[Queue], None] = _ignore
        self.delete_leaderless: Callable[[Queue], Future]  # Set by whoever changes definitions.
        self.leader_timeout_ms = 30_000  # How long a publish waits for a leader.
        self.held = Budget(_HELD_BYTES)
        self.windows = Budget(_WINDOW_BYTES)  # The credit that feeds have beyond their least.
        self.inboxes = Budget(_INBOX_BYTES)  # What has arrived for clients that do not read.
        self.delivered = DeliveredPositions(broker.scheduler)
        self._routes: dict[str, Route] = {}
        broker.peers = self

    def connect(self, node: str, link: Link) -> ForwardingLink:
        """It takes the place of any other link to that node."""
        route = self._route(node)
        if route.link is not None:
            route.link.abort()
        route.link = ForwardingLink(self, node, link)
        route.ingress = route.link.ingress
        return route.link

    def disconnect(self, link: ForwardingLink) -> None:
        route = self._route(link.ingress.node)
        route.link = route.ingress = None

    def served(self, key: int) -> Queue | None:
        return self.local_queues.get(key) or self._led.get(key)

    def standby_consumers(self, node: str) -> list[int]:
        link = self._route(node).link
        return [] if link is None else link.home.standby_feeds()

    def adopt(self, queue: Queue) -> None:
        self.queue_counts[queue.owner_node] = self.queue_counts.get(queue.owner_node, 0) + 1
        self.all_queues[queue.id] = queue
        if queue.id in self.broker.replica_records:  # Only its replica may change that.
            self.follow(queue, "", 0, True)
        elif queue.owner_node == self.broker.options.node_name:
            self.local_queues[queue.id] = queue
        else:
            self._make_proxy(queue)

    def on_options_changed(self, queue: Queue) -> None:
        self.on_options(queue)

    def forget(self, queue: Queue) -> None:
        self.queue_counts[queue.owner_node] -= 1
        del self.all_queues[queue.id]
        self.replicated_ids.discard(queue.id)
        self._unlist(queue)
        proxy, queue.remote = queue.remote, None  # Which breaks their cycle.
        if isinstance(proxy, QueueProxy) and proxy.failover is not None:
            proxy.failover.stop()
            proxy.failover = None

    def follow(self, queue: Queue, leader: str, epoch: int, is_worth_waiting: bool) -> None:
        """A replicated queue is not served here. With no leader, its clients wait for one."""
        queue.is_replicated = True
        self.replicated_ids.add(queue.id)
        proxy = queue.remote if isinstance(queue.remote, QueueProxy) else self._make_proxy(queue)
        key, route = queue.id + epoch, self._route(leader)
        failover = proxy.failover
        if failover is None:
            failover = proxy.failover = Failover(proxy, queue, self)
            failover.keep_leader(proxy.route.ingress if proxy.feeds else None)
        failover.is_worth_waiting = is_worth_waiting
        if key != proxy.key or route is not proxy.route:
            proxy.key, proxy.route = key, route
            proxy.detach()
        self._set_home(queue, leader or queue.owner_node)

    def lead(self, queue: Queue, backlog: Backlog, epoch: int) -> None:
        """Its consumers and its held publishes go on here."""
        queue.is_replicated = True
        self.replicated_ids.add(queue.id)
        self._set_home(queue, self.broker.options.node_name)
        self.local_queues[queue.id] = self._led[queue.id + epoch] = queue
        self._keys[queue.id] = queue.id + epoch
        proxy = queue.remote
        if not isinstance(proxy, QueueProxy):
            return
        proxy.detach()
        consumers = _take_consumers(queue)
        self.delivered.apply(queue.id + epoch - 1, backlog)
        queue.open(backlog)
        if queue.options.single_active_consumer and queue.ready():
            queue.consumers.reserve_active()
            queue.scheduler.sleep(_PLACE_KEPT_MS).then(
                partial(queue.consumers.release_active, None)
            )
        for consumer in consumers:
            consumer.remote_consumer = None
            if queue.consumers.admits(consumer.exclusive):
                queue.consumers.add(consumer)
                if consumer.unacked:
                    queue.consumers.release_active(consumer)
            else:
                consumer.revoke()
        queue.restart_idle_timer()
        if proxy.failover is not None:
            proxy.failover.offer_here()
            proxy.failover = None

    def commit(self, transaction: Transaction, ended: Future) -> None:
        self.broker.scheduler.spawn(DistributedCommit(transaction, ended).run())

    def recall(self, client: Client, name: str) -> int | None:
        answer = client.take_answered((frames.DELETE, name))
        if not isinstance(answer, Question):
            return None
        failure, queue = answer.answered.error, client.vhost.queues.get(name)
        if failure is None:
            return int(answer.first)
        is_unserved = isinstance(failure, RefusalError) and failure.code == ReplyCode.NOT_FOUND
        if not is_unserved or (queue is not None and not queue.is_replicated):
            raise failure
        proxy = (
            None
            if queue is None or answer.era != i64(queue.main_subqueue.generation)
            else queue.remote
        )
        if isinstance(proxy, QueueProxy):
            proxy.detach()
        return None  # Its next leader is asked.

    def _make_proxy(self, queue: Queue) -> QueueProxy:
        """Consumers of this node stay. Those of others are told, and find the queue anew."""
        if queue.id in self._keys:
            self._report_delivered(queue, self._keys[queue.id])
        self._unlist(queue)
        backlog, consumers = queue.backlog, _take_consumers(queue)
        if backlog.replicator is not None:
            _keep_within_delivery_limit(queue)
        proxy = QueueProxy(queue, self._route(queue.owner_node))
        become_remote(queue, proxy)
        copies = self.broker.replica_records.get(queue.id, [])
        if not any(copy.backlog_id == backlog.id for copy in copies) and not backlog.index:
            backlog.store.backlogs.pop(backlog.id, None)  # It never held anything.
            backlog.subqueues = {}  # Which breaks their cycle.
        for consumer in consumers:
            if isinstance(consumer.session.sink, LinkSink):
                consumer.revoke()
            else:
                queue.consumers.add(consumer)
        return proxy

    def _report_delivered(self, queue: Queue, key: int) -> None:
        peers = [route.ingress for route in self._routes.values() if route.ingress is not None]
        for subqueue, position in delivered_positions(queue):
            self.delivered.note(key, subqueue, position)  # This node may lead the next epoch too.
            for peer in peers:
                if peer.peer_revision >= frames.REVISION_WITH_DELIVERED:
                    peer.sender.send(frames.DELIVERED, key, subqueue, position)

    def _unlist(self, queue: Queue) -> None:
        self.local_queues.pop(queue.id, None)
        self._led.pop(self._keys.pop(queue.id, 0), None)

    def _set_home(self, queue: Queue, node: str) -> None:
        self.queue_counts[queue.owner_node] -= 1
        self.queue_counts[node] = self.queue_counts.get(node, 0) + 1
        queue.owner_node = node

    def _route(self, node: str) -> Route:
        route = self._routes.get(node)
        if route is None:
            route = self._routes[node] = Route()
        return route


def _take_consumers(queue: Queue) -> list[Subscription]:
    consumers = [each for each in queue.consumers.all if isinstance(each, Subscription)]
    for consumer in reversed(consumers):
        queue.consumers.remove(consumer)
    return consumers


def _keep_within_delivery_limit(queue: Queue) -> None:
    """Keep a hand-over from dead-lettering the messages that consumers are still working on."""
    limit = queue.options.delivery_limit
    if limit is not None and queue.unacked:
        for subqueue in queue.backlog.subqueues.values():
            if subqueue.is_deliverable:
                cap_delivery_counts(subqueue, limit)
