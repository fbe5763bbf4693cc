"""One run of the simulation: start a cluster, load it, break it, mend it, empty it and check it."""

import asyncio
import gc
import logging
import sys
import traceback
import warnings
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass

from tests.cluster.simulation.checks import accounting, check_history
from tests.cluster.simulation.clients.consumer import Consumer
from tests.cluster.simulation.clients.publisher import Publisher
from tests.cluster.simulation.clients.stream import STREAM
from tests.cluster.simulation.faults import FAULTS, Fault
from tests.cluster.simulation.history import (
    PARKING_QUEUE,
    Queue,
    ViolationError,
    require,
)
from tests.cluster.simulation.world import World

_PATIENCE_LEASES = 8
_EVENTS_MAX = 400_000


@dataclass(frozen=True)
class Focus:
    """The features and faults of a run, where the seed is not to choose them."""

    features: tuple | None = None
    faults: tuple | None = None
    script: type | None = None  # One more feature, which a test defines.
    lease: int | None = None  # Every node's `cluster_lease_seconds`.


@dataclass(frozen=True)
class Result:
    """What a run found. `failure` is empty if it kept every promise."""

    failure: str
    reached: Counter
    fingerprint: list


def simulate(seed, focus=None, print_trace=None):
    """Run one seed, and return its result."""
    with _isolated():
        return _simulate(seed, focus or Focus(), print_trace)


def _simulate(seed, focus, print_trace):
    world = World(seed, focus, print_trace)
    with _LogHandler(world).installed():
        world.spawn(_play(world, focus))
        world.clock.run_until(world.ended, _EVENTS_MAX)
    error = world.ended.result() if world.ended.done() else ViolationError("the cluster spins")
    failure = "" if error is None else _describe(error, world.is_traced)
    return Result(failure, world.reached, [world.clock.now, *world.history.fingerprint()])


async def _play(world, focus):
    await _start_cluster(world)
    _start_clients(world)
    await _inject_faults(world, focus.faults)
    world.end_workload()
    await _wait_until(world, lambda: _find_unrecovered(world))
    world.history.recovered_at = world.clock.now
    world.trace("world", "the cluster is whole again")
    await _wait_until(world, lambda: _find_unfinished(world.clients))
    await _drain_queues(world)
    check_history(world.history)
    accounting.check_nacks(world.history)
    for queue in world.history.queues.values():
        for feature in queue.features:
            feature.check(queue)
    world.fail(None)


async def _start_cluster(world):
    for node in world.nodes.values():
        node.start()
    await _wait_until(world, lambda: _find_unrecovered(world), first_seconds=0.1)
    world.take_snapshot()
    await asyncio.gather(*map(world.declare_queue, world.history.queues.values()))
    for feature in world.features:
        await feature.set_up()
    world.started_at = world.clock.now


def _start_clients(world):
    random, nodes = world.random, list(world.nodes.values())
    for number in range(random.choice([1, 2, 2])):
        name, node = f"publisher{number}", random.choice(nodes)
        is_transactional = random.random() < 0.25
        world.trace(name, f"is on {node}, transactional={is_transactional}")
        publisher = Publisher(world, name, node, is_transactional=is_transactional)
        world.clients[name] = world.spawn(publisher.run())
    for queue in world.history.queues.values():
        for _ in range(queue.consumer_count):
            world.start_consumer(queue, random.choice(nodes))
    for feature in world.features:
        world.clients[type(feature).__name__] = world.spawn(feature.run())


async def _inject_faults(world, kinds):
    random = world.random_for("faults")
    if kinds is None:
        weights = [weight for _, weight in FAULTS.values()]
        kinds = random.choices(list(FAULTS), weights, k=random.choice([0, 1, 1, 2, 2, 2, 3, 4]))
    running = []
    for number, kind in enumerate(kinds):
        if running and random.random() < 0.4:  # Strike while the cluster is reacting.
            await world.next_group_change(world.lease * 0.6)
        else:
            await asyncio.sleep(random.choice([0.02, 0.1, 0.4]))
        world.take_snapshot()
        running.append(world.spawn(Fault(world, kind, world.random_for(f"fault {number}")).run()))
        if random.random() < 0.3:
            await asyncio.wait(running, timeout=2 * world.lease)
    await _wait_until(world, lambda: _find_unfinished(dict(enumerate(running))), growth=1)
    for _ in range(2 if kinds else 5):
        await asyncio.sleep(0.2 * random.random())
        world.stir()
    await asyncio.sleep(0.02)


async def _drain_queues(world):
    """Consume from every queue, until every confirmed message is accounted for."""
    history, drained = world.history, set()
    history.queues[PARKING_QUEUE] = Queue(PARKING_QUEUE, "quorum", "", takes_dead_letters=True)

    def find_missing():
        for name in world.metadata.queue_names():
            if name.startswith("mqtt-") or name == STREAM:  # Its own clients read it.
                continue
            queue = history.queues.get(name)
            require(queue, "the queue {!r} was never declared", name)
            if name not in drained and not queue.lost_all_replicas:
                drained.add(name)
                node = world.nodes[world.random.choice(list(world.nodes))]
                world.spawn(Consumer(world, f"{name}/drain", node, queue).drain())
        missing = accounting.missing_copies(history)
        return missing and f"{missing[0]} was lost, of {len(missing)} in all"

    find_missing()
    await _wait_until(world, find_missing)
    await asyncio.sleep(0.03)  # For what should not come.


async def _wait_until(world, find_problem, first_seconds=0.03, growth=1.2):
    """Wait until `find_problem` returns nothing. If that takes too long, it is a violation."""
    deadline, seconds = world.clock.now + _PATIENCE_LEASES * world.lease + 10, first_seconds
    while True:
        await asyncio.sleep(seconds)
        if not (problem := find_problem()):
            return
        require(world.clock.now < deadline, "{}", problem)
        seconds = min(seconds * growth, 0.1)


def _find_unrecovered(world):
    for node in world.nodes.values():
        if not node.is_linked_with_all:
            return f"{node} did not recover"
    for name, group in world.metadata.groups().items():
        queue = world.history.queues.get(name)
        wanted = group["nodes"] if name == STREAM or (queue and queue.may_move) else world.nodes
        is_whole = group["leader"] and set(group["in_sync"].values()) == set(wanted)
        is_lost = name in world.lost_groups if name == STREAM else queue and queue.lost_all_replicas
        if not is_whole and not is_lost:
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
            # The first pass only closes the coroutines that hold the brokers. A few outlive the
            # second too, so every twentieth run ends with a full collection.
            gc.collect(2 if gc.get_count()[2] >= 20 else 1)
        sys.unraisablehook = hook
        if was_enabled:
            gc.enable()


def _find_unfinished(tasks):
    return next((f"{name} got no answer" for name, task in tasks.items() if not task.done()), None)


def _describe(error, is_verbose):
    if isinstance(error, ViolationError):
        return str(error)
    if is_verbose:
        return "".join(traceback.format_exception(error))
    frames = traceback.extract_tb(error.__traceback__)
    return f"{error!r} in {frames[-1].name if frames else 'a broker'}"
