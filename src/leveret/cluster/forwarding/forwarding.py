"""Keeps this node's forwarding links, and decides for each queue whether it is local or remote.

When a replicated queue changes its leader, `cluster/replication` calls `lead` on the new leader and
`forward_to_leader` everywhere else. The `Queue` object stays, with its bindings and consumers.
"""

from collections.abc import Callable
from functools import partial
from typing import Final, final

from leveret.broker.broker import Broker
from leveret.broker.definitions.registry import QueuePlacement
from leveret.broker.link import Link
from leveret.broker.queue.backend import QueueBackend
from leveret.broker.queue.local.local_queue import LocalQueue
from leveret.broker.queue.queue import Queue
from leveret.broker.session.session import Session
from leveret.broker.session.subscription import Subscription
from leveret.cluster.forwarding import frames
from leveret.cluster.forwarding.client.address import NodeHandle
from leveret.cluster.forwarding.client.credit import ClientLimits
from leveret.cluster.forwarding.client.distributed_commit import distributed_commit_of
from leveret.cluster.forwarding.client.queue_proxy import QueueProxy, forwarded_subscriptions
from leveret.cluster.forwarding.delivered_positions import DeliveredPositions, delivered_positions
from leveret.cluster.forwarding.link import ForwardingLink
from leveret.cluster.forwarding.server.consumer_proxy import LinkSink
from leveret.cluster.forwarding.server.served_queues import ServedQueues
from leveret.message.table import encode_table
from leveret.runtime.future import Future
from leveret.storage.replica.delivery_counts import cap_delivery_counts

NO_LEADER: Final = ""

_ACTIVE_CONSUMER_RESERVED_MS: Final = 1000  # For a single active consumer to find the new leader.
_PINNING_ARGUMENTS: Final = encode_table(
    {"x-queue-type": "classic", "x-queue-leader-locator": "client-local", "x-ha-policy": "none"}
)


def _ignore(queue: Queue) -> None:
    pass


@final
class Forwarding(QueuePlacement):
    """Forwarding on one node. Make it before the broker starts, so that it sees every queue."""

    def __init__(self, broker: Broker) -> None:
        super().__init__()
        self.journal_covers_all_queues = False
        self.pinning_arguments = _PINNING_ARGUMENTS
        self.broker = broker
        self.limits = ClientLimits()
        self.served = ServedQueues()
        self.all_queues = self.served.all_queues  # Local and remote ones, by id.
        self.local_queues = self.served.by_id
        self.replicated_ids = self.served.replicated_ids
        self.queue_counts: dict[str, int] = {}  # How many queues each node owns.
        self.on_options: Callable[[Queue], None] = _ignore  # Set by `cluster/replication`.
        self.start_replicating: Callable[[Queue], None] = _ignore  # So are these three.
        self.on_stream_started: Callable[[Queue], object] = _ignore
        self.on_stream_dropped: Callable[[Queue], None] = _ignore
        self.delete_leaderless: Callable[[Queue], Future]  # Set by `cluster/definitions`.
        self._delivered_positions = DeliveredPositions(broker.scheduler)
        self._links: dict[str, ForwardingLink] = {}
        self._node_handles: dict[str, NodeHandle] = {}
        broker.registry.placement = self
        broker.coordinate_commit = distributed_commit_of

    # Links

    def connect(self, node: str, link: Link) -> ForwardingLink:
        """Start forwarding over a new link to a node, in place of any earlier one."""
        if node in self._links:
            self._links[node].abort()
        forwarding_link = self._links[node] = ForwardingLink(
            self.broker, node, link, self.served, self._delivered_positions, self._on_link_lost
        )
        self._node_handle(node).peer = forwarding_link.client
        return forwarding_link

    def proxy_sessions(self) -> list[Session]:
        """Return the sessions that stand in here for the consumers of other nodes."""
        return [session for link in self._links.values() for session in link.server.sessions()]

    def standby_consumers(self, node: str) -> list[int]:
        """Return the ids of a node's consumers that wait here behind a single active consumer."""
        link = self._links.get(node)
        return [] if link is None else link.server.standby_consumers()

    def _on_link_lost(self, node: str) -> None:
        del self._links[node]
        self._node_handle(node).peer = None

    def _node_handle(self, node: str) -> NodeHandle:
        if node not in self._node_handles:
            self._node_handles[node] = NodeHandle()
        return self._node_handles[node]

    # Calls from the broker

    def may_drain_after_deletion(self, queue: Queue) -> bool:
        return not queue.stored  # A stored queue must keep its record for as long as its messages.

    def on_queue_started(self, queue: Queue) -> None:
        self._count_queue(queue.owner_node, 1)
        self.all_queues[queue.id] = queue
        if queue.stream is not None:  # It is served only once it has a group.
            self.forward_to_leader(queue, NO_LEADER, 0)
            self.on_stream_started(queue)
        elif queue.id in self.broker.replica_records:  # Only replication may say who leads it.
            self.forward_to_leader(queue, NO_LEADER, 0)
        elif queue.owner_node == self.broker.options.node_name:
            self.served.add(queue)
        else:
            self._make_remote(queue)

    def on_queue_configured(self, queue: Queue) -> None:
        self.on_options(queue)
        self.notify_watchers(queue)

    def replicate(self, queue: Queue) -> None:
        if queue.stored and queue.is_local() and not queue.is_replicated:
            self.start_replicating(queue)

    def on_queue_dropped(self, queue: Queue) -> None:
        self._count_queue(queue.owner_node, -1)
        del self.all_queues[queue.id]
        self.replicated_ids.discard(queue.id)
        self.served.remove(queue)
        if isinstance(queue.backend, QueueProxy):
            queue.backend.stop_failover()
        if queue.stream is not None:
            self.on_stream_dropped(queue)
        self.notify_watchers(queue)

    # Changes of leader

    def forward_to_leader(
        self, queue: Queue, leader: str, epoch: int, *, has_followers: bool = True
    ) -> None:
        """Forward a replicated queue's operations to its leader. With `NO_LEADER`, they wait.

        If the leader has the only replica, nobody waits while it is down.
        """
        queue.mark_replicated()
        self.replicated_ids.add(queue.id)
        proxy = queue.backend if isinstance(queue.backend, QueueProxy) else self._make_remote(queue)
        proxy.set_leader(self._node_handle(leader), epoch, has_followers=has_followers)
        self._set_owner(queue, leader or queue.owner_node)

    def lead(self, queue: Queue, local: LocalQueue, epoch: int) -> None:
        """Serve a replicated queue from this node's replica, with its consumers and publishes."""
        queue.mark_replicated()
        self.replicated_ids.add(queue.id)
        self._set_owner(queue, self.broker.options.node_name)
        self.served.add_led(queue, epoch)
        proxy = queue.backend
        if not isinstance(proxy, QueueProxy):
            return
        proxy.on_leader_lost()
        subscriptions = _remove_subscriptions(queue)
        self._delivered_positions.apply(queue.id + epoch - 1, local.backlog)
        local.start()
        consumers = queue.consumers
        if queue.options.single_active_consumer and queue.ready():
            consumers.reserve_active()
            reserved = queue.scheduler.sleep(_ACTIVE_CONSUMER_RESERVED_MS)
            reserved.then(partial(consumers.release_active, None))
        for subscription in subscriptions:
            subscription.remote_consumer = None
            if consumers.admits(subscription.exclusive):
                consumers.add(subscription)
                if subscription.unacked:  # It was the active consumer under the last leader.
                    consumers.release_active(subscription)
            else:
                subscription.cancel_by_broker()
        queue.restart_idle_timer()
        proxy.stop_failover()

    def lead_stream(self, queue: Queue, local: QueueBackend, epoch: int) -> None:
        """Append a stream's publishes to this node's replica, those that were held first."""
        self._set_owner(queue, self.broker.options.node_name)
        self.served.add_led(queue, epoch)
        proxy = queue.backend
        assert isinstance(proxy, QueueProxy)
        proxy.on_leader_lost()
        queue.switch_backend(local, queue.backlog)
        proxy.stop_failover()

    def _make_remote(self, queue: Queue) -> QueueProxy:
        """Put a proxy behind a queue. Consumers of other nodes are cancelled, and resubscribe."""
        led_key = self.served.remove(queue)
        if led_key is not None:
            self._report_delivered_positions(queue, led_key)
        backlog, subscriptions = queue.backlog, _remove_subscriptions(queue)
        if backlog.replicator is not None:
            _keep_within_delivery_limit(queue)
        owner, store = self._node_handle(queue.owner_node), self.broker.store
        empty = store.empty_backlog(queue.id)
        proxy = QueueProxy(queue, empty, owner, self.limits, store.bodies, self._delete_leaderless)
        queue.switch_backend(proxy, empty)
        records = self.broker.replica_records.get(queue.id, [])
        if not any(record.backlog_id == backlog.id for record in records) and not backlog.index:
            store.backlogs.pop(backlog.id, None)  # It never held anything.
            backlog.subqueues = {}  # This breaks their reference cycle.
        for subscription in subscriptions:
            if isinstance(subscription.session.sink, LinkSink):
                subscription.cancel_by_broker()
            else:
                queue.consumers.add(subscription)
        return proxy

    def _delete_leaderless(self, queue: Queue) -> Future:
        return self.delete_leaderless(queue)

    def _report_delivered_positions(self, queue: Queue, queue_key: int) -> None:
        """Tell every node that may lead the next epoch, this one too, what has been delivered."""
        for subqueue_key, position in delivered_positions(queue):
            self._delivered_positions.record(queue_key, subqueue_key, position)
            for link in self._links.values():
                if link.writer.peer_reports_deliveries():
                    out = link.writer.begin()
                    frames.write_delivered_position(out, queue_key, subqueue_key, position)

    def _set_owner(self, queue: Queue, node: str) -> None:
        self._count_queue(queue.owner_node, -1)
        self._count_queue(node, 1)
        queue.set_owner_node(node)
        self.notify_watchers(queue)

    def _count_queue(self, node: str, change: int) -> None:
        self.queue_counts[node] = self.queue_counts.get(node, 0) + change


def _remove_subscriptions(queue: Queue) -> list[Subscription]:
    """Take the clients' consumers off a queue, and return them in their order."""
    subscriptions = forwarded_subscriptions(queue)
    for subscription in reversed(subscriptions):
        queue.consumers.remove(subscription)
    return subscriptions


def _keep_within_delivery_limit(queue: Queue) -> None:
    """Keep a hand-over from dead-lettering the messages that consumers are still working on."""
    limit = queue.options.delivery_limit
    if limit is not None and queue.unacked:
        for subqueue in queue.backlog.subqueues.values():
            if subqueue.is_deliverable:
                cap_delivery_counts(subqueue, limit)
