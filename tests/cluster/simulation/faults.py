"""What goes wrong. Each fault is a coroutine that breaks something, waits, and mends it again."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from pika import spec

from tests.cluster.simulation.clients.connection import ClosedError, Connection
from tests.cluster.simulation.clients.publisher import Publisher
from tests.cluster.simulation.history import NEVER, SLACK, Period
from tests.cluster.simulation.machines.metadata import STORE

FAULTS = {}  # By name: the coroutine function, and how often it is chosen.

# In leases. A peer counts as down after 0.4 of one, and its lease ends after a whole one.
_DURATIONS = [0.02, 0.1, 0.3, 0.5, 0.5, 0.6, 0.8, 1.2]


def _fault(weight):
    def register(function):
        FAULTS[function.__name__] = function, weight
        return function

    return register


class Fault:
    """One occurrence of a fault, with the choices that all kinds make."""

    def __init__(self, world, kind, random, victim=None):
        self.world = world
        self.kind = kind
        self.random = random
        self._victim = victim

    async def run(self):
        await FAULTS[self.kind][0](self)

    def choose_node(self):
        """Choose a node, and more often one that serves a queue."""
        world = self.world
        names = [group["leader"] for group in world.metadata.groups().values() if group["leader"]]
        names += [queue.node for queue in world.history.queues.values() if not queue.is_replicated]
        return self._victim or world.nodes[self.random.choice(names * 2 + list(world.nodes))]

    def others(self, node):
        return [other for other in self.world.nodes.values() if other is not node]

    async def last(self):
        """Wait for the length of a fault. Clients are busiest just before it ends."""
        seconds = self.random.choice(_DURATIONS) * self.world.lease * self.random.uniform(0.9, 1.1)
        await asyncio.sleep(seconds * 0.9)
        self.world.stir()
        await asyncio.sleep(seconds * 0.1)

    @asynccontextmanager
    async def of(self, *nodes, details="", is_exclusive=True):
        """Record the fault's period. It begins while the clients' requests are under way."""
        world = self.world
        async with AsyncExitStack() as locks:
            for node in world.nodes.values():
                if is_exclusive and node in nodes:
                    await locks.enter_async_context(node.lock)
            world.stir()
            await asyncio.sleep(self.random.choice([0.002, 0.01, 0.03]) * self.random.random())
            names = tuple(node.name for node in nodes)
            period = Period(self.kind, world.clock.now, nodes=names)
            world.history.faults.append(period)
            world.reached[f"fault: {self.kind}"] += 1
            world.trace("FAULT", f"{self.kind} {' '.join(names)} {details}")
            yield period
            world.trace("FAULT", f"{self.kind} {' '.join(names)} ends")
            period.end = world.clock.now + 0.05 + SLACK  # Stalled packets are sent again by then.
            world.stir()


@_fault(weight=4)
async def crash(fault):
    node = fault.choose_node()
    async with fault.of(node):
        node.kill()
        await asyncio.sleep(fault.random.choice([0.01, 0.3, 1.2]))
        node.start()


@_fault(weight=3)
async def power_cut(fault):
    """Cut the power of one node, or of all at once."""
    nodes = list(fault.world.nodes.values())
    nodes = nodes if fault.random.random() < 0.3 else [fault.choose_node()]
    async with fault.of(*nodes):
        for node in nodes:
            node.cut_power()
        await (fault.last() if len(nodes) == 1 else asyncio.sleep(0.1))
        for node in nodes:
            node.start()


@_fault(weight=2)
async def restart(fault):
    node = fault.choose_node()
    async with fault.of(node):
        await node.stop()
        await asyncio.sleep(fault.random.choice([0.01, 0.3, 1.2]))
        node.start()


@_fault(weight=4)
async def freeze(fault):
    """Freeze one node, or both of the others."""
    node = fault.choose_node()
    nodes = fault.others(node) if fault.random.random() < 0.2 else [node]
    async with fault.of(*nodes):
        for node in nodes:
            node.freeze()
        await fault.last()
        for node in nodes:
            node.thaw()
        if fault.random.random() < 0.5:  # The news that it has been deposed comes late.
            await stall_watch(fault.world, nodes[0], asyncio.sleep(0.1 * fault.random.random()))


@_fault(weight=3)
async def deposed_leader(fault):
    """Freeze a leader with a backlog, until another has served it to consumers on every node.

    A publisher on the frozen node sends the same messages again, to be read when the node thaws.
    """
    world, random = fault.world, fault.random
    leaders = {name: group["leader"] for name, group in world.metadata.groups().items()}
    queue = random.choice(
        [q for q in world.work_queues if leaders.get(q.name)] or world.work_queues
    )
    leader = world.nodes[leaders.get(queue.name) or queue.node]
    publisher = Publisher(world, f"resender{next(world.sequence)}", leader)
    with suppress(ClosedError), await publisher.connect():
        messages = [publisher.random_message(("", queue.name, [queue])) for _ in range(8)]
        await publisher.send(messages)
        await asyncio.sleep(0.02)
        world.start_consumer(queue, leader)
        async with fault.of(leader):
            leader.freeze()
            for node in fault.others(leader):
                world.start_consumer(queue, node)
            for seconds in (0.4 * world.lease + 0.4, 0.05, 0.05, 0.1):
                await asyncio.sleep(seconds)
                world.stir()
            with suppress(ClosedError):
                await publisher.send(list(map(publisher.repeat_of, messages[:3])))
            await asyncio.sleep(0.01)
            leader.thaw()
            await stall_watch(world, leader, asyncio.sleep(0.05 * random.random()))
        await publisher.answered()


@_fault(weight=3)
async def partition(fault):
    """Cut one node off from some of the other nodes and the store."""
    node, pairs = _choose_pairs(fault)
    await _cut(fault, node, pairs + [pair[::-1] for pair in pairs])


@_fault(weight=2)
async def one_way_partition(fault):
    node, pairs = _choose_pairs(fault)
    await _cut(
        fault, node, [pair[::-1] for pair in pairs] if fault.random.random() < 0.5 else pairs
    )


@_fault(weight=2)
async def firewall(fault):
    """Reset one node's connections, which makes it look killed."""
    node, pairs = _choose_pairs(fault)
    async with fault.of(*_nodes_in(fault, node, pairs), details=pairs, is_exclusive=False):
        fault.world.network.raise_firewall(pairs)
        await fault.last()
        fault.world.network.lower_firewall(pairs)


@_fault(weight=3)
async def link_reset(fault):
    """Reset single connections between nodes, while the others stay."""
    for _ in range(fault.random.choice([1, 2, 4])):
        if sockets := _open_sockets(fault.world):
            socket = fault.random.choice(sockets)
            async with fault.of(*_ends_of(fault, socket), is_exclusive=False):
                socket.abort()


@_fault(weight=2)
async def link_stall(fault):
    """Hold up one direction of one connection, so that the others overtake it."""
    if sockets := _open_sockets(fault.world):
        socket = fault.random.choice(sockets)
        async with fault.of(*_ends_of(fault, socket), is_exclusive=False):
            socket.is_stalled = True
            await fault.last()
            socket.is_stalled = False
            fault.world.network.retransmit()


@_fault(weight=1)
async def slow_watch(fault):
    """Hold up one node's watch of the store, while its requests are answered."""
    world, node = fault.world, fault.choose_node()
    async with fault.of(node, is_exclusive=False):
        await stall_watch(world, node, fault.last())


@_fault(weight=1)
async def full_disk(fault):
    node = fault.choose_node()
    async with fault.of(node):
        node.disk.room_bytes = fault.random.choice([0, 300, 3000])
        await fault.last()
        node.disk.room_bytes = None
        await asyncio.sleep(1)  # A broker looks at its free space once a second.


@_fault(weight=2)
async def lost_disk(fault):
    """Give a node an empty disk. Only one disk is lost in a run."""
    world, node = fault.world, fault.choose_node()
    if world.node_without_disk is not None:
        return
    world.node_without_disk = node
    async with fault.of(node):
        node.cut_power() if fault.random.random() < 0.3 else node.kill()
        node.replace_disk()
        world.on_disk_lost(node)
        await asyncio.sleep(0.1)
        node.start()


@_fault(weight=1)
async def slow_disk(fault):
    node = fault.choose_node()
    async with fault.of(node):
        usual, node.sync_seconds = node.sync_seconds, fault.random.choice([0.03, 0.15, 0.6])
        await fault.last()
        slow, node.sync_seconds = node.sync_seconds, usual
        await asyncio.sleep(slow)


@_fault(weight=3)
async def hand_over(fault):
    for _ in range(fault.random.choice([1, 1, 3])):
        node = fault.choose_node()
        async with fault.of(node):
            await node.drain()
        await asyncio.sleep(0.3)


@_fault(weight=2)
async def queue_deletion(fault):
    world, random = fault.world, fault.random
    queue, node = random.choice(world.work_queues), fault.choose_node()
    if queue.delete_sent_at < NEVER:
        return
    queue.is_deleted_if_empty = random.random() < 0.5
    world.stir()
    await asyncio.sleep(random.choice([0.005, 0.05, 0.3]))
    queue.delete_sent_at = min(queue.delete_sent_at, world.clock.now)
    world.reached["fault: queue_deletion"] += 1
    world.trace("FAULT", f"deletes {queue} through {node}, if_empty={queue.is_deleted_if_empty}")
    with suppress(ClosedError), Connection(world, node, "operator") as connection:
        delete = spec.Queue.Delete(0, queue.name, if_empty=queue.is_deleted_if_empty)
        await connection.call(delete)


@_fault(weight=2)
async def store_down(fault):
    """Stop the store. Nodes may then pause, so this counts as a fault of all of them."""
    world = fault.world
    async with world.store_lock, fault.of(*world.nodes.values(), is_exclusive=False):
        world.metadata.stop()
        await fault.last()
        world.metadata.start()


@_fault(weight=1)
async def store_frozen(fault):
    world = fault.world
    async with world.store_lock, fault.of(*world.nodes.values(), is_exclusive=False):
        world.metadata.freeze()
        await fault.last()
        world.metadata.thaw(fault.random)


@_fault(weight=1)
async def store_full(fault):
    world = fault.world
    async with world.store_lock, fault.of(*world.nodes.values(), is_exclusive=False):
        world.metadata.server.is_full = True
        await fault.last()
        world.metadata.server.is_full = False


@_fault(weight=2)
async def store_rollback(fault):
    """Restore the store from a snapshot under running nodes, as etcd's guide says."""
    world = fault.world
    async with world.store_lock, fault.of(*world.nodes.values(), is_exclusive=False):
        world.metadata.stop()
        await asyncio.sleep(fault.random.choice([0.01, 0.3]))
        world.restore_store(fault.random, is_bumped=True)


@_fault(weight=1)
async def store_rollback_while_stopped(fault):
    """Stop the nodes one by one, restore the store, and start first the node that stopped first."""
    world, first = fault.world, fault.choose_node()
    async with world.store_lock, fault.of(*world.nodes.values()):
        world.take_snapshot()
        await first.stop()
        world.stir()
        await asyncio.sleep(0.5)
        for node in fault.others(first):
            node.kill() if fault.random.random() < 0.5 else await node.stop()
        world.restore_store(fault.random, is_bumped=fault.random.random() < 0.5)
        for node in world.nodes.values():
            node.is_told_of_restore = True
        first.start()
        await fault.last()
        for node in fault.others(first):
            node.start()


@_fault(weight=0)  # It runs only where it is asked for.
async def store_lost(fault):
    """Empty the store, and rebuild it from one node, which may have missed the last changes.

    Each of the others is killed, or is frozen until the new store serves, or runs on.
    """
    world, random, first = fault.world, fault.random, fault.choose_node()
    async with world.store_lock, fault.of(*world.nodes.values()):
        if world.node_without_disk and not world.node_without_disk.is_serving:
            return  # It would found a cluster of its own.
        await first.stop()
        world.stir()
        await asyncio.sleep(random.choice([0, 0.5]))
        fates = {
            node: random.choice([node.kill, node.freeze, None]) for node in fault.others(first)
        }
        for fate in filter(None, fates.values()):
            fate()
        world.wipe_store()
        first.must_rebuild = True
        first.start()
        await fault.last()
        for node, fate in fates.items():
            node.start() if fate == node.kill else node.thaw()


@_fault(weight=0)
async def forgotten_node(fault):
    """Have a dead node forgotten, and let a new one of its name join with an empty disk."""
    world, node = fault.world, fault.choose_node()
    if world.node_without_disk is not None:
        return
    world.node_without_disk = node
    async with world.store_lock, fault.of(*world.nodes.values()):
        node.kill()
        node.replace_disk()
        world.on_disk_lost(node)
        await asyncio.sleep(1.2 * world.lease)
        world.stir()
        for queue in world.history.queues.values():
            if queue.lost_all_replicas:  # Such a queue is deleted with its node.
                queue.delete_sent_at = min(queue.delete_sent_at, world.clock.now)
        await fault.random.choice(fault.others(node)).forget(node)
        await fault.last()
        node.start()


async def stall_watch(world, node, duration):
    world.metadata.stalled_watchers.append(node.machine)
    await duration
    world.metadata.stalled_watchers.remove(node.machine)


def _choose_pairs(fault):
    node = fault.choose_node()
    one, other = (peer.name for peer in fault.others(node))
    choices = [[one, other], [one, other, STORE], [one, other, STORE], [one], [other], [STORE]]
    return node, [(node.name, name) for name in fault.random.choice(choices)]


def _nodes_in(fault, node, pairs):
    """Return the nodes that may be taken for failed. Of a single pair, either may be."""
    names = {name for pair in pairs for name in pair}
    peers = [peer for peer in fault.others(node) if peer.name in names]
    return [node, *peers] if len(peers) == 1 else [node]


def _open_sockets(world):
    return [socket for node in world.nodes.values() for socket in node.machine.sockets]


def _ends_of(fault, socket):
    return [fault.world.nodes[end.machine.name] for end in (socket, socket.peer)]


async def _cut(fault, node, pairs):
    async with fault.of(*_nodes_in(fault, node, pairs), details=pairs, is_exclusive=False):
        fault.world.network.cut(pairs)
        await fault.last()
        fault.world.network.mend(pairs)
