"""Keeps every node's copy of the retained messages the same. The latest change to a topic wins.

A change is sent to the nodes that can be reached. When a link is made, each end offers the other
all that it has.
"""

import asyncio
import contextlib
import time
from collections.abc import Iterable, Iterator
from itertools import islice

from leveret.broker.errors import RefusalError
from leveret.mqtt.realm import Realm, Realms
from leveret.mqtt.records import MessageRecord
from leveret.plugin import Peers, Runtime
from leveret.runtime.pending import Pending

_Topic = tuple[str, bytes]  # A virtual host, and a routing key.
_Changes = list[tuple[str, MessageRecord]]

_TOPICS_PER_MESSAGE = 500
_BYTES_PER_MESSAGE = 1 << 20
_IN_STEP_SECONDS = 60


class RetainedCopies:
    def __init__(self, runtime: Runtime, peers: Peers, realms: Realms) -> None:
        self._runtime = runtime
        self._peers = peers
        self._realms = realms
        self._changed: dict[_Topic, None] = {}
        self._next_round = self._last_round = Pending(True)
        self._is_sending = False
        self._offers_under_way = 0
        self._out_of_step_at = time.monotonic()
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

    def are_in_step(self) -> bool:
        if self._offers_under_way or len(self._peers.reachable()) < len(self._peers.members()):
            self._out_of_step_at = time.monotonic()
        return time.monotonic() - self._out_of_step_at > _IN_STEP_SECONDS

    def spread(self, realm: Realm, key: bytes) -> Pending:
        if not self._changed:
            self._next_round = self._last_round = Pending()
        self._changed[realm.vhost.name, key] = None
        if not self._is_sending:
            self._is_sending = True
            self._peers.spawn(self._send_rounds())
        return self._next_round

    def gather(self) -> Pending:
        gathered = Pending()
        self._peers.spawn(self._gather(gathered))
        return gathered

    async def _gather(self, gathered: Pending) -> None:
        await self._tell_all("retained.flush", None)
        gathered.resolve()

    async def _send_rounds(self) -> None:
        """A topic that changes faster than it can be sent is sent only in its latest state."""
        while self._changed:
            changed, self._changed, ended = self._changed, {}, self._next_round
            for changes in self._in_batches(changed):
                await self._tell_all("retained.changes", changes)
            ended.resolve()
        self._is_sending = False

    async def _offer_all(self, node: str) -> None:
        realms = [self._realms.of(vhost) for vhost in self._runtime.broker.vhosts.values()]
        topics = (
            (realm.vhost.name, key) for realm in realms for key in realm.tables.retained.all_keys()
        )
        try:
            with contextlib.suppress(RefusalError):
                while some := list(islice(topics, _TOPICS_PER_MESSAGE)):
                    offer = [(topic, self._stamp_of(topic)) for topic in some]
                    wanted = await self._peers.call(node, "retained.offer", offer, list[_Topic])
                    for changes in self._in_batches(wanted):
                        await self._peers.call(node, "retained.changes", changes, type(None))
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

    async def _tell_all(self, topic: str, message: object) -> None:
        await asyncio.gather(*[self._tell(n, topic, message) for n in self._peers.reachable()])

    async def _tell(self, node: str, topic: str, message: object) -> None:
        """A node that is down or starting is offered everything when it is back."""
        with contextlib.suppress(RefusalError):
            await self._peers.call(node, topic, message, type(None))

    def _on_offer(self, node: str, offer: list[tuple[_Topic, int]]) -> list[_Topic]:
        return [topic for topic, stamp in offer if stamp > self._stamp_of(topic)]

    def _on_changes(self, node: str, changes: _Changes) -> object:
        for vhost, record in changes:
            realm = self._realm(vhost)
            if realm is not None and realm.is_running():
                realm.retained.merge(record)
        return self._runtime.wait(self._runtime.broker.state.committed())

    def _stamp_of(self, topic: _Topic) -> int:
        realm = self._realm(topic[0])
        return -1 if realm is None else realm.retained.stamp_of(topic[1])

    def _realm(self, name: str) -> Realm | None:
        vhost = self._runtime.broker.vhosts.get(name)
        return None if vhost is None or vhost.deletion is not None else self._realms.of(vhost)
