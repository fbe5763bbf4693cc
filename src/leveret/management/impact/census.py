"""Asks each node for what only it knows: its queues' contents, and what its clients keep alive."""

import asyncio
from collections import Counter
from collections.abc import Iterable

from msgspec import Struct

from leveret.broker.broker import Broker
from leveret.broker.inspection.contents import QueueContents, contents_of
from leveret.broker.queue.queue import Queue
from leveret.broker.session.client import Client
from leveret.management.handling.call import Call
from leveret.management.statistics.readings import sessions_of
from leveret.management.views.clients import consumers_on
from leveret.management.views.copies import node_of

CONTENTS_TOPIC = "management.contents"
FOOTPRINT_TOPIC = "management.footprint"

_QUEUES_PER_QUESTION = 1024


class Census:
    """Counts the messages in queues on any node.

    A queue on this node is counted at each call of `contents`. One on another node keeps the count
    that `ask` fetched.
    """

    def __init__(self, call: Call) -> None:
        self._call = call
        self._elsewhere: dict[Queue, QueueContents | None] = {}

    async def ask(self, queues: Iterable[Queue]) -> None:
        by_node: dict[str, list[Queue]] = {}
        async for queue in self._call.pacer.each(queues):
            if not queue.is_local():
                by_node.setdefault(node_of(self._call, queue), []).append(queue)
        await asyncio.gather(*map(self._ask_node, by_node, by_node.values()))

    def contents(self, queue: Queue) -> QueueContents | None:
        """Return what a queue holds, or None if its node has not answered."""
        return contents_of(queue) if queue.is_local() else self._elsewhere.get(queue)

    async def _ask_node(self, node: str, queues: list[Queue]) -> None:
        relay = self._call.shared.relay
        async for batch in self._call.pacer.batches(queues, _QUEUES_PER_QUESTION):
            ids, shape = [queue.id for queue in batch], list[QueueContents | None]
            answers = None if relay is None else await relay.ask(node, CONTENTS_TOPIC, ids, shape)
            if answers is None:
                return
            self._elsewhere.update(zip(batch, answers, strict=True))


class ClientFilter(Struct):
    """Selects a user's connections: all, or those in one virtual host."""

    user: str
    vhost: str | None = None


class Footprint(Struct):
    """The exclusive queues and the consumers of some connections, by queue id."""

    connections: int
    exclusive_queues: list[int]
    consumers: dict[int, int]


def footprint_of(clients: list[Client]) -> Footprint:
    consumers = (each for session in sessions_of(clients) for each in consumers_on(session))
    exclusive = [queue.id for client in clients for queue in client.exclusive_queues]
    return Footprint(len(clients), exclusive, dict(Counter(each.queue.id for each in consumers)))


def own_footprint(broker: Broker, wanted: ClientFilter) -> Footprint:
    user = broker.users.by_name.get(wanted.user)
    clients = () if user is None else broker.connections.of_user(user)
    return footprint_of([each for each in clients if wanted.vhost in (None, each.vhost.name)])


async def footprints(call: Call, wanted: ClientFilter) -> dict[str, Footprint | None]:
    """Return the footprint on each node that is up, or None for a node that did not answer."""
    relay, cluster = call.shared.relay, call.context.cluster
    found: dict[str, Footprint | None] = {}
    if relay is not None and cluster is not None:
        nodes = list(filter(cluster.maintenance.is_up, relay.others()))
        questions = [relay.ask(node, FOOTPRINT_TOPIC, wanted, Footprint) for node in nodes]
        found = dict(zip(nodes, await asyncio.gather(*questions), strict=True))
    return found | {call.node: own_footprint(call.broker, wanted)}
