"""All the traffic between this node and the others."""

from collections.abc import Callable
from functools import partial
from typing import Final, final

from mypy_extensions import i64

from leveret.broker.broker import Broker
from leveret.broker.client import Client
from leveret.broker.ending import live_elsewhere
from leveret.broker.errors import Code, RefusalError
from leveret.broker.limits import Budget
from leveret.broker.queue import Queue
from leveret.broker.remote import Peers
from leveret.broker.subscription import Subscription
from leveret.broker.transaction import Transaction
from leveret.cluster.traffic import frames
from leveret.cluster.traffic.commit import Commit
from leveret.cluster.traffic.delivered import DeliveredPositions, delivered_positions
from leveret.cluster.traffic.failover import Failover
from leveret.cluster.traffic.ingress import Ingress, Question
from leveret.cluster.traffic.proxy import Proxy
from leveret.cluster.traffic.supply import LinkOutlet
from leveret.cluster.traffic.traffic_link import TrafficLink
from leveret.runtime.pending import Pending
from leveret.storage.backlog import Backlog
from leveret.storage.delivery_counts import cap_delivery_counts
from leveret.wire.link import Link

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
        self.link: TrafficLink | None = None
        self.ingress: Ingress | None = None


@final
class Traffic(Peers):
    def __init__(self, broker: Broker) -> None:
        """Before the broker starts, so that it sees every queue."""
        self.broker = broker
        self.queues: dict[int, Queue] = {}  # Those that live here, by id.
        self.homes: dict[str, int] = {}  # How many queues each node has.
        self.everything: dict[int, Queue] = {}  # And those that live elsewhere.
        self.replicated: set[int] = set()  # The ids of those that may move.
        self._led: dict[int, Queue] = {}  # By id plus epoch.
        self._keys: dict[int, int] = {}  # Of those, by id.
        self.on_options: Callable[[Queue], None] = _ignore
        self.delete_leaderless: Callable[[Queue], Pending]  # Set by whoever changes definitions.
        self.hold_ms = 30_000  # How long a publish waits for a leader.
        self.held = Budget(_HELD_BYTES)
        self.windows = Budget(_WINDOW_BYTES)  # The credit that feeds have beyond their least.
        self.inboxes = Budget(_INBOX_BYTES)  # What has arrived for clients that do not read.
        self.delivered = DeliveredPositions(broker.scheduler)
        self._routes: dict[str, Route] = {}
        broker.peers = self

    def connect(self, node: str, link: Link) -> TrafficLink:
        """It takes the place of any other link to that node."""
        route = self._route(node)
        if route.link is not None:
            route.link.abort()
        route.link = TrafficLink(self, node, link)
        route.ingress = route.link.ingress
        return route.link

    def disconnect(self, link: TrafficLink) -> None:
        route = self._route(link.ingress.node)
        route.link = route.ingress = None

    def served(self, key: int) -> Queue | None:
        return self.queues.get(key) or self._led.get(key)

    def standby_feeds(self, node: str) -> list[int]:
        link = self._route(node).link
        return [] if link is None else link.home.standby_feeds()

    def adopt(self, queue: Queue) -> None:
        self.homes[queue.home] = self.homes.get(queue.home, 0) + 1
        self.everything[queue.id] = queue
        if queue.id in self.broker.copies:  # Only its replica may change that.
            self.follow(queue, "", 0, True)
        elif queue.home == self.broker.options.node_name:
            self.queues[queue.id] = queue
        else:
            self._make_proxy(queue)

    def note_options(self, queue: Queue) -> None:
        self.on_options(queue)

    def forget(self, queue: Queue) -> None:
        self.homes[queue.home] -= 1
        del self.everything[queue.id]
        self.replicated.discard(queue.id)
        self._unlist(queue)
        proxy, queue.remote = queue.remote, None  # Which breaks their cycle.
        if isinstance(proxy, Proxy) and proxy.failover is not None:
            proxy.failover.stop()
            proxy.failover = None

    def follow(self, queue: Queue, leader: str, epoch: int, is_worth_waiting: bool) -> None:
        """A replicated queue is not served here. With no leader, its clients wait for one."""
        queue.is_replicated = True
        self.replicated.add(queue.id)
        proxy = queue.remote if isinstance(queue.remote, Proxy) else self._make_proxy(queue)
        key, route = queue.id + epoch, self._route(leader)
        failover = proxy.failover
        if failover is None:
            failover = proxy.failover = Failover(proxy, queue, self)
            failover.keep_leader(proxy.route.ingress if proxy.feeds else None)
        failover.is_worth_waiting = is_worth_waiting
        if key != proxy.key or route is not proxy.route:
            proxy.key, proxy.route = key, route
            proxy.detach()
        self._set_home(queue, leader or queue.home)

    def lead(self, queue: Queue, backlog: Backlog, epoch: int) -> None:
        """Its consumers and its held publishes go on here."""
        queue.is_replicated = True
        self.replicated.add(queue.id)
        self._set_home(queue, self.broker.options.node_name)
        self.queues[queue.id] = self._led[queue.id + epoch] = queue
        self._keys[queue.id] = queue.id + epoch
        proxy = queue.remote
        if not isinstance(proxy, Proxy):
            return
        proxy.detach()
        consumers = _take_consumers(queue)
        self.delivered.apply(queue.id + epoch - 1, backlog)
        queue.open(backlog)
        if queue.options.single_active_consumer and queue.ready():
            queue.consumers.keep_place()
            queue.scheduler.sleep(_PLACE_KEPT_MS).then(partial(queue.consumers.fill_place, None))
        for consumer in consumers:
            consumer.feed = None
            if queue.consumers.admits(consumer.exclusive):
                queue.consumers.add(consumer)
                if consumer.unacked:
                    queue.consumers.fill_place(consumer)
            else:
                consumer.revoke()
        queue.renew_lease()
        if proxy.failover is not None:
            proxy.failover.offer_here()
            proxy.failover = None

    def commit(self, transaction: Transaction, ended: Pending) -> None:
        self.broker.scheduler.spawn(Commit(transaction, ended).run())

    def recall(self, client: Client, name: str) -> int | None:
        answer = client.take_answered((frames.DELETE, name))
        if not isinstance(answer, Question):
            return None
        failure, queue = answer.answered.failure, client.vhost.queues.get(name)
        if failure is None:
            return int(answer.first)
        is_unserved = isinstance(failure, RefusalError) and failure.code == Code.NOT_FOUND
        if not is_unserved or (queue is not None and not queue.is_replicated):
            raise failure
        proxy = None if queue is None or answer.era != i64(queue.lane.era) else queue.remote
        if isinstance(proxy, Proxy):
            proxy.detach()
        return None  # Its next leader is asked.

    def _make_proxy(self, queue: Queue) -> Proxy:
        """Consumers of this node stay. Those of others are told, and find the queue anew."""
        if queue.id in self._keys:
            self._report_delivered(queue, self._keys[queue.id])
        self._unlist(queue)
        backlog, consumers = queue.backlog, _take_consumers(queue)
        if backlog.shipper is not None:
            _keep_within_delivery_limit(queue)
        proxy = Proxy(queue, self._route(queue.home))
        live_elsewhere(queue, proxy)
        copies = self.broker.copies.get(queue.id, [])
        if not any(copy.backlog_id == backlog.id for copy in copies) and not backlog.index:
            backlog.store.backlogs.pop(backlog.id, None)  # It never held anything.
            backlog.lanes = {}  # Which breaks their cycle.
        for consumer in consumers:
            if isinstance(consumer.session.outlet, LinkOutlet):
                consumer.revoke()
            else:
                queue.consumers.add(consumer)
        return proxy

    def _report_delivered(self, queue: Queue, key: int) -> None:
        peers = [route.ingress for route in self._routes.values() if route.ingress is not None]
        for lane, position in delivered_positions(queue):
            self.delivered.note(key, lane, position)  # This node may lead the next epoch too.
            for peer in peers:
                if peer.peer_revision >= frames.REVISION_WITH_DELIVERED:
                    peer.sender.send(frames.DELIVERED, key, lane, position)

    def _unlist(self, queue: Queue) -> None:
        self.queues.pop(queue.id, None)
        self._led.pop(self._keys.pop(queue.id, 0), None)

    def _set_home(self, queue: Queue, node: str) -> None:
        self.homes[queue.home] -= 1
        self.homes[node] = self.homes.get(node, 0) + 1
        queue.home = node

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
        for lane in queue.backlog.lanes.values():
            if lane.served:
                cap_delivery_counts(lane, limit)
