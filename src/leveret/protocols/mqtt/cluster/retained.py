"""Keeps every node's copy of the retained messages the same. The latest change to a topic wins.

A change is sent to the nodes that can be reached, and through them to those that cannot. It is
acknowledged once most of the running nodes have it. When a link is made, each end offers the other
all that it has, and stamps no change that is to be acknowledged until it has taken that in. So a
change gets a higher stamp than all that were acknowledged before, whatever the clocks say.
"""

import asyncio
import time
from collections.abc import Iterable, Iterator
from itertools import compress, islice

from leveret.broker.errors import RefusalError, ReplyCode
from leveret.plugin import Peers, Runtime
from leveret.protocols.mqtt.realm import Realm, Realms
from leveret.protocols.mqtt.records import MessageRecord
from leveret.runtime.future import Future

_Topic = tuple[str, bytes]  # A virtual host, and a routing key.
_Changes = list[tuple[str, MessageRecord]]

_TOPICS_PER_MESSAGE = 500
_BYTES_PER_MESSAGE = 1 << 20
_IN_STEP_SECONDS = 60
_POLL_SECONDS = 0.05


class RetainedCopies:
    def __init__(self, runtime: Runtime, peers: Peers, realms: Realms) -> None:
        self._runtime = runtime
        self._peers = peers
        self._realms = realms
        self._changed: dict[_Topic, None] = {}
        self._next_round = self._last_round = Future(True)
        self._is_sending = False
        self._offers_under_way = 0
        self._out_of_step_at = time.monotonic()
        self._heard: set[str] = set()  # The nodes whose offers it has taken in.
        self._has_paused = False
        peers.handle("retained.offered", type(None), lambda node, _: self._heard.add(node))
        peers.handle("retained.relay", tuple[list[str], _Changes], self._on_relay)
        peers.handle("retained.start", type(None), lambda node, _: self.catch_up(node))
        peers.handle("retained.offer", list[tuple[_Topic, int]], self._on_offer)
        peers.handle("retained.changes", _Changes, self._on_changes)
        peers.handle("retained.flush", type(None), lambda *_: runtime.wait(self._last_round))

    def start(self) -> None:
        """The links were made before this node could answer."""
        for node in self._peers.reachable():
            self.catch_up(node)
            self._peers.spawn(self._tell(node, "retained.start", None))

    def catch_up(self, node: str) -> None:
        self._offers_under_way += 1
        self._peers.spawn(self._offer_all(node))

    def lose(self, node: str) -> None:
        self._heard.discard(node)

    def note_pause(self) -> None:
        """The others may leave it out meanwhile, although its links stay open."""
        if not self._has_paused:
            self._has_paused = True
            self._peers.spawn(self._start_after_pause())

    def is_caught_up(self) -> bool:
        return self._has_heard_all() and self._is_majority(len(self._heard))

    def are_in_step(self) -> bool:
        if self._offers_under_way or len(self._peers.reachable()) < len(self._peers.members()):
            self._out_of_step_at = time.monotonic()
        return time.monotonic() - self._out_of_step_at > _IN_STEP_SECONDS

    def spread(self, realm: Realm, key: bytes) -> Future:
        if not self._changed:
            self._next_round = self._last_round = Future()
        self._changed[realm.vhost.name, key] = None
        if not self._is_sending:
            self._is_sending = True
            self._peers.spawn(self._send_rounds())
        return self._next_round

    def gather(self) -> Future:
        gathered = Future()
        self._peers.spawn(self._gather(gathered))
        return gathered

    def _has_heard_all(self) -> bool:
        return not self._has_paused and self._heard.issuperset(self._peers.reachable())

    def _is_majority(self, others: int) -> bool:
        """With this node."""
        running = 1 + len(self._peers.reachable()) + len(self._peers.unreached())
        return 2 * (1 + others) > running

    async def _start_after_pause(self) -> None:
        while self._runtime.broker.pause_reason is not None:
            await asyncio.sleep(_POLL_SECONDS)
        self._heard.clear()
        self._has_paused = False
        self.start()

    async def _gather(self, gathered: Future) -> None:
        while not self._has_heard_all():
            await asyncio.sleep(_POLL_SECONDS)
        await self._tell_all(self._peers.reachable(), "retained.flush", None)
        gathered.resolve()

    async def _send_rounds(self) -> None:
        """A topic that changes faster than it can be sent is sent only in its latest state."""
        while self._changed:
            changed, self._changed, ended = self._changed, {}, self._next_round
            for changes in self._in_batches(changed):
                while not await self._send(changes):
                    await asyncio.sleep(_POLL_SECONDS)
            ended.resolve()
        self._is_sending = False

    async def _send(self, changes: _Changes) -> bool:
        """False if too few nodes have them."""
        told = await self._tell_all(self._peers.reachable(), "retained.changes", changes)
        if unreached := self._peers.unreached():
            await self._tell_all(told, "retained.relay", (unreached, changes))
        return self._is_majority(len(told))

    async def _offer_all(self, node: str) -> None:
        realms = [self._realms.of(vhost) for vhost in self._runtime.broker.vhosts.values()]
        topics = (
            (realm.vhost.name, key) for realm in realms for key in realm.tables.retained.all_keys()
        )
        try:
            while some := list(islice(topics, _TOPICS_PER_MESSAGE)):
                offer = [(topic, self._stamp_of(topic)) for topic in some]
                wanted = await self._peers.call(node, "retained.offer", offer, list[_Topic])
                for changes in self._in_batches(wanted):
                    await self._peers.call(node, "retained.changes", changes, type(None))
            await self._peers.call(node, "retained.offered", None, type(None))
        except RefusalError as refusal:
            if (
                refusal.code == ReplyCode.NOT_IMPLEMENTED
            ):  # Then it may never offer anything itself.
                self._heard.add(node)
        finally:
            self._offers_under_way -= 1
            self._out_of_step_at = time.monotonic()

    def _in_batches(self, topics: Iterable[_Topic]) -> Iterator[_Changes]:
        changes: _Changes = []
        size = 0
        for vhost, key in topics:
            realm = self._realm(vhost)
            record = None if realm is None else realm.tables.retained.find(key)
            if record is not None:
                changes.append((vhost, record))
                size += len(record.body) + len(record.properties)
            if len(changes) == _TOPICS_PER_MESSAGE or size >= _BYTES_PER_MESSAGE:
                yield changes
                changes, size = [], 0
        if changes:
            yield changes

    async def _tell_all(self, nodes: list[str], topic: str, message: object) -> list[str]:
        """Returns those that are not down."""
        answers = await asyncio.gather(*[self._tell(node, topic, message) for node in nodes])
        return list(compress(nodes, answers))

    async def _tell(self, node: str, topic: str, message: object) -> bool:
        """A node that is down or starting is offered everything when it is back."""
        try:
            await self._peers.call(node, topic, message, type(None))
        except RefusalError as refusal:
            return refusal.code == ReplyCode.NOT_IMPLEMENTED  # It may serve no MQTT at all.
        return True

    def _on_offer(self, node: str, offer: list[tuple[_Topic, int]]) -> list[_Topic]:
        return [topic for topic, stamp in offer if stamp > self._stamp_of(topic)]

    def _on_changes(self, node: str, changes: _Changes) -> object:
        for vhost, record in self._on_own_clock(node, changes):
            realm = self._realm(vhost)
            if realm is not None and realm.is_running():
                realm.retained.merge(record)
        return self._runtime.wait(self._runtime.broker.plugin_state.committed())

    async def _on_relay(self, node: str, relay: tuple[list[str], _Changes]) -> None:
        await self._tell_all(relay[0], "retained.changes", self._on_own_clock(node, relay[1]))

    def _on_own_clock(self, node: str, changes: _Changes) -> _Changes:
        """Convert the deadlines that came from that node."""
        ahead_ms = self._runtime.broker.scheduler.peer_clocks.ahead_ms(node)
        for _, record in changes:
            if record.deadline_ms:
                record.deadline_ms -= ahead_ms
        return changes

    def _stamp_of(self, topic: _Topic) -> int:
        realm = self._realm(topic[0])
        return -1 if realm is None else realm.retained.stamp_of(topic[1])

    def _realm(self, name: str) -> Realm | None:
        vhost = self._runtime.broker.vhosts.get(name)
        return None if vhost is None or vhost.deletion is not None else self._realms.of(vhost)
