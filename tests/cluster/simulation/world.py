"""What the clients, features and faults of one run share: the cluster, the time and the history.

Each part has a random generator of its own, derived from the seed and the part's name. So a new
feature changes nothing in the seeds that leave it off.
"""

import asyncio
from collections import Counter
from contextlib import suppress
from itertools import count
from random import Random

from pika import spec

from tests.cluster.simulation.clients.connection import ClosedError, Connection
from tests.cluster.simulation.clients.consumer import Consumer
from tests.cluster.simulation.feature import all_features
from tests.cluster.simulation.history import (
    NEVER,
    Disruption,
    History,
    Period,
    Queue,
    ViolationError,
)
from tests.cluster.simulation.machines.loop import Clock, EventLoop
from tests.cluster.simulation.machines.metadata import STORE, MetadataService
from tests.cluster.simulation.machines.network import Network
from tests.cluster.simulation.machines.node import Node

_NODE_NAMES = "abc"
_KIND_ARGUMENTS = {
    "classic": {},
    "mirrored": {"x-ha-policy": "all"},
    "quorum": {"x-queue-type": "quorum"},
}
_LEADER_LEASE_SECONDS = 0.3  # For so long, a deposed leader may not know it.
_EXPECTED_CODES = {0, 320, 404, 406, 541}


class World:
    """The cluster, its clients and the history of one seed."""

    def __init__(self, seed, focus, print_trace):
        self._seed = seed
        self._focus = focus
        self._print_trace = print_trace
        self.is_traced = print_trace is not None
        self.random = self.random_for("world")
        drawn_lease = self.random.choice([2, 2, 3])
        self.lease = focus.lease or drawn_lease
        self.clock = Clock()
        self.loop = EventLoop(self.clock, "clients", self.fail)
        self.history = History()
        self.sequence = count(1)
        self.reached = Counter()
        self.network = Network(self.clock, self.random_for("network"), self._on_link_closed)
        self.metadata = MetadataService(self)
        self.store_lock = asyncio.Lock()
        self.storage_limits = {}
        self.serves_mqtt = False
        self.nodes = {name: Node(self, name) for name in _NODE_NAMES}
        self.processes = []  # Dead ones too, since freeing them would run their `finally` blocks.
        self.node_without_disk = None
        self.lost_groups = set()  # The names of those whose only in-sync replica was on that disk.
        self.is_busy = True  # Until the faults are over, and the clients should finish.
        self.started_at = NEVER
        self.ended = self.loop.create_future()  # Its result is the first failure, or None.
        self.clients = {}  # By name: the task, which must end once the faults are over.
        self._alarms = []
        self._stirrable = []
        self._snapshots = []
        self._groups = {}
        self._group_changed = self.loop.create_future()
        self._disk_lost_from = None  # The node, until it has joined again.
        queue_count = self.random.choice([1, 1, 2])
        self.work_queues = [self.add_queue(f"work{n}", self.random) for n in range(queue_count)]
        self.fanout_queues = list(self.work_queues)
        self.routes = [("", queue.name, [queue]) for queue in self.work_queues]
        self.routes.append(("amq.fanout", "", self.fanout_queues))
        self.features = self._choose_features()

    # For clients, features and faults

    def random_for(self, name):
        return Random(f"{self._seed} {name}")

    def trace(self, who, text):
        if self.is_traced:
            self._print_trace(f"{self.clock.now:8.4f} {who:<16} {text}")

    def fail(self, error):
        if not self.ended.done():
            self.ended.set_result(error)

    def spawn(self, coroutine):
        task = self.loop.create_task(coroutine)
        task.add_done_callback(lambda task: task.cancelled() or task.result())
        return task

    def alarm(self, seconds):
        """Return a future that is done after that long, or as soon as the clients should finish."""
        future = self.loop.create_future()
        self._alarms.append(future)
        if seconds < NEVER:
            self.clock.call_later(max(seconds, 0), _ring, future)
        return future

    async def pause(self, random, mean_seconds):
        """Wait for a random time. Most pauses end early when the world is stirred."""
        alarm = self.alarm(random.expovariate(1 / mean_seconds) if self.is_busy else 0)
        if random.random() < 0.7:
            self._stirrable.append(alarm)
        await alarm

    def stir(self):
        """Wake the clients, so that much is under way when something happens next."""
        alarms, self._stirrable = self._stirrable, []
        for alarm in alarms:
            self.clock.call_later(0.004 * self.random.random(), _ring, alarm)

    def end_workload(self):
        self.is_busy = False
        for alarm in self._alarms:
            _ring(alarm)

    def next_group_change(self, seconds):
        """Return a future that is done when any replica group changes, or after that long."""
        self._group_changed = self.alarm(seconds)
        return self._group_changed

    def add_queue(self, name, random, kind=None):
        kind = kind or random.choice(["classic", "mirrored", "quorum", "quorum"])
        queue = Queue(name, kind, random.choice(_NODE_NAMES), dict(_KIND_ARGUMENTS[kind]))
        queue.consumer_count = random.choice([0, 1, 1, 1, 2])
        self.history.queues[name] = queue
        return queue

    def start_consumer(self, queue, node):
        name = f"{queue.name}/c{len(self.clients)}"
        self.clients[name] = self.spawn(Consumer(self, name, node, queue).run())

    async def declare(self, *methods, queue=None):
        """Call the methods until they succeed, through the queue's node or else through any."""
        while not (queue and queue.lost_all_replicas):
            chosen = self.nodes[queue.node if queue else self.random.choice(_NODE_NAMES)]
            with suppress(ClosedError), Connection(self, chosen, "operator") as connection:
                await asyncio.gather(*[connection.call(method) for method in methods])
                return
            await asyncio.sleep(0.3)

    async def declare_queue(self, queue):
        """Declare the queue, and bind it if it is one of the `fanout_queues`."""
        self.reached[f"queue: {queue.kind}"] += 1
        options = {"durable": True, "auto_delete": queue.auto_delete, "arguments": queue.arguments}
        self.trace("operator", f"declares {queue} on {queue.node} with {options}")
        methods = [spec.Queue.Declare(0, queue.name, **options)]
        if queue in self.fanout_queues:
            methods.append(spec.Queue.Bind(0, queue.name, "amq.fanout", ""))
        await self.declare(*methods, queue=queue)

    def take_snapshot(self):
        cluster = self.metadata.server.entries.get("cluster")
        if cluster and b'"ready"' in cluster.value:  # Otherwise it is being rebuilt.
            self._snapshots.append(self.metadata.server.snapshot())

    def restore_store(self, random, *, is_bumped):
        if not self._snapshots:  # Those from before a rebuild are of no use.
            self.metadata.stop()
            self.metadata.start()
            return
        index = random.randrange(len(self._snapshots))
        self.trace(STORE, f"goes back to snapshot {index}, bumped={is_bumped}")
        self.metadata.restore(self._snapshots[index], is_bumped=is_bumped)

    def wipe_store(self):
        self.trace(STORE, "loses all its data")
        self.metadata.wipe()
        self._snapshots.clear()

    # Events

    def record_disruption(self, kind, *, nodes=(), queue=None, seconds=0.0):
        now = self.clock.now
        self.history.disruptions.append(Period(kind, now, now + seconds, nodes, queue))

    def on_connection_closed(self, connection, error):
        if error.code:
            self.trace(connection.name, f"is closed by the broker: {error}")
            self.reached[f"closed with {error.code}"] += 1
        # A large body passes through a file on the client's node.
        has_no_room = error.code == 506 and self.reached["fault: full_disk"]
        is_at_limit = has_no_room or "too many to announce" in str(error)
        is_locked_out = error.code == 405 and connection.name.endswith("/rival")
        if error.code not in _EXPECTED_CODES and not is_at_limit and not is_locked_out:
            self.fail(ViolationError(f"{connection.name} was closed with {error}"))

    def on_queue_deleted(self, name, *, is_repair):
        """Note a deletion. The repair of a restored store may drop a queue, but not a message."""
        self.trace(STORE, f"queue {name!r} is deleted, is_repair={is_repair}")
        queue = self.history.queues.get(name)
        if queue is not None and is_repair:
            queue.unbound_at = min(queue.unbound_at, self.clock.now)
        elif queue is not None:
            queue.deleted_at = min(queue.deleted_at, self.clock.now)
            self.reached["queues deleted"] += 1

    def on_group_changed(self, name, group):
        former, self._groups[name] = self._groups.get(name), group
        _ring(self._group_changed)
        in_sync = " ".join(group["in_sync"].values())
        self.trace(STORE, f"{name}: epoch {group['epoch']}, led by {group['leader']}, [{in_sync}]")
        if former and (former["epoch"], former["leader"]) != (group["epoch"], group["leader"]):
            is_planned = {fault.kind for fault in self.history.faults} == {"hand_over"}
            kind = Disruption.HAND_OVER if is_planned else Disruption.LEADER_CHANGE
            queue = self.history.queues.get(name) or Queue(name, "quorum", "")
            self.record_disruption(kind, queue=queue, seconds=_LEADER_LEASE_SECONDS)
            self.reached[f"{kind.value}s"] += 1
        if self._disk_lost_from is not None and self._disk_lost_from.is_serving:
            self._disk_lost_from = None
        self._note_lost_replicas(name, group)

    def on_disk_lost(self, node):
        self._disk_lost_from = node
        for queue in self.history.queues.values():
            is_there = queue.may_move or queue.node == node.name
            queue.lost_all_replicas |= is_there and not queue.is_replicated
        for name, group in self._groups.items():
            self._note_lost_replicas(name, group)

    def _note_lost_replicas(self, name, group):
        node, queue = self._disk_lost_from, self.history.queues.get(name)
        if node is not None and set(group["in_sync"].values()) == {node.name}:
            self.lost_groups.add(name)
        if node is not None and queue is not None:
            in_sync = set(group["in_sync"].values())
            is_unknown = not in_sync and queue.kind == "mirrored"
            queue.lost_all_replicas |= in_sync == {node.name} or is_unknown

    def _on_link_closed(self):
        if self.clock.now > self.started_at:
            self.record_disruption(Disruption.LINK_LOST)

    def _choose_features(self):
        features, boldness = [], self.random.choice([0.5, 1, 1, 3])
        for name, feature_class in all_features().items():
            random, wanted = self.random_for(name), self._focus.features
            is_drawn = random.random() < feature_class.chance * boldness
            if is_drawn if wanted is None else name in wanted:
                features.append(feature_class(self, random))
                self.reached[f"feature: {name}"] += 1
        if self._focus.script is not None:
            features.append(self._focus.script(self, self.random_for("script")))
        for feature in features:
            for queue in feature.queues:
                queue.features.append(feature)
                feature.configure(queue)
        return features


def _ring(alarm):
    if not alarm.done():
        alarm.set_result(None)
