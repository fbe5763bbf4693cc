"""One run of the simulation: start a cluster, load it, break it, mend it, empty it, and check it.

Each part has a random generator of its own, derived from the seed and the part's name. So a new
feature changes nothing in the seeds that leave it off.
"""

import asyncio
import gc
import logging
import sys
import traceback
import warnings
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from random import Random

from pika import spec

from tests.cluster.simulation.checks import accounting, check_history
from tests.cluster.simulation.clients import Consumer, Publisher
from tests.cluster.simulation.connection import ClosedError, Connection
from tests.cluster.simulation.faults import FAULTS, Fault
from tests.cluster.simulation.feature import all_features
from tests.cluster.simulation.history import (
    NEVER,
    PARKING_QUEUE,
    Disruption,
    History,
    Period,
    Queue,
    ViolationError,
    require,
)
from tests.cluster.simulation.loop import Clock, EventLoop
from tests.cluster.simulation.metadata import STORE, MetadataService
from tests.cluster.simulation.network import Network
from tests.cluster.simulation.node import Node

_NODE_NAMES = "abc"
_KIND_ARGUMENTS = {
    "classic": {},
    "mirrored": {"x-ha-policy": "all"},
    "quorum": {"x-queue-type": "quorum"},
}
_PATIENCE_LEASES = 8
_EVENTS_MAX = 400_000
_LEADER_LEASE_SECONDS = 0.3  # For so long, a deposed leader may not know it.
_EXPECTED_CODES = {0, 320, 404, 406, 541}


@dataclass(frozen=True)
class Focus:
    """The features and faults of a run, where the seed is not to choose them."""

    features: tuple | None = None
    faults: tuple | None = None
    script: type | None = None  # One more feature, which a test defines.


@dataclass(frozen=True)
class Result:
    """What a run found. `failure` is empty if it kept every promise."""

    failure: str
    reached: Counter
    fingerprint: list


def simulate(seed, focus=None, print_trace=None):
    """Run one seed, and return its result."""
    with _isolated():
        return World(seed, focus or Focus(), print_trace).run()


class World:
    """The cluster, its clients and the history of one seed."""

    def __init__(self, seed, focus, print_trace):
        self._seed = seed
        self._focus = focus
        self._print_trace = print_trace
        self.is_traced = print_trace is not None
        self._random = self.random_for("world")
        self.lease = self._random.choice([2, 2, 3])
        self.clock = Clock()
        self.loop = EventLoop(self.clock, "clients", self.fail)
        self.history = History()
        self.sequence = count(1)
        self.reached = Counter()
        self.network = Network(self.clock, self.random_for("network"), self._on_link_closed)
        self.metadata = MetadataService(self)
        self.store_lock = asyncio.Lock()
        self.storage_limits = {}
        self.nodes = {name: Node(self, name) for name in _NODE_NAMES}
        self.processes = []  # Dead ones too, since freeing them would run their `finally` blocks.
        self.node_without_disk = None
        self.is_busy = True  # Until the faults are over, and the clients should finish.
        self.started_at = NEVER
        self._ended = self.loop.create_future()
        self._clients = {}  # By name: the task, which must end once the faults are over.
        self._alarms = []
        self._stirrable = []
        self._snapshots = []
        self._groups = {}
        self._group_changed = self.loop.create_future()
        self._disk_lost_from = None  # The node, until it has joined again.
        queue_count = self._random.choice([1, 1, 2])
        self.work_queues = [self.add_queue(f"work{n}", self._random) for n in range(queue_count)]
        self.fanout_queues = list(self.work_queues)
        self.routes = [("", queue.name, [queue]) for queue in self.work_queues]
        self.routes.append(("amq.fanout", "", self.fanout_queues))
        self.features = self._choose_features()

    def run(self):
        handler = _LogHandler(self)
        with handler.installed():
            self.spawn(self._play())
            self.clock.run_until(self._ended, _EVENTS_MAX)
        error = self._ended.result() if self._ended.done() else ViolationError("the cluster spins")
        failure = "" if error is None else _describe(error, self.is_traced)
        return Result(failure, self.reached, [self.clock.now, *self.history.fingerprint()])

    # For clients, features and faults

    def random_for(self, name):
        return Random(f"{self._seed} {name}")

    def trace(self, who, text):
        if self.is_traced:
            self._print_trace(f"{self.clock.now:8.4f} {who:<16} {text}")

    def fail(self, error):
        if not self._ended.done():
            self._ended.set_result(error)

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
            self.clock.call_later(0.004 * self._random.random(), _ring, alarm)

    def add_queue(self, name, random, kind=None):
        kind = kind or random.choice(["classic", "mirrored", "quorum", "quorum"])
        queue = Queue(name, kind, random.choice(_NODE_NAMES), dict(_KIND_ARGUMENTS[kind]))
        queue.consumer_count = random.choice([0, 1, 1, 1, 2])
        self.history.queues[name] = queue
        return queue

    def start_consumer(self, queue, node):
        name = f"{queue.name}/c{len(self._clients)}"
        self._clients[name] = self.spawn(Consumer(self, name, node, queue).run())

    async def declare(self, *methods, queue=None):
        """Call the methods until they succeed, through the queue's node or else through any."""
        while not (queue and queue.lost_all_replicas):
            chosen = self.nodes[queue.node if queue else self._random.choice(_NODE_NAMES)]
            with suppress(ClosedError), Connection(self, chosen, "operator") as connection:
                await asyncio.gather(*[connection.call(method) for method in methods])
                return
            await asyncio.sleep(0.3)

    async def declare_queue(self, queue):
        """Declare the queue, and bind it if it is one of the `fanout_queues`."""
        self.trace("operator", f"declares {queue} on {queue.node} with {queue.arguments}")
        self.reached[f"queue: {queue.kind}"] += 1
        options = {"durable": True, "auto_delete": queue.auto_delete, "arguments": queue.arguments}
        methods = [spec.Queue.Declare(0, queue.name, **options)]
        if queue in self.fanout_queues:
            methods.append(spec.Queue.Bind(0, queue.name, "amq.fanout", ""))
        await self.declare(*methods, queue=queue)

    def take_snapshot(self):
        self._snapshots.append(self.metadata.server.snapshot())

    def restore_store(self, random, *, is_bumped):
        index = random.randrange(len(self._snapshots))
        self.trace(STORE, f"goes back to snapshot {index}, bumped={is_bumped}")
        self.metadata.restore(self._snapshots[index], is_bumped=is_bumped)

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
        if error.code not in _EXPECTED_CODES and not has_no_room:
            self.fail(ViolationError(f"{connection.name} was closed with {error}"))

    def on_queue_deleted(self, name):
        self.trace(STORE, f"queue {name!r} is deleted")
        if (queue := self.history.queues.get(name)) is not None:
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
        if node is not None and queue is not None:
            in_sync = set(group["in_sync"].values())
            is_unknown = not in_sync and queue.kind == "mirrored"
            queue.lost_all_replicas |= in_sync == {node.name} or is_unknown

    def _on_link_closed(self):
        if self.clock.now > self.started_at:
            self.record_disruption(Disruption.LINK_LOST)

    # The run

    def _choose_features(self):
        features, boldness = [], self._random.choice([0.5, 1, 1, 3])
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

    async def _play(self):
        await self._start_cluster()
        self._start_clients()
        await self._inject_faults()
        self.is_busy = False
        for alarm in self._alarms:
            _ring(alarm)
        await self._wait_until(self._find_unrecovered)
        self.history.recovered_at = self.clock.now
        self.trace("world", "the cluster is whole again")
        await self._wait_until(lambda: _find_unfinished(self._clients))
        await self._drain_queues()
        check_history(self.history)
        accounting.check_nacks(self.history)
        for queue in self.history.queues.values():
            for feature in queue.features:
                feature.check(queue)
        self.fail(None)

    async def _start_cluster(self):
        for node in self.nodes.values():
            node.start()
        await self._wait_until(self._find_unrecovered, first_seconds=0.1)
        self.take_snapshot()
        await asyncio.gather(*map(self.declare_queue, self.history.queues.values()))
        for feature in self.features:
            await feature.set_up()
        self.started_at = self.clock.now

    def _start_clients(self):
        random, nodes = self._random, list(self.nodes.values())
        for number in range(random.choice([1, 2, 2])):
            name, node = f"publisher{number}", random.choice(nodes)
            is_transactional = random.random() < 0.25
            self.trace(name, f"is on {node}, transactional={is_transactional}")
            publisher = Publisher(self, name, node, is_transactional=is_transactional)
            self._clients[name] = self.spawn(publisher.run())
        for queue in self.history.queues.values():
            for _ in range(queue.consumer_count):
                self.start_consumer(queue, random.choice(nodes))
        for feature in self.features:
            self._clients[type(feature).__name__] = self.spawn(feature.run())

    async def _inject_faults(self):
        random, kinds = self.random_for("faults"), self._focus.faults
        if kinds is None:
            weights = [weight for _, weight in FAULTS.values()]
            kinds = random.choices(list(FAULTS), weights, k=random.choice([0, 1, 1, 2, 2, 2, 3, 4]))
        running = []
        for number, kind in enumerate(kinds):
            if running and random.random() < 0.4:  # Strike while the cluster is reacting.
                self._group_changed = self.alarm(self.lease * 0.6)
                await self._group_changed
            else:
                await asyncio.sleep(random.choice([0.02, 0.1, 0.4]))
            self.take_snapshot()
            running.append(self.spawn(Fault(self, kind, self.random_for(f"fault {number}")).run()))
            if random.random() < 0.3:
                await asyncio.wait(running, timeout=2 * self.lease)
        await self._wait_until(lambda: _find_unfinished(dict(enumerate(running))), growth=1)
        for _ in range(2 if kinds else 5):
            await asyncio.sleep(0.2 * random.random())
            self.stir()
        await asyncio.sleep(0.02)

    async def _drain_queues(self):
        """Consume from every queue, until every confirmed message is accounted for."""
        history, drained = self.history, set()
        history.queues[PARKING_QUEUE] = Queue(PARKING_QUEUE, "quorum", "", takes_dead_letters=True)

        def find_missing():
            for name in self.metadata.queue_names():
                queue = history.queues.get(name)
                require(queue, "the queue {!r} was never declared", name)
                if name not in drained and not queue.lost_all_replicas:
                    drained.add(name)
                    node = self.nodes[self._random.choice(_NODE_NAMES)]
                    self.spawn(Consumer(self, f"{name}/drain", node, queue).drain())
            missing = accounting.missing_copies(history)
            return missing and f"{missing[0]} was lost, of {len(missing)} in all"

        find_missing()
        await self._wait_until(find_missing)
        await asyncio.sleep(0.03)  # For what should not come.

    async def _wait_until(self, find_problem, first_seconds=0.03, growth=1.2):
        """Wait until `find_problem` returns nothing. If that takes too long, it is a violation."""
        deadline, seconds = self.clock.now + _PATIENCE_LEASES * self.lease + 10, first_seconds
        while True:
            await asyncio.sleep(seconds)
            if not (problem := find_problem()):
                return
            require(self.clock.now < deadline, "{}", problem)
            seconds = min(seconds * growth, 0.1)

    def _find_unrecovered(self):
        for node in self.nodes.values():
            if not node.is_linked_with_all:
                return f"{node} did not recover"
        for name, group in self.metadata.groups().items():
            queue = self.history.queues.get(name)
            wanted = group["nodes"] if queue and queue.may_move else self.nodes
            is_whole = group["leader"] and set(group["in_sync"].values()) == set(wanted)
            if not is_whole and not (queue and queue.lost_all_replicas):
                return f"the replicas of {name!r} did not recover: {group}"
        return None


class _LogHandler(logging.Handler):
    """Puts the brokers' logs into the trace, and takes an error for a violation."""

    def __init__(self, world):
        super().__init__()
        self._world = world

    def emit(self, record):
        self._world.trace(f"node {asyncio.get_running_loop().name}", record.getMessage())
        is_expected = self._world.node_without_disk and "earlier disk" in record.getMessage()
        if record.levelno >= logging.ERROR and not is_expected:
            error = ViolationError(f"a broker logged an error: {record.getMessage()}")
            self._world.fail(record.exc_info[1] if record.exc_info else error)

    @contextmanager
    def installed(self):
        logger = logging.getLogger("leveret")
        level, logger.propagate = logger.level, False
        logger.setLevel(logging.INFO if self._world.is_traced else logging.ERROR)
        logger.addHandler(self)
        try:
            yield
        finally:
            logger.removeHandler(self)
            logger.setLevel(level)
            logger.propagate = True


@contextmanager
def _isolated():
    """Keep the garbage collector out of a run, and afterwards free the run's tasks in silence."""
    was_enabled, hook = gc.isenabled(), sys.unraisablehook
    gc.disable()
    try:
        yield
    finally:
        sys.unraisablehook = lambda _: None
        with warnings.catch_warnings(action="ignore"):
            gc.collect(0)
        sys.unraisablehook = hook
        if was_enabled:
            gc.enable()


def _find_unfinished(tasks):
    return next((f"{name} got no answer" for name, task in tasks.items() if not task.done()), None)


def _ring(alarm):
    if not alarm.done():
        alarm.set_result(None)


def _describe(error, is_verbose):
    if isinstance(error, ViolationError):
        return str(error)
    if is_verbose:
        return "".join(traceback.format_exception(error))
    frames = traceback.extract_tb(error.__traceback__)
    return f"{error!r} in {frames[-1].name if frames else 'a broker'}"
