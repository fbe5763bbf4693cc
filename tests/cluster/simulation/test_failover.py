"""How long a silent node holds up the others' clients, in virtual time with the default timing."""

import asyncio
from itertools import count, pairwise

import pytest
from pika import spec

from tests.cluster.simulation.clients.connection import Connection
from tests.cluster.simulation.history import Period
from tests.cluster.simulation.machines.metadata import STORE
from tests.cluster.simulation.run import Focus, simulate
from tests.cluster.simulation.test_found_failures import Script

pytestmark = pytest.mark.leveret_only

_LEASE = 10
_ELECTION_SECONDS = 2  # The longest that etcd takes with its own defaults, unless a vote splits.
_QUORUM = {"x-queue-type": "quorum"}


class Scenario(Script):
    """A script in which the node `a` fails, once the cluster has been calm for a while."""

    async def set_up(self):
        world = self.world
        self.a, self.b, self.c = world.nodes.values()
        await asyncio.sleep(4 + self.random.random())
        fault = Period("partition", world.clock.now, nodes=("a", "b", "c"))
        world.history.faults.append(fault)
        await self.play()
        fault.end = world.clock.now

    def connect(self, node):
        """Return a connection whose `events` has the time and the method of all that it is sent."""
        events = []
        connection = Connection(
            self.world, node, "script", lambda method, *_: events.append((self.now(), method))
        )
        connection.events = events
        return connection

    def now(self):
        return self.world.clock.now

    def cut(self, *others):
        """Cut `a` off from these machines, and return a function that mends that."""
        pairs = [pair for other in others for pair in (("a", other), (other, "a"))]
        self.world.network.cut(pairs)
        return lambda: self.world.network.mend(pairs)

    def freeze(self):
        self.a.freeze()
        return self.a.thaw

    def isolate(self):
        return self.cut("b", "c", STORE)

    def cut_from_peers(self):
        return self.cut("b", "c")

    def lose_machine(self):
        self.a.cut_power()
        self.elect_in_store()
        return self.a.start

    def kill_with_etcd(self):
        self.a.kill()
        self.elect_in_store()
        return self.a.start

    def elect_in_store(self):
        self.world.metadata.stop()
        self.world.clock.call_later(_ELECTION_SECONDS, self.world.metadata.start)


def play(script, seed=0):
    focus = Focus(features=(), faults=(), script=script, lease=_LEASE)
    assert simulate(seed, focus).failure == ""


def times_of(connection, kind):
    return [at for at, method in connection.events if isinstance(method, kind)]


@pytest.mark.parametrize(
    ("fault", "bound", "later_bound"),
    [
        ("freeze", 2.5, 0.1),
        ("isolate", 2.5, 0.1),
        ("cut_from_peers", 2.5, 1.5),
        ("lose_machine", 3, 0.1),
        ("kill_with_etcd", 3, 0.1),
    ],
)
@pytest.mark.parametrize("seed", range(2))
def test_messages_and_changes_go_on_soon(fault, bound, later_bound, seed):
    class Outage(Scenario):
        async def play(self):
            with self.connect(self.a) as owner:
                await owner.call(spec.Queue.Declare(0, "q", durable=True, arguments=_QUORUM))
                await owner.call(spec.Queue.Declare(0, "", exclusive=True))
            with self.connect(self.b) as publisher, self.connect(self.c) as consumer:
                await publisher.call(spec.Confirm.Select())
                await consumer.call(spec.Basic.Consume(0, "q", no_ack=True))
                await publisher.call(spec.Queue.Declare(0, "", exclusive=True))
                publishing = self.world.spawn(self.keep_publishing(publisher))
                await asyncio.sleep(0.5)
                mend = getattr(self, fault)()
                assert await self.time_changes() < bound
                for seconds in (1.5, 4, 1, 1):  # Its links close meanwhile, and its lease ends.
                    await asyncio.sleep(seconds)
                    assert await self.time_changes() < later_bound
                publishing.cancel()
                for times in (
                    times_of(publisher, spec.Basic.Ack),
                    times_of(consumer, spec.Basic.Deliver),
                ):
                    assert max(b - a for a, b in pairwise([*times, self.now()])) < bound
                assert not times_of(publisher, spec.Basic.Nack)
                mend()
                await publisher.call(spec.Queue.Delete(0, "q"))

        async def keep_publishing(self, publisher):
            while True:
                publisher.publish("", "q", spec.BasicProperties(), b"body")
                await asyncio.sleep(0.1)

        async def time_changes(self):
            """Make several kinds of change at once, and return how long the slowest took."""
            name, began_at = f"new{next(self.numbers)}", self.now()
            changes = [
                spec.Queue.Declare(0, name, durable=True, arguments=_QUORUM),
                spec.Queue.Declare(0, "", exclusive=True),
                spec.Queue.Declare(0, f"{name}.replies", exclusive=True),
                spec.Queue.Bind(0, "q", "amq.direct", name),
            ]
            connections = [self.connect(self.b) for _ in changes]
            await asyncio.gather(*map(Connection.call, connections, changes))
            seconds = self.now() - began_at
            await connections[0].call(spec.Queue.Delete(0, name))
            for connection in connections:
                connection.socket.hang_up()
            return seconds

        numbers = count()

    play(Outage, seed)


@pytest.mark.parametrize("is_exclusive", [False, True])
@pytest.mark.parametrize("fault", ["freeze", "isolate", "cut_from_peers"])
def test_a_node_that_was_skipped_routes_by_the_new_binding(fault, is_exclusive):
    """Its watch lags, and its client publishes at once. No connection is lost."""

    class Stall(Scenario):
        async def play(self):
            stalled_watchers = self.world.metadata.stalled_watchers
            with (
                self.connect(self.a) as stale,
                self.connect(self.b) as binder,
                self.connect(self.c) as remote,
            ):
                await stale.call(spec.Confirm.Select())
                await stale.call(spec.Queue.Declare(0, "own", exclusive=True))
                await stale.call(spec.Queue.Declare(0, "classic", durable=True))
                await remote.call(spec.Basic.Consume(0, "classic", no_ack=True))
                await binder.call(
                    spec.Queue.Declare(0, "q", durable=not is_exclusive, exclusive=is_exclusive)
                )
                await binder.call(spec.Basic.Consume(0, "q", no_ack=True))
                stalled_watchers.append(self.a.machine)
                mend, began_at = getattr(self, fault)(), self.now()
                await binder.call(spec.Queue.Bind(0, "q", "amq.direct", "new"))
                stale.publish("amq.direct", "new", spec.BasicProperties(), b"body")
                await asyncio.sleep(began_at + 3 - self.now())
                mend()
                await asyncio.sleep(0.7)
                stalled_watchers.clear()
                await asyncio.sleep(0.5)
                [(_, answer)] = stale.events  # An unroutable message would be returned first.
                await stale.call(spec.Basic.Consume(0, "own"))
                if fault == "cut_from_peers":  # It is known to run, so its links are closed early.
                    assert isinstance(answer, spec.Basic.Nack)
                else:
                    assert isinstance(answer, spec.Basic.Ack)
                    assert times_of(binder, spec.Basic.Deliver)
                    assert not times_of(remote, spec.Basic.Cancel)
                for name in ("q", "classic"):
                    await binder.call(spec.Queue.Delete(0, name))

    play(Stall)


def test_a_node_that_is_cut_off_reads_the_snapshot_before_it_routes():
    """It still believes in its link, while a third node vouches for its revision."""

    class OneWay(Scenario):
        async def play(self):
            with self.connect(self.a) as stale, self.connect(self.b) as binder:
                await stale.call(spec.Confirm.Select())
                await binder.call(spec.Queue.Declare(0, "q", exclusive=True))
                mend = self.cut("b")
                await binder.call(spec.Queue.Bind(0, "q", "amq.direct", "new"))
                stale.publish("amq.direct", "new", spec.BasicProperties(), b"body")
                await asyncio.sleep(1)
                mend()
                assert [type(method) for _, method in stale.events] == [spec.Basic.Nack]

    play(OneWay)


def test_a_change_waits_a_whole_lease_for_a_node_of_the_earlier_release():
    class OlderPeer(Scenario):
        async def play(self):
            with self.connect(self.b) as binder:
                thaw, began_at = self.freeze(), self.now()
                await asyncio.sleep(0.01)
                self.b._process.cluster.members.peers["a"].holds_publishes = False
                await binder.call(spec.Exchange.Declare(0, "new", durable=True))
                assert self.now() - began_at > 0.9 * _LEASE
                thaw()

    play(OlderPeer)


def test_short_stalls_and_slow_disks_change_no_leader():
    class Stalls(Scenario):
        async def play(self):
            with self.connect(self.a) as client:
                await client.call(spec.Queue.Declare(0, "q", durable=True, arguments=_QUORUM))
                await client.call(spec.Confirm.Select())
                self.a.sync_seconds = self.b.sync_seconds = 0.6
                # Last, all stall at once, as on one host: none may blame another.
                for nodes, seconds in [([self.a], 1.2), ([self.b], 1.2), (self.nodes(), 3)]:
                    client.publish("", "q", spec.BasicProperties(), b"body")
                    for node in nodes:
                        node.freeze()
                    await asyncio.sleep(seconds)
                    for node in nodes:
                        node.thaw()
                    await asyncio.sleep(2)
                self.a.sync_seconds = self.b.sync_seconds = 0.001
                assert len(times_of(client, spec.Basic.Ack)) == 3
                assert self.world.metadata.groups()["q"]["epoch"] == 1
                await client.call(spec.Queue.Delete(0, "q"))

        def nodes(self):
            return list(self.world.nodes.values())

    play(Stalls)
