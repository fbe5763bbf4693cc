"""Retained messages, stored in the plugin state and indexed by a tree of topic levels.

In a cluster a removal or an expiry leaves a tombstone, a record without a payload, until every node
has had it for a while. That keeps a node that missed the removal from bringing the message back.
After that the *horizon* does: the highest stamp of a dropped tombstone. A node has seen every
change up to its horizon, so if it lacks a message that is no newer, that message has been removed.
"""

from __future__ import annotations

from functools import partial
from typing import Final, final

from mypy_extensions import i64

from leveret.message.message import NO_TTL, Message
from leveret.protocols.mqtt.codec.codes import QUOTA_EXCEEDED, MqttError
from leveret.protocols.mqtt.codec.topics import KEY_AT
from leveret.protocols.mqtt.state.context import StateContext
from leveret.protocols.mqtt.state.quota import Quota
from leveret.protocols.mqtt.state.records import MessageRecord
from leveret.runtime.future import Future
from leveret.runtime.scheduler import Timer

NOT_RETAINED: Final = "not_retained"  # A reason in the count of discarded messages.

_MESSAGE_BYTES: Final = 700  # The memory that a message takes besides its own bytes.
_TIMER_BYTES: Final = 600
_LEVEL_BYTES: Final = 200
_TOMBSTONE_MS: Final = 60_000
_HORIZON_KEY: Final = b"horizon"


@final
class _Level:
    """A node of the topic tree."""

    def __init__(self, word: bytes, depth: i64) -> None:
        self.word = word
        self.depth = depth
        self.children: dict[bytes, _Level] = {}
        self.key = b""  # The routing key of this level's message, if it has one.
        self.is_tombstone = False
        self.stamp = -1
        self.memory_bytes: i64 = 0
        self.expiry: Timer | None = None


@final
class RetainedStore:
    """The retained messages of one virtual host."""

    def __init__(self, context: StateContext, quota: Quota) -> None:
        self._context = context
        self._discards, self._log = context.vhost.discards, context.broker.hint_log
        self._coordinator = context.coordinator
        self._scheduler = context.scheduler
        self.table = context.tables.retained
        self._body_bytes_max = context.broker.inline_body_bytes_max
        self.quota = quota
        self._root = _Level(b"", 0)
        stored_horizon = context.tables.order.find(_HORIZON_KEY)
        self.horizon = -1 if stored_horizon is None else stored_horizon

    def restore(self) -> None:
        for _, record in self.table.rows():
            self._index(record)

    def close(self) -> None:
        self.quota.release_all()
        self._root = _Level(b"", 0)

    def require_room(self, message: Message) -> None:
        if message.file is not None:
            detail = (
                f"a retained message must fit in memory, and may have {self._body_bytes_max} bytes"
            )
            raise MqttError(QUOTA_EXCEEDED, detail)
        if len(message.body):
            key, expires = message.address[KEY_AT:], message.ttl_ms != NO_TTL
            words = key.split(b".")
            path = self._path(words)
            missing = len(words) + 1 - len(path)
            freed = i64(0) if missing else path[-1].memory_bytes
            needed = _memory_bytes(key, message.properties, message.body, expires=expires)
            self.quota.require(needed + missing * _LEVEL_BYTES - freed)

    def put(self, message: Message, client_id: str) -> Future | None:
        """Replace a topic's retained message, and return the replication of that change, if any.

        A message that is empty, or that there is no room for, only removes the earlier one.
        """
        key = message.address[KEY_AT:]
        previous = self.stamp_of(key)
        stamp = self._coordinator.next_stamp(max(previous, self.horizon))
        if message.size() > 0 and self._admits(message):
            due_ms = 0 if message.ttl_ms == NO_TTL else int(self._scheduler.now_ms + message.ttl_ms)
            self._store(
                MessageRecord(key, message.properties, message.body, client_id, due_ms, stamp)
            )
        elif not stamp:  # No other node has a copy, so no tombstone is needed.
            self._remove(key)
        elif previous >= 0 or self.quota.budget.has_room(0):
            self._store_tombstone(key, stamp)
        return self._coordinator.replicate_retained(self._context.vhost.name, key)

    def merge(self, record: MessageRecord) -> None:
        """Apply a change from another node, unless this node has a later one."""
        if record.stamp > self.stamp_of(record.key):
            self._store(record)

    def wants(self, key: bytes, stamp: int) -> bool:
        """Return whether another node's version of a topic is newer than this node's.

        If it is one that has been removed since, send all nodes a tombstone for it.
        """
        own = self.stamp_of(key)
        if own < 0 and stamp <= self.horizon:
            self._store_tombstone(key, stamp + 1)
            self._coordinator.replicate_retained(self._context.vhost.name, key)
            return False
        return stamp > own

    def raise_horizon(self, stamp: int) -> None:
        if stamp > self.horizon:
            self.horizon = stamp
            self._context.tables.order.put(_HORIZON_KEY, stamp)

    def stamp_of(self, key: bytes) -> int:
        """Return the stamp of a topic's message or tombstone, or -1 if it has neither."""
        words = key.split(b".")
        path = self._path(words)
        return path[-1].stamp if len(path) > len(words) else -1

    def search(self, binding_key: str) -> RetainedSearch:
        return RetainedSearch(self._root, binding_key.encode().split(b"."))

    def _admits(self, message: Message) -> bool:
        try:
            self.require_room(message)
        except MqttError as refusal:
            self._discards.count(NOT_RETAINED)
            self._log.warning("A message was not retained: %s.", refusal.detail)
            return False
        return True

    def _store_tombstone(self, key: bytes, stamp: int) -> None:
        deadline_ms = self._scheduler.now_ms + _TOMBSTONE_MS
        self._store(MessageRecord(key, b"", b"", "", deadline_ms, stamp))

    def _store(self, record: MessageRecord) -> None:
        self.table.put(record.key, record)
        self._index(record)

    def _index(self, record: MessageRecord) -> None:
        level = self._root
        for word in record.key.split(b"."):
            child = level.children.get(word)
            if child is None:
                child = level.children[word] = _Level(word, level.depth + 1)
                self.quota.add(_LEVEL_BYTES)
            level = child
        self._clear(level)
        level.key, expires = record.key, record.deadline_ms != 0
        level.memory_bytes = _memory_bytes(
            record.key, record.properties, record.body, expires=expires
        )
        level.is_tombstone, level.stamp = not len(record.body), record.stamp
        self.quota.add(level.memory_bytes)
        if expires:
            level.expiry = Timer(self._scheduler, partial(self._expire, record.key))
            level.expiry.set(record.deadline_ms)

    def _expire(self, key: bytes) -> None:
        if not self._context.is_running():
            return
        level = self._path(key.split(b"."))[-1]
        if not self._coordinator.is_clustered():
            self._remove(key)
        elif level.is_tombstone and self._coordinator.can_drop_tombstones():
            self.raise_horizon(level.stamp)
            self._remove(key)
        else:
            self._store_tombstone(key, level.stamp)

    def _remove(self, key: bytes) -> None:
        words = key.split(b".")
        path = self._path(words)
        if len(path) <= len(words):
            return
        self.table.delete(key)
        level = path.pop()
        self._clear(level)
        while path and not len(level.key) and not level.children:
            del path[-1].children[level.word]
            self.quota.add(-_LEVEL_BYTES)
            level = path.pop()

    def _clear(self, level: _Level) -> None:
        self.quota.add(-level.memory_bytes)
        if level.expiry is not None:
            level.expiry.close()
        level.key, level.memory_bytes, level.expiry, level.stamp = b"", 0, None, -1

    def _path(self, words: list[bytes]) -> list[_Level]:
        """Return the levels from the root towards a topic, as far as they exist."""
        path = [self._root]
        for word in words:
            child = path[-1].children.get(word)
            if child is None:
                break
            path.append(child)
        return path


@final
class RetainedSearch:
    """A walk over the levels that a topic filter can match. The tree may change between steps."""

    def __init__(self, root: _Level, words: list[bytes]) -> None:
        self._is_multi_level = words[-1] == b"#"
        self._words = words[:-1] if self._is_multi_level else words
        self._unvisited = [root]
        self._work: i64 = 0

    def is_over(self) -> bool:
        return not self._unvisited

    def take_work(self) -> i64:
        work, self._work = 1 + self._work, 0
        return work

    def step(self) -> bytes:
        """Visit one level. Return the key of its message if that matches, or else nothing."""
        level = self._unvisited.pop()
        if level.depth >= len(self._words):
            if self._is_multi_level:
                self._visit_children(level)
            return b"" if level.is_tombstone else level.key
        word = self._words[level.depth]
        if word == b"*":
            self._visit_children(level)
        elif word in level.children:
            self._unvisited.append(level.children[word])
        return b""

    def _visit_children(self, level: _Level) -> None:
        children = list(level.children.values())
        if not level.depth:
            children = [child for child in children if not child.word.startswith(b"$")]
        children.reverse()
        self._work += len(children) >> 4
        self._unvisited.extend(children)


def _memory_bytes(key: bytes, properties: bytes, body: bytes, *, expires: bool) -> int:
    size = 3 * len(key) + len(properties) + len(body) + _MESSAGE_BYTES
    return size + _TIMER_BYTES if expires else size
