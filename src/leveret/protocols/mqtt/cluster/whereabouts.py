"""Finds the one node on which a session lives.

That is the home of its queues. If it has none, the nodes are asked, and the one that last had its
client wins. Of two nodes that would begin the same session at once, the lower name does.
"""

import asyncio
import contextlib
from collections import Counter

from leveret.broker.errors import RefusalError
from leveret.plugin import Peers, Runtime
from leveret.protocols.mqtt.codes import unavailable
from leveret.protocols.mqtt.realm import Realm, Realms
from leveret.protocols.mqtt.sessions import MqttSession, queue_name

Name = tuple[str, str]  # A virtual host, and a client id.

_ABSENT, _WANTED = -2, -1  # Below any time at which a session last had its client.


class Whereabouts:
    def __init__(self, runtime: Runtime, peers: Peers, realms: Realms) -> None:
        self._broker = runtime.broker
        self._peers = peers
        self._realms = realms
        self._wanted: Counter[Name] = Counter()  # By connections here that are being opened.
        self._granted: set[Name] = set()  # Those that it has been decided to have here.
        self._rivals: dict[Name, str] = {}  # The lowest node that has asked meanwhile.
        peers.handle("locate", tuple[str, str], self._on_locate)
        peers.handle("connected", tuple[str, str], self._on_connected)
        peers.handle("outdated", tuple[str, str, int], self._on_outdated)

    def want(self, name: Name) -> None:
        self._wanted[name] += 1

    def stop_wanting(self, name: Name) -> None:
        self._wanted[name] -= 1
        if not self._wanted[name]:
            del self._wanted[name]
            self._granted.discard(name)
            self._rivals.pop(name, None)

    async def node_of(self, realm: Realm, name: Name) -> str:
        """While it is wanted."""
        own, nodes = self._peers.name, self._peers.reachable()
        ranks = dict(
            zip(nodes, await asyncio.gather(*[self._ask(n, name) for n in nodes]), strict=True)
        )
        if name in self._rivals:
            ranks[self._rivals[name]] = max(ranks.get(self._rivals[name], _ABSENT), _WANTED)
        ranks[own] = max(self._rank(name), _WANTED)
        best = min(ranks, key=lambda node: (-ranks[node], node))
        for qos in (0, 1):
            queue = realm.vhost.queues.get(queue_name(name[1], qos))
            if queue is not None:
                best = own if queue.is_local() else queue.owner_node
        if best not in ranks:
            raise unavailable(f"the session of '{name[1]}' is on node '{best}', which is down")
        if best == own and name in self._wanted:
            self._granted.add(name)
        for node, rank in ranks.items():
            if node != best and rank > 0:
                await self._end_outdated(node, (*name, rank))
        return best

    async def is_connected(self, name: Name) -> bool:
        for node in self._peers.reachable():
            with contextlib.suppress(RefusalError):
                if await self._peers.call(node, "connected", name, bool):
                    return True
        return self._on_connected(self._peers.name, name)

    def _on_connected(self, node: str, name: Name) -> bool:
        vhost = self._broker.vhosts.get(name[0])
        return vhost is not None and self._realms.of(vhost).is_connected(name[1])

    async def _ask(self, node: str, name: Name) -> int:
        try:
            return await self._peers.call(node, "locate", name, int)
        except RefusalError:
            return _ABSENT

    async def _end_outdated(self, node: str, session: tuple[str, str, int]) -> None:
        """It was begun anew while that node was down."""
        if node == self._peers.name:
            self._on_outdated(node, session)
        else:
            await self._peers.call(node, "outdated", session, type(None))

    def _on_locate(self, node: str, name: Name) -> int:
        if name in self._wanted and node < self._rivals.get(name, self._peers.name):
            self._rivals[name] = node
        return self._rank(name)

    def _on_outdated(self, node: str, outdated: tuple[str, str, int]) -> None:
        session = self._session(outdated[:2])
        if session is not None and session.record.attached_ms == outdated[2]:
            if session.evict is not None:
                session.evict()
            if self._session(outdated[:2]) is session:
                session.end()

    def _rank(self, name: Name) -> int:
        session = self._session(name)
        if session is not None:
            return max(session.record.attached_ms, 1)
        if name in self._granted:
            return 0
        return _WANTED if name in self._wanted else _ABSENT

    def _session(self, name: Name) -> MqttSession | None:
        vhost = self._broker.vhosts.get(name[0])
        return None if vhost is None else self._realms.of(vhost).sessions.get(name[1])
