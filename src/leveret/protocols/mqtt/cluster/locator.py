"""Finds the one node that has a session.

That is the owner node of the session's queues, or the leader of its replicated QoS 1 queue. If it
has no queue, all nodes are asked, and the one to which the client connected last wins. If two nodes
would create the same session at once, the one with the lower name wins.
"""

import asyncio
import contextlib
from collections import Counter

from leveret.broker.errors import RefusalError, ReplyCode
from leveret.broker.queue.queue import Queue
from leveret.plugin import Peers
from leveret.protocols.mqtt.codec.codes import unavailable
from leveret.protocols.mqtt.codec.topics import queue_name
from leveret.protocols.mqtt.state.session import MqttSession
from leveret.protocols.mqtt.state.vhosts import MqttState

SessionKey = tuple[str, str]  # A virtual host, and a client id.

# These ranks are lower than any session's, which is the time of its last CONNECT.
_ABSENT, _CLAIMED = -2, -1
_LEADER_SECONDS = 8  # How long a connection waits for a failover. CONNECT may take 10 s in all.
_POLL_SECONDS_MIN = 0.02
_POLL_SECONDS_MAX = 0.5


class SessionLocator:
    """Asks the other nodes where a session is, and answers their questions."""

    def __init__(self, peers: Peers, state: MqttState) -> None:
        self._broker = state.broker
        self._peers = peers
        self._state = state
        # Claims by connections that are being opened on this node.
        self._claims: Counter[SessionKey] = Counter()
        self._granted: set[SessionKey] = set()  # The claimed sessions that this node has won.
        # The lowest-named other node that has asked during a claim.
        self._rivals: dict[SessionKey, str] = {}
        peers.handle("locate", tuple[str, str], self._on_locate)
        peers.handle("leads", tuple[str, str], self._on_leads)
        peers.handle("connected", tuple[str, str], self._on_connected)
        peers.handle("outdated", tuple[str, str, int], self._on_outdated)

    def claim(self, key: SessionKey) -> None:
        self._claims[key] += 1

    def release(self, key: SessionKey) -> None:
        self._claims[key] -= 1
        if not self._claims[key]:
            del self._claims[key]
            self._granted.discard(key)
            self._rivals.pop(key, None)

    async def node_of(self, key: SessionKey) -> str:
        """Return the node for a session that this node has claimed, and end outdated copies."""
        try:
            async with asyncio.timeout(_LEADER_SECONDS):
                await self._wait_for_leader(key)
        except TimeoutError:
            raise unavailable(f"the session of '{key[1]}' has no leader within reach") from None
        own, nodes = self._peers.name, self._peers.reachable()
        answers = await asyncio.gather(*[self._ask(node, key) for node in nodes])
        ranks = dict(zip(nodes, answers, strict=True))
        if key in self._rivals:
            ranks[self._rivals[key]] = max(ranks.get(self._rivals[key], _ABSENT), _CLAIMED)
        ranks[own] = max(self._rank(key), _CLAIMED)
        best = min(ranks, key=lambda node: (-ranks[node], node))
        for qos in (0, 1):
            queue = self._queue(key, qos)
            if queue is not None:
                best = own if queue.is_local() else queue.owner_node
        if best not in ranks:
            raise unavailable(f"the session of '{key[1]}' is on node '{best}', which is down")
        if best == own and key in self._claims:
            self._granted.add(key)
        for node, rank in ranks.items():
            if node != best and rank > 0:
                await self._end_outdated(node, (*key, rank))
        return best

    async def is_connected_elsewhere(self, key: SessionKey) -> bool:
        for node in self._peers.reachable():
            with contextlib.suppress(RefusalError):
                if await self._peers.call(node, "connected", key, bool):
                    return True
        return False

    async def _wait_for_leader(self, key: SessionKey) -> None:
        """Wait until a reachable node serves the session's queue, if that is replicated."""
        pause = _POLL_SECONDS_MIN
        while (queue := self._queue(key, 1)) is not None and queue.is_replicated:
            if queue.is_local() or await self._is_leader(queue.owner_node, key):
                return
            await asyncio.sleep(pause)
            pause = min(1.5 * pause, _POLL_SECONDS_MAX)  # Thousands of clients may be waiting.

    async def _is_leader(self, node: str, key: SessionKey) -> bool:
        try:
            return await self._peers.call(node, "leads", key, bool)
        except RefusalError as refusal:
            is_unknown = refusal.code == ReplyCode.NOT_IMPLEMENTED
            return is_unknown and self._broker.scheduler.peer_clocks.is_outdated(node)

    def _on_leads(self, node: str, key: SessionKey) -> bool:
        queue = self._queue(key, 1)
        return queue is not None and queue.is_local()

    def _queue(self, key: SessionKey, qos: int) -> Queue | None:
        vhost = self._broker.vhosts.get(key[0])
        return None if vhost is None else vhost.queues.get(queue_name(key[1], qos))

    def _on_connected(self, node: str, key: SessionKey) -> bool:
        state = self._state.find(key[0])
        return state is not None and state.sessions.is_connected(key[1])

    async def _ask(self, node: str, key: SessionKey) -> int:
        try:
            return await self._peers.call(node, "locate", key, int)
        except RefusalError:
            return _ABSENT

    async def _end_outdated(self, node: str, session: tuple[str, str, int]) -> None:
        """End a session that was created again elsewhere while its node was down."""
        if node == self._peers.name:
            self._on_outdated(node, session)
        else:
            await self._peers.call(node, "outdated", session, type(None))

    def _on_locate(self, node: str, key: SessionKey) -> int:
        if key in self._claims and node < self._rivals.get(key, self._peers.name):
            self._rivals[key] = node
        return self._rank(key)

    def _on_outdated(self, node: str, outdated: tuple[str, str, int]) -> None:
        vhost_name, client_id, attached_ms = outdated
        state, session = self._state.find(vhost_name), self._session((vhost_name, client_id))
        # Only its queue says where a replicated session is, and the sender's view may be older.
        if state is None or session is None or session.home is not None:
            return
        if session.record.attached_ms == attached_ms:
            if session.disconnect is not None:
                session.disconnect()
            if state.sessions.get(client_id) is session:
                state.sessions.end(session)

    def _rank(self, key: SessionKey) -> int:
        """Return the strength of this node's hold on a session. The highest rank wins."""
        session = self._session(key)
        if session is not None:
            return max(session.record.attached_ms, 1)
        if key in self._granted:
            return 0
        return _CLAIMED if key in self._claims else _ABSENT

    def _session(self, key: SessionKey) -> MqttSession | None:
        state = self._state.find(key[0])
        return None if state is None else state.sessions.get(key[1])
