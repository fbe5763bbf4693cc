"""All the traffic between this node and the others."""

from typing import Final, final

from leveret.broker.broker import Broker
from leveret.broker.client import Client
from leveret.broker.limits import Budget
from leveret.broker.queue import Queue
from leveret.broker.remote import Peers
from leveret.broker.transaction import Transaction
from leveret.cluster.traffic import frames
from leveret.cluster.traffic.commit import Commit
from leveret.cluster.traffic.ingress import Ingress
from leveret.cluster.traffic.line import Line
from leveret.cluster.traffic.proxy import Proxy, take_answer
from leveret.runtime.pending import Pending
from leveret.wire.link import Link

_WINDOW_BYTES: Final = 32 << 20


@final
class Peer:
    def __init__(self) -> None:
        self.line: Line | None = None
        self.ingress: Ingress | None = None


@final
class Traffic(Peers):
    def __init__(self, broker: Broker) -> None:
        """Before the broker starts, so that it sees every queue."""
        self.broker = broker
        self.queues: dict[int, Queue] = {}  # Those that live here, by id.
        self.homes: dict[str, int] = {}  # How many queues each node has.
        self.windows = Budget(_WINDOW_BYTES)  # The credit that feeds have beyond their least.
        self._peers: dict[str, Peer] = {}
        broker.peers = self

    def connect(self, node: str, link: Link) -> Line:
        """It takes the place of any other line to that node."""
        peer = self._peer(node)
        if peer.line is not None:
            peer.line.abort()
        peer.line = line = Line(self, node, link)
        peer.ingress = line.ingress
        return line

    def disconnect(self, line: Line) -> None:
        peer = self._peer(line.ingress.node)
        peer.line = peer.ingress = None

    def adopt(self, queue: Queue) -> None:
        self.homes[queue.home] = self.homes.get(queue.home, 0) + 1
        if queue.home == self.broker.options.node_name:
            self.queues[queue.id] = queue
        else:
            queue.remote = Proxy(queue, self._peer(queue.home))

    def forget(self, queue: Queue) -> None:
        self.homes[queue.home] -= 1
        self.queues.pop(queue.id, None)
        queue.remote = None  # Which breaks their cycle.

    def commit(self, transaction: Transaction, ended: Pending) -> None:
        self.broker.scheduler.spawn(Commit(transaction, ended).run())

    def recall(self, client: Client, name: str) -> int | None:
        answer = take_answer(client, (frames.DELETE, name))
        return None if answer is None else int(answer.first)

    def _peer(self, node: str) -> Peer:
        peer = self._peers.get(node)
        if peer is None:
            peer = self._peers[node] = Peer()
        return peer
