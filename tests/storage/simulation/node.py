"""One run of a broker's process, from recovery to a stop or a crash."""

from random import Random

from leveret.broker.broker import Broker
from leveret.broker.limits import BrokerLimits
from leveret.broker.queue.local.local_queue import local_queue
from leveret.storage.errors import DamageError
from leveret.storage.store import Store
from tests.storage.simulation.client import Client
from tests.storage.simulation.errors import BrokenPromiseError
from tests.storage.simulation.host import SimulatedHost

USUAL_LIMITS = BrokerLimits()
_GOODBYE_MS = 1000


def has_requeued_all(queue):
    """Return whether the queue's requeues are done, or a full disk holds them up."""
    local = local_queue(queue)
    return local is None or local.wait_for_requeues() is None


class Node:
    def __init__(
        self,
        clock,
        disk,
        limits,
        random,
        thread_delay_ms=lambda: 0.05,
        broker_limits=USUAL_LIMITS,
        make_host=SimulatedHost,
        prepare=lambda broker: None,
    ):
        self.disk = disk
        self.host = make_host(clock, thread_delay_ms)
        self.clients = []
        self._dropped = []  # A dropped client that waits for a sync keeps its messages until then.
        ids = Random(random.getrandbits(64))
        disk.recovering = True
        try:
            self.store = Store(self.host.scheduler, disk, limits, ids)
            self.broker = Broker(self.host.scheduler, self.store, broker_limits, ids)
            prepare(self.broker)
            self.broker.start()
        except DamageError as damage:
            raise BrokenPromiseError(f"a crash was taken for damage: {damage}") from damage
        finally:
            disk.recovering = False
        self.vhost = self.broker.vhosts["/"]

    def connect(self):
        self.clients.append(Client(self.host, self.broker))
        return self.clients[-1]

    def disconnect(self, client):
        self.clients.remove(client)
        self._dropped.append(client)
        client.drop()

    def transmit(self):
        for client in self.clients:
            client.transmit()

    def has_processed_all(self):
        return all(client.is_processed() for client in self.clients)

    def has_journaled_requeues(self):
        """Return whether every requeue that the broker has read is in the journal."""
        is_held_up = self.store.space.is_critical or self.store.journal.held_open is not None
        return not is_held_up and all(map(has_requeued_all, self.vhost.queues.values()))

    def run_until(self, done, awaited):
        def transmit_and_look():
            self.transmit()
            return done()

        self.host.run_until(transmit_and_look, awaited)

    def catch_up(self):
        """Run until the broker and its clients agree on what has happened. The disk may lag."""
        self.run_until(self.is_caught_up, "the broker to read and write its sockets")

    def is_caught_up(self):
        return (
            not self.host.turns_requested
            and self.has_processed_all()
            and not any(client.connection.channels for client in self._dropped)
            and all(client.connection.output.wants_deliveries() for client in self.clients)
        )

    def stop(self):
        """Stop cleanly, in the same steps as the server."""
        self.broker.begin_stopping()
        self.transmit()
        committed = self.store.journal.committed()
        self.host.run_for(_GOODBYE_MS, lambda: committed.done)
        for client in self.clients:
            client.shut_down()
        self.host.run_for(_GOODBYE_MS, lambda: all(client.is_lost for client in self.clients))
        stopped = self.broker.stop()
        self.host.run_until(lambda: stopped.done, "the broker to stop")
        self.store.close()
