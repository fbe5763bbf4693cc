"""Faults that seeds have found. They are scripts, since any edit can change what a seed does.

A script is a feature that has the cluster to itself, apart from the usual random clients.
"""

import asyncio

import pytest
from pika import spec

from leveret.cluster.reconciler import Reconciler
from tests.cluster.simulation.clients.connection import ClosedError, Connection
from tests.cluster.simulation.clients.consumer import Consumer
from tests.cluster.simulation.clients.publisher import Publisher
from tests.cluster.simulation.faults import Fault, stall_watch
from tests.cluster.simulation.feature import Feature
from tests.cluster.simulation.history import NEVER, Queue
from tests.cluster.simulation.machines.metadata import STORE
from tests.cluster.simulation.run import Focus, simulate

pytestmark = pytest.mark.leveret_only


class Script(Feature):
    def suits(self, queue):
        return False

    def add_queue(self, name, node, kind="classic", **arguments):
        queue = self.world.add_queue(name, self.random, kind)
        queue.node, queue.consumer_count = node, 0
        queue.arguments |= {f"x-{key.replace('_', '-')}": arguments[key] for key in arguments}
        queue.features.append(self)
        return queue

    async def publish(self, node, exchange, routing_key, targets, sizes=(0,), headers=()):
        publisher = Publisher(self.world, "script", self.world.nodes[node])
        with await publisher.connect():
            route = exchange, routing_key, targets
            messages = [publisher.new_message(*route, size) for size in sizes]
            for message in messages:
                message.headers.update(headers)
            await publisher.send(messages)
            await publisher.answered()
        assert all(message.is_confirmed for message in messages)

    def explains_death(self, dead_letter):
        return dead_letter.death_reason == "expired"


def play(script):
    assert simulate(0, Focus(features=(), faults=(), script=script)).failure == ""


def test_a_dead_letter_waits_for_a_target_whose_disk_is_lost():
    """The target's node said that it was full, so the dead letter was parked, or else discarded."""

    class LostTarget(Script):
        def __init__(self, world, random):
            super().__init__(world, random)
            arguments = {"dead_letter_exchange": "", "dead_letter_routing_key": "target"}
            self.source = self.add_queue("source", "a", message_ttl=0, **arguments)
            self.source.dead_letter_targets = [self.add_queue("target", "b")]

        async def run(self):
            await Fault(self.world, "lost_disk", self.random, self.world.nodes["b"]).run()
            await asyncio.sleep(1)
            await self.publish("a", "", "source", [self.source])
            await asyncio.sleep(1)
            assert "leveret.parked" not in self.world.metadata.queue_names()

    play(LostTarget)


def test_a_new_dead_letter_overtakes_none_that_waited_for_a_route():
    """A dead letter with another routing key went at once, and those that waited a second later."""

    class LateRoute(Script):
        def __init__(self, world, random):
            super().__init__(world, random)
            arguments = {"dead_letter_exchange": "dead", "dead_letter_strategy": "at-least-once"}
            self.source = self.add_queue("source", "a", message_ttl=0, **arguments)
            self.source.dead_letter_targets = [self.add_queue("target", "a")]

        async def run(self):
            await self.world.declare(
                spec.Exchange.Declare(0, "dead", "fanout", durable=True),
                spec.Queue.Bind(0, "source", "amq.direct", "other"),
            )
            await self.publish("a", "", "source", [self.source])
            await asyncio.sleep(0.05)
            await self.world.declare(spec.Queue.Bind(0, "target", "dead", ""))
            await self.publish("a", "amq.direct", "other", [self.source])

    play(LateRoute)


def test_a_small_dead_letter_overtakes_no_large_one_that_a_full_disk_refuses():
    """Only a body in a file needs room when it arrives, so the letter behind it was taken."""

    class FullTarget(Script):
        def __init__(self, world, random):
            super().__init__(world, random)
            world.storage_limits["inline_body_bytes_max"] = 900
            arguments = {"dead_letter_exchange": "", "dead_letter_routing_key": "target"}
            self.source = self.add_queue("source", "a", message_ttl=0, **arguments)
            self.source.dead_letter_targets = [self.add_queue("target", "b")]

        async def run(self):
            node = self.world.nodes["b"]
            async with Fault(self.world, "full_disk", self.random).of(node):
                node.disk.room_bytes = 0
                await self.publish("a", "", "source", [self.source], sizes=(20_000, 0))
                await asyncio.sleep(0.1)
                node.disk.room_bytes = None

    play(FullTarget)


@pytest.mark.parametrize("is_original_stored", [False, True])
def test_a_transaction_needs_room_for_a_persistent_repeat_of_a_transient_message(
    is_original_stored,
):
    """Only the first message with each key was counted, so the queue went past its limit."""

    class Repeats(Script):
        def __init__(self, world, random):
            super().__init__(world, random)
            limit = {"max_length": 1, "overflow": "reject-publish"}
            self.add_queue("unique", "a", message_deduplication=True, **limit)

        async def run(self):
            with Connection(self.world, self.world.nodes["a"], "script") as connection:
                await connection.call(spec.Tx.Select())
                if is_original_stored:
                    await self.commit(connection, delivery_modes=[1])
                with pytest.raises(ClosedError, match="406"):
                    await self.commit(connection, delivery_modes=[1, 2])
            await self.world.declare(spec.Queue.Purge(0, "unique"))

        def commit(self, connection, delivery_modes):
            for mode in delivery_modes:
                headers = {"x-deduplication-header": "key"}
                properties = spec.BasicProperties(headers=headers, delivery_mode=mode)
                connection.publish("", "unique", properties, b"body")
            return connection.call(spec.Tx.Commit())

    play(Repeats)


class MoveScript(Script):
    """Moves from a queue on node a to one on node b, which has room for one large message."""

    def __init__(self, world, random):
        super().__init__(world, random)
        self.source = self.add_queue("source", "a")
        self.target = self.add_queue("target", "b", max_length_bytes=1500)
        self.target.moved_from = self.source

    def explains_absence(self, copy):
        return bool(self.target.copy_of(copy.message).deliveries)

    def keeps_order(self, first, second):
        return first.queue is self.target

    def move(self, count=None):
        return self.world.nodes["a"].move("source", "target", count)


def test_a_move_stops_at_the_message_that_a_queue_on_another_node_refuses():
    """The small message behind it was on its way already, and was taken."""

    class SmallAfterLarge(MoveScript):
        async def run(self):
            await self.publish("a", "", "source", [self.source], sizes=(1000, 1000, 0))
            assert await self.move() == (1, "queue_full")

    play(SmallAfterLarge)


def test_sending_back_stops_for_a_full_queue_although_another_on_its_node_takes_a_message():
    class TwoOrigins(MoveScript):
        def __init__(self, world, random):
            super().__init__(world, random)
            self.other = self.add_queue("other", "b")
            self.other.moved_from = self.source

        def explains_absence(self, copy):
            return super().explains_absence(copy) or self.other.copy_of(copy.message).deliveries

        async def run(self):
            for origin, size in [("target", 2000), ("other", 0), ("target", 0), ("other", 0)]:
                headers = {"x-death": [{"queue": origin}]}
                await self.publish("a", "", "source", [self.source], (size,), headers)
            assert await self.world.nodes["a"].move("source", None, None) == (2, "queue_full")

    play(TwoOrigins)


def test_a_move_flags_no_message_that_it_puts_back():
    """A consumer got a later message meanwhile, so the refused one counted as delivered."""

    class PassedByConsumer(MoveScript):
        async def run(self):
            await self.publish("a", "", "source", [self.source], sizes=(2000, 0))
            node = self.world.nodes["b"]
            async with Fault(self.world, "freeze", self.random).of(node):
                node.freeze()
                move = self.world.spawn(self.move(1))
                await asyncio.sleep(0.01)
                consumer = Consumer(self.world, "script", self.world.nodes["a"], self.source)
                self.world.spawn(consumer.drain())
                await asyncio.sleep(0.05)
                node.thaw()
            assert await move == (0, "queue_full")

    play(PassedByConsumer)


@pytest.mark.parametrize("auto_ack", [False, True])
def test_a_large_delivery_that_finds_no_room_closes_the_connection_and_is_kept(auto_ack):
    class FullConsumerNode(Script):
        def __init__(self, world, random):
            super().__init__(world, random)
            world.storage_limits["inline_body_bytes_max"] = 900
            self.queue = self.add_queue("large", "a")

        async def run(self):
            await self.publish("a", "", "large", [self.queue], sizes=(20_000,))
            node = self.world.nodes["b"]
            async with Fault(self.world, "full_disk", self.random).of(node):
                node.disk.room_bytes = 0
                with Connection(self.world, node, "script") as connection:
                    connection.call(spec.Basic.Consume(0, "large", "tag", no_ack=auto_ack))
                    assert (await connection.closed).code == 506
                node.disk.room_bytes = None

    play(FullConsumerNode)


@pytest.mark.parametrize("name", ["", "named"])
def test_a_node_with_no_link_to_an_exclusive_queue_nacks_publishes_to_it(name):
    """It had not heard of the queue, so it confirmed them as unroutable."""

    class UnlinkedPublisher(Script):
        async def run(self):
            world = self.world
            owner, other = world.nodes["a"], world.nodes["b"]
            async with Fault(world, "firewall", self.random).of(owner, other):
                world.network.raise_firewall([("a", "b")])
                await asyncio.sleep(1.2 * world.lease)
                with Connection(world, owner, "script") as connection:
                    queue = (
                        await connection.call(spec.Queue.Declare(0, name, exclusive=True))
                    ).queue
                    await connection.call(spec.Queue.Bind(0, queue, "amq.direct", "key"))
                    publisher = Publisher(world, "script", other)
                    with await publisher.connect():
                        routes = ("amq.direct", "key"), ("", queue)
                        messages = [publisher.new_message(*route, [], 0) for route in routes]
                        await publisher.send(messages)
                        await publisher.answered()
                assert not any(message.is_confirmed for message in messages)
                world.network.lower_firewall([("a", "b")])
            await asyncio.sleep(world.lease)

    play(UnlinkedPublisher)


def test_a_node_that_was_cut_off_holds_publishes_until_it_hears_of_new_exclusive_queues():
    """It reached the store before the queue's node, and confirmed a publish as unroutable."""

    class ReturningPublisher(Script):
        async def run(self):
            world = self.world
            owner, other = world.nodes["a"], world.nodes["b"]
            to_peers, to_store = [("b", "a"), ("b", "c")], [("b", STORE)]
            publisher = Publisher(world, "script", other)
            with await publisher.connect(), Connection(world, owner, "script") as connection:
                async with Fault(world, "firewall", self.random).of(other):
                    world.network.raise_firewall(to_peers + to_store)
                    await asyncio.sleep(0.4 * world.lease)
                    await connection.call(spec.Queue.Declare(0, "new", exclusive=True))
                    message = publisher.new_message("", "new", [], 0)
                    await publisher.send([message])
                    world.network.lower_firewall(to_store)
                    await asyncio.sleep(0.15 * world.lease)
                    assert not message.is_confirmed
                    world.network.lower_firewall(to_peers)
                await publisher.answered()

    play(ReturningPublisher)


def test_a_node_that_was_taken_for_dead_closes_the_consumers_that_have_missed_messages():
    """The others had forgotten its exclusive queue, whose consumer carried on and never knew."""

    class TakenForDead(Script):
        async def run(self):
            world, owner = self.world, self.world.nodes["a"]
            pairs = [("a", "b"), ("a", "c"), ("a", STORE)]
            with Connection(world, owner, "script") as connection:
                await connection.call(spec.Queue.Declare(0, "mine", exclusive=True))
                await connection.call(spec.Basic.Consume(0, "mine", "tag"))
                async with Fault(world, "firewall", self.random).of(owner):
                    world.network.raise_firewall(pairs)
                    await asyncio.sleep(0.45 * world.lease)
                    await self.publish("b", "", "mine", [])
                    assert not connection.closed.done()
                    world.network.lower_firewall(pairs)
                    await asyncio.sleep(0.3 * world.lease)
                assert "taken it for dead" in str(connection.closed.result())

    play(TakenForDead)


def test_a_binding_that_an_unlinked_node_cannot_learn_of_is_refused():
    """The snapshot was too large, so that node confirmed publishes for it as unroutable."""

    class LargeSnapshot(Script):
        async def run(self):
            world, owner = self.world, self.world.nodes["a"]
            with Connection(world, owner, "script") as connection:
                await connection.call(spec.Queue.Declare(0, "mine", exclusive=True))
                for key in map(str, range(12)):
                    padding = {"padding": self.random.randbytes(25_000)}
                    await connection.call(
                        spec.Queue.Bind(0, "mine", "amq.direct", key, False, padding)
                    )
                async with Fault(world, "firewall", self.random).of(owner, world.nodes["b"]):
                    world.network.raise_firewall([("a", "b")])
                    with pytest.raises(ClosedError, match=r"506 .* too many to announce"):
                        await connection.call(spec.Queue.Bind(0, "mine", "amq.direct", "new"))
                    world.network.lower_firewall([("a", "b")])
            await asyncio.sleep(world.lease)

    play(LargeSnapshot)


def test_a_durable_auto_delete_queue_outlasts_a_pause_of_its_node():
    """The pause dropped its consumers, and the queue went with all its messages."""

    class PausedOwner(Script):
        def __init__(self, world, random):
            super().__init__(world, random)
            self.queue = self.add_queue("kept", "a")
            self.queue.auto_delete = True

        async def run(self):
            world, owner = self.world, self.world.nodes["a"]
            with Connection(world, owner, "script") as connection:
                await connection.call(spec.Basic.Consume(0, "kept", "tag"))
                async with Fault(world, "slow_watch", self.random).of(owner):
                    await stall_watch(world, owner, self._change_until_paused(connection))
            assert self.queue.deleted_at == NEVER

        async def _change_until_paused(self, connection):
            with Connection(self.world, self.world.nodes["b"], "script") as other:
                await other.call(spec.Exchange.Declare(0, "change"))
            assert (await connection.closed).code == 320
            await asyncio.sleep(0.5)

        def explains_deletion(self, queue):
            return True

    play(PausedOwner)


def test_a_node_with_a_new_disk_outwaits_a_lease_that_an_outage_of_the_store_extends():
    """It took the former node for running, since its lease had lasted twice its length."""

    class ExtendedLease(Script):
        async def run(self):
            world, node = self.world, self.world.nodes["a"]
            pairs = [("a", "b"), ("b", "a"), ("a", "c"), ("c", "a")]
            async with Fault(world, "lost_disk", self.random).of(*world.nodes.values()):
                node.cut_power()
                node.replace_disk()
                world.node_without_disk = node
                world.on_disk_lost(node)
                world.network.cut(pairs)  # A peer that saw the node die would end its lease.
                node.start()
                await asyncio.sleep(0.3 * world.lease)
                world.metadata.stop()
                await asyncio.sleep(2 * world.lease)
                world.metadata.start()
                world.network.mend(pairs)

    play(ExtendedLease)


def test_a_starting_node_waits_for_a_store_that_fails_just_after_it_was_read():
    """The check for a restore gave up after one lease, instead of `etcd_wait_seconds`."""

    class OutageAtStart(Script):
        async def run(self):
            world, node = self.world, self.world.nodes["a"]
            async with Fault(world, "store_down", self.random).of(*world.nodes.values()):
                node.kill()
                await asyncio.sleep(0.1)
                node.start()
                process = world.processes[-1]
                await asyncio.sleep(0.001)
                while not process.cluster.members.mirror.entries:
                    await asyncio.sleep(0.0001)
                world.metadata.stop()
                await asyncio.sleep(1.5 * world.lease)
                world.metadata.start()

    play(OutageAtStart)


@pytest.mark.parametrize("cut_off_leases", [0.8, 3])
def test_a_starting_node_notices_a_restore_before_the_running_nodes_do(cut_off_leases):
    """It trusted them to have noticed, so its outdated replica became the leader."""

    class FirstToReachTheStore(Script):
        def __init__(self, world, random):
            super().__init__(world, random)
            self.queue = self.add_queue("mirrored", "c", "mirrored")

        async def run(self):
            world, node = self.world, self.world.nodes["c"]
            pairs = [("a", STORE), ("b", STORE)]
            async with Fault(world, "store_rollback", self.random).of(*world.nodes.values()):
                await asyncio.sleep(0.1)
                snapshot = world.metadata.server.snapshot()
                node.kill()
                await asyncio.sleep(0.5)
                await self.publish("a", "", "mirrored", [self.queue])
                world.network.raise_firewall(pairs)
                world.metadata.restore(snapshot, is_bumped=True)
                node.start()
                await asyncio.sleep(cut_off_leases * world.lease)
                world.network.lower_firewall(pairs)

    play(FirstToReachTheStore)


def test_a_starting_node_takes_no_compaction_for_a_restore_while_its_peers_hold_their_leases():
    class Compacted(Script):
        async def run(self):
            world, node = self.world, self.world.nodes["c"]
            server = world.metadata.server
            async with Fault(world, "crash", self.random).of(node):
                node.kill()
                await asyncio.sleep(0.5)
                for _ in range(100):
                    server.write_elsewhere()
                server.compact(server.revision)
                await asyncio.sleep(0.5)
                node.start()
                while not node.is_serving:
                    await asyncio.sleep(0.1)
            assert "gap" not in server.entries

    play(Compacted)


def test_a_starting_node_gets_a_replica_of_a_queue_that_is_declared_meanwhile(monkeypatch):
    """It missed the group of a queue whose revision came while it applied the earlier ones."""
    apply = Reconciler._apply_keeping_messages

    async def apply_slowly(reconciler, *arguments, **options):
        await apply(reconciler, *arguments, **options)
        if not reconciler._caught_up.is_set():
            await asyncio.sleep(0.3)  # As with many definitions.

    class DeclaredDuringStart(Script):
        async def run(self):
            world, node = self.world, self.world.nodes["c"]
            declare = spec.Queue.Declare(0, "new", durable=True, arguments={"x-ha-policy": "all"})
            async with Fault(world, "crash", self.random).of(node):
                node.kill()
                await asyncio.sleep(2 * world.lease)
                monkeypatch.setattr(Reconciler, "_apply_keeping_messages", apply_slowly)
                node.start()
                await asyncio.sleep(0.15)
                await world.declare(declare, queue=Queue("new", "mirrored", "a"))
                await asyncio.sleep(2 * world.lease)
            assert sorted(world.metadata.groups()["new"]["in_sync"].values()) == ["a", "b", "c"]
            await world.declare(spec.Queue.Delete(0, "new"))

    play(DeclaredDuringStart)
