"""Retained messages. The broker's state holds them, and a tree of their topics finds them.

In a cluster a removal is kept for a while as a message without a payload, so that a node that
missed it does not bring the old message back.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Final, final

from mypy_extensions import i64

from leveret.message.message import NO_TTL, Message
from leveret.protocols.mqtt.codes import QUOTA_EXCEEDED, MqttError
from leveret.protocols.mqtt.quota import Quota
from leveret.protocols.mqtt.records import MessageRecord
from leveret.protocols.mqtt.topics import KEY_AT
from leveret.runtime.future import Future
from leveret.runtime.scheduler import Timer

if TYPE_CHECKING:
    from leveret.protocols.mqtt.realm import Realm

NOT_RETAINED: Final = "not_retained"  # A cause of discards.

_MESSAGE_BYTES: Final = 700  # What each takes beside its own bytes.
_TIMER_BYTES: Final = 600
_LEVEL_BYTES: Final = 200
_REMOVAL_KEPT_MS: Final = 60_000
_TIE_BITS: Final = 20  # A stamp is a time, and below it some bits of its node's id.


@final
class _Level:
    def __init__(self, word: bytes, depth: i64) -> None:
        self.word = word
        self.depth = depth
        self.children: dict[bytes, _Level] = {}
        self.key = b""  # Of its message, if it has one.
        self.is_removal = False
        self.stamp = -1
        self.weight: i64 = 0
        self.expiry: Timer | None = None


@final
class Retained:
    def __init__(self, realm: Realm, quota: Quota) -> None:
        self._realm = realm
        self._scheduler = realm.vhost.context.scheduler
        self._table = realm.tables.retained
        self.quota = quota
        self._root = _Level(b"", 0)

    def restore(self) -> None:
        for _, record in self._table.rows():
            self._index(record)

    def dissolve(self) -> None:
        self.quota.release_all()
        self._root = _Level(b"", 0)

    def is_caught_up(self) -> bool:
        return self._realm.neighbours is None or self._realm.neighbours.is_caught_up()

    def require_room(self, message: Message) -> None:
        if message.file is not None:
            limit = self._realm.vhost.context.store.limits.inline_body_bytes_max
            detail = f"a retained message must fit in memory, and may have {limit} bytes"
            raise MqttError(QUOTA_EXCEEDED, detail)
        if len(message.body):
            record = self._record_of(message, "")
            words = record.key.split(b".")
            path = self._path(words)
            missing = len(words) + 1 - len(path)
            freed = i64(0) if missing else path[-1].weight
            self.quota.require(_weight_of(record) + missing * _LEVEL_BYTES - freed)

    def put(self, message: Message, client_id: str) -> Future | None:
        """An empty message removes the topic's. So does one that there is no room for.

        In a cluster, returns when the other nodes have the change.
        """
        record, neighbours = self._record_of(message, client_id), self._realm.neighbours
        is_kept = message.size() > 0 and self._admits(message)
        if neighbours is not None:
            earlier = self.stamp_of(record.key)
            tick = max(int(self._scheduler.wall_ms()), (earlier >> _TIE_BITS) + 1)
            record.stamp = tick << _TIE_BITS | self._realm.broker.id >> 1 & (1 << _TIE_BITS) - 1
            if is_kept or earlier >= 0 or self.quota.budget.has_room(0):
                self._store(record if is_kept else self._removal(record.key, record.stamp))
            return neighbours.spread_retained(self._realm, record.key)
        if is_kept:
            self._store(record)
        else:
            self._remove(record.key)
        return None

    def merge(self, record: MessageRecord) -> None:
        """A change from another node."""
        if record.stamp > self.stamp_of(record.key):
            self._store(record)

    def stamp_of(self, key: bytes) -> int:
        words = key.split(b".")
        path = self._path(words)
        return path[-1].stamp if len(path) > len(words) else -1

    def search(self, binding_key: str) -> Search:
        return Search(self._root, binding_key.encode().split(b"."))

    def get(self, key: bytes) -> MessageRecord:
        return self._table.get(key)

    def _admits(self, message: Message) -> bool:
        try:
            self.require_room(message)
        except MqttError as refusal:
            self._realm.vhost.discards.count(NOT_RETAINED)
            self._realm.broker.hint_log.warning("A message was not retained: %s.", refusal.detail)
            return False
        return True

    def _record_of(self, message: Message, client_id: str) -> MessageRecord:
        deadline_ms = (
            0 if message.ttl_ms == NO_TTL else int(self._scheduler.now_ms + message.ttl_ms)
        )
        key = message.address[KEY_AT:]
        return MessageRecord(key, message.properties, message.body, client_id, deadline_ms)

    def _removal(self, key: bytes, stamp: int) -> MessageRecord:
        return MessageRecord(key, b"", b"", "", self._scheduler.now_ms + _REMOVAL_KEPT_MS, stamp)

    def _store(self, record: MessageRecord) -> None:
        self._table.put(record.key, record)
        self._index(record)

    def _index(self, record: MessageRecord) -> None:
        level = self._root
        for word in record.key.split(b"."):
            child = level.children.get(word)
            if child is None:
                child = level.children[word] = _Level(word, level.depth + 1)
                self.quota.add(_LEVEL_BYTES)
            level = child
        self._vacate(level)
        level.key, level.weight = record.key, _weight_of(record)
        level.is_removal, level.stamp = not len(record.body), record.stamp
        self.quota.add(level.weight)
        if record.deadline_ms:
            level.expiry = Timer(self._scheduler, partial(self._expire, record.key))
            level.expiry.set(record.deadline_ms)

    def _expire(self, key: bytes) -> None:
        neighbours = self._realm.neighbours
        if not self._realm.is_running():
            return
        if neighbours is None or neighbours.are_in_step():
            self._remove(key)
        else:
            self._store(self._removal(key, self.stamp_of(key)))

    def _remove(self, key: bytes) -> None:
        words = key.split(b".")
        path = self._path(words)
        if len(path) <= len(words):
            return
        self._table.delete(key)
        level = path.pop()
        self._vacate(level)
        while path and not len(level.key) and not level.children:
            del path[-1].children[level.word]
            self.quota.add(-_LEVEL_BYTES)
            level = path.pop()

    def _vacate(self, level: _Level) -> None:
        self.quota.add(-level.weight)
        if level.expiry is not None:
            level.expiry.close()
        level.key, level.weight, level.expiry, level.stamp = b"", 0, None, -1

    def _path(self, words: list[bytes]) -> list[_Level]:
        """From the root, as far as the tree goes."""
        path = [self._root]
        for word in words:
            child = path[-1].children.get(word)
            if child is None:
                break
            path.append(child)
        return path


@final
class Search:
    """Visits only the levels that a filter can match. The tree may change between steps."""

    def __init__(self, root: _Level, words: list[bytes]) -> None:
        self._takes_rest = words[-1] == b"#"
        self._words = words[:-1] if self._takes_rest else words
        self._unvisited = [root]
        self._work: i64 = 0

    def is_over(self) -> bool:
        return not self._unvisited

    def take_work(self) -> i64:
        work, self._work = 1 + self._work, 0
        return work

    def step(self) -> bytes:
        """The key of a matching message, or nothing."""
        level = self._unvisited.pop()
        if level.depth >= len(self._words):
            if self._takes_rest:
                self._branch(level)
            return b"" if level.is_removal else level.key
        word = self._words[level.depth]
        if word == b"*":
            self._branch(level)
        elif word in level.children:
            self._unvisited.append(level.children[word])
        return b""

    def _branch(self, level: _Level) -> None:
        children = list(level.children.values())
        if not level.depth:
            children = [child for child in children if not child.word.startswith(b"$")]
        children.reverse()
        self._work += len(children) >> 4
        self._unvisited.extend(children)


def _weight_of(record: MessageRecord) -> int:
    size = 3 * len(record.key) + len(record.properties) + len(record.body) + _MESSAGE_BYTES
    return size + _TIMER_BYTES if record.deadline_ms else size
