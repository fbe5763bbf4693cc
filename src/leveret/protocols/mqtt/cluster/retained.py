"""Replicates retained messages to every node. The change with the highest stamp wins.

A change is sent to the reachable nodes, and relayed through them to the others. It is acknowledged
once a majority of the running nodes have it. When a link opens, each end sends an *offer*: the
stamps of all its topics, from which the other asks for what it lacks. Until a node has caught up
with those offers, it stamps no change that must be acknowledged. So a change gets a higher stamp
than every acknowledged one, whatever the clocks say. `stamps.py` orders all other changes.
"""

import asyncio
from collections.abc import Iterable, Iterator
from itertools import compress, islice

from leveret.broker.errors import RefusalError, ReplyCode
from leveret.plugin import Peers, Runtime
from leveret.protocols.mqtt.cluster.stamps import StampClock
from leveret.protocols.mqtt.state.records import MessageRecord
from leveret.protocols.mqtt.state.vhosts import MqttState, VhostState
from leveret.runtime.future import Future

_Topic = tuple[str, bytes]  # A virtual host, and a routing key.
_Changes = list[tuple[str, MessageRecord]]

_TOPICS_PER_MESSAGE = 500
_BYTES_PER_MESSAGE = 1 << 20
_IN_SYNC_MS = 60_000
_CLOCK_SECONDS = 10
_POLL_SECONDS = 0.05


class RetainedReplicator:
    """Sends this node's changes in rounds, and applies those of the other nodes."""

    def __init__(self, runtime: Runtime, peers: Peers, state: MqttState) -> None:
        self._runtime = runtime
        self._peers = peers
        self._state = state
        self._broker = runtime.broker
        self._changed: dict[_Topic, None] = {}
        self._next_round = self._last_round = Future(done=True)
        self._is_sending = False
        self._offers_under_way = 0
        self._scheduler = runtime.broker.scheduler
        self.clock = StampClock(peers, runtime.broker)
        self._out_of_sync_ms = self._scheduler.now_ms
        self._synced: set[str] = set()  # The nodes whose offers this node has caught up with.
        # The nodes that have had this process's first offer, and so removed what a backup revives.
        self._offered: set[str] = set()
        self._has_paused = False
        peers.handle("retained.offered", type(None), lambda node, _: self._synced.add(node))
        peers.handle("retained.clock", int, lambda _, time_ms: self.clock.observe(time_ms))
        peers.handle("retained.horizons", dict[str, int], self._on_horizons)
        peers.handle("retained.relay", tuple[list[str], _Changes], self._on_relay)
        peers.handle("retained.start", type(None), lambda node, _: self.catch_up(node))
        peers.handle("retained.offer", list[tuple[_Topic, int]], self._on_offer)
        peers.handle("retained.changes", _Changes, self._on_changes)
        peers.handle("retained.flush", type(None), lambda *_: runtime.wait(self._last_round))
        peers.spawn(self._share_clock())

    def start(self) -> None:
        """Exchange offers over the links that opened before this node could answer."""
        for node in self._peers.reachable():
            self.catch_up(node)
            self._peers.spawn(self._notify(node, "retained.start", None))

    def catch_up(self, node: str) -> None:
        self._offers_under_way += 1
        self._peers.spawn(self._offer_all(node))

    def on_node_lost(self, node: str) -> None:
        self._synced.discard(node)

    def on_pause(self) -> None:
        """Catch up after a pause, during which other nodes may skip this one despite open links."""
        if not self._has_paused:
            self._has_paused = True
            self._peers.spawn(self._start_after_pause())

    def is_caught_up(self) -> bool:
        return self._is_synced_with_all() and self._is_majority(len(self._synced))

    def is_in_sync(self) -> bool:
        has_all = not self._has_paused and self._synced.issuperset(self._peers.members())
        if self._offers_under_way or not has_all:
            self._out_of_sync_ms = self._scheduler.now_ms
        return self._scheduler.now_ms - self._out_of_sync_ms > _IN_SYNC_MS

    def replicate(self, vhost: str, key: bytes) -> Future:
        if not self._changed:
            self._next_round = self._last_round = Future()
        self._changed[vhost, key] = None
        if not self._is_sending:
            self._is_sending = True
            self._peers.spawn(self._send_rounds())
        return self._next_round

    def flush(self) -> Future:
        flushed = Future()
        self._peers.spawn(self._flush(flushed))
        return flushed

    def _is_synced_with_all(self) -> bool:
        return not self._has_paused and self._synced.issuperset(self._peers.reachable())

    def _is_majority(self, others: int) -> bool:
        """Return whether this node and that many others are a majority of the running nodes."""
        running = 1 + len(self._peers.reachable()) + len(self._peers.unreached())
        return 2 * (1 + others) > running

    async def _start_after_pause(self) -> None:
        while self._broker.pause_reason is not None:
            await asyncio.sleep(_POLL_SECONDS)
        self._synced.clear()
        self._has_paused = False
        self.start()

    async def _share_clock(self) -> None:
        while True:
            self.clock.save()
            await asyncio.sleep(_CLOCK_SECONDS)
            self._scheduler.read_clock()
            await self._notify_all(self._peers.reachable(), "retained.clock", self.clock.now_ms())

    async def _flush(self, flushed: Future) -> None:
        while not self._is_synced_with_all() or not self._offered >= {*self._peers.reachable()}:
            await asyncio.sleep(_POLL_SECONDS)
        await self._notify_all(self._peers.reachable(), "retained.flush", None)
        flushed.resolve()

    async def _send_rounds(self) -> None:
        """Send the changed topics. One that changes quickly is sent only in its latest state."""
        while self._changed:
            changed, self._changed, ended = self._changed, {}, self._next_round
            for changes in self._in_batches(changed):
                while not await self._send(changes):
                    await asyncio.sleep(_POLL_SECONDS)
            ended.resolve()
        self._is_sending = False

    async def _send(self, changes: _Changes) -> bool:
        """Send changes to all nodes. Return False unless a majority have them."""
        notified = await self._notify_all(self._peers.reachable(), "retained.changes", changes)
        if unreached := self._peers.unreached():
            await self._notify_all(notified, "retained.relay", (unreached, changes))
        return self._is_majority(len(notified))

    async def _offer_all(self, node: str) -> None:
        """Offer a node the stamps of all topics, and send it those that it asks for."""
        stores = {
            name: self._state.of(vhost).retained for name, vhost in self._broker.vhosts.items()
        }
        topics = ((name, key) for name, store in stores.items() for key in store.table.all_keys())
        horizons = {name: store.horizon for name, store in stores.items() if store.horizon >= 0}
        try:
            self._scheduler.read_clock()
            await self._notify(node, "retained.clock", self.clock.now_ms())
            while batch := list(islice(topics, _TOPICS_PER_MESSAGE)):
                offer = [(topic, self._stamp_of(topic)) for topic in batch]
                wanted = await self._peers.call(node, "retained.offer", offer, list[_Topic])
                for changes in self._in_batches(wanted):
                    await self._peers.call(node, "retained.changes", changes, type(None))
            if horizons:  # The node now has all that this one had, so it can adopt the horizons.
                await self._peers.call(node, "retained.horizons", horizons, type(None))
            await self._peers.call(node, "retained.offered", None, type(None))
            self._offered.add(node)
        except RefusalError as refusal:
            # A node that serves no MQTT will never send an offer of its own.
            if refusal.code == ReplyCode.NOT_IMPLEMENTED:
                self._synced.add(node)
            if node in self._peers.reachable():
                self._offered.add(node)
        finally:
            self._offers_under_way -= 1
            self._out_of_sync_ms = self._scheduler.now_ms

    def _in_batches(self, topics: Iterable[_Topic]) -> Iterator[_Changes]:
        changes: _Changes = []
        size = 0
        for vhost, key in topics:
            state = self._vhost_state(vhost)
            record = None if state is None else state.retained.table.find(key)
            if record is not None:
                changes.append((vhost, record))
                size += len(record.body) + len(record.properties)
            if len(changes) == _TOPICS_PER_MESSAGE or size >= _BYTES_PER_MESSAGE:
                yield changes
                changes, size = [], 0
        if changes:
            yield changes

    async def _notify_all(self, nodes: list[str], topic: str, message: object) -> list[str]:
        """Send a message to several nodes, and return those that are not down."""
        answers = await asyncio.gather(*[self._notify(node, topic, message) for node in nodes])
        return list(compress(nodes, answers))

    async def _notify(self, node: str, topic: str, message: object) -> bool:
        """Send a message, or return False if the node is down. It gets a full offer later."""
        try:
            await self._peers.call(node, topic, message, type(None))
        except RefusalError as refusal:
            # The node is starting, or serves no MQTT.
            return refusal.code == ReplyCode.NOT_IMPLEMENTED
        return True

    def _on_offer(self, node: str, offer: list[tuple[_Topic, int]]) -> list[_Topic]:
        self._scheduler.read_clock()
        return [topic for topic, stamp in offer if self._wants(topic, stamp)]

    def _wants(self, topic: _Topic, stamp: int) -> bool:
        state = self._vhost_state(topic[0])
        if state is None or stamp < 0 or not state.context.is_running():
            return False
        return state.retained.wants(topic[1], stamp)

    def _on_horizons(self, node: str, horizons: dict[str, int]) -> None:
        for vhost, horizon in horizons.items():
            state = self._vhost_state(vhost)
            if state is not None and state.context.is_running():
                state.retained.raise_horizon(horizon)

    def _on_changes(self, node: str, changes: _Changes) -> object:
        self.clock.observe_stamp(max([record.stamp for _, record in changes], default=0))
        for vhost, record in self._to_local_clock(node, changes):
            state = self._vhost_state(vhost)
            if state is not None and state.context.is_running():
                state.retained.merge(record)
        return self._runtime.wait(self._broker.plugin_state.committed())

    async def _on_relay(self, node: str, relay: tuple[list[str], _Changes]) -> None:
        await self._notify_all(relay[0], "retained.changes", self._to_local_clock(node, relay[1]))

    def _to_local_clock(self, node: str, changes: _Changes) -> _Changes:
        """Convert the deadlines in a node's changes from its clock to this node's."""
        ahead_ms = self._broker.scheduler.peer_clocks.ahead_ms(node)
        for _, record in changes:
            if record.deadline_ms:
                record.deadline_ms -= ahead_ms
        return changes

    def _stamp_of(self, topic: _Topic) -> int:
        state = self._vhost_state(topic[0])
        return -1 if state is None else state.retained.stamp_of(topic[1])

    def _vhost_state(self, name: str) -> VhostState | None:
        vhost = self._broker.vhosts.get(name)
        return None if vhost is None or vhost.deletion is not None else self._state.of(vhost)
