"""The subqueues in which a queue keeps the messages that it has routed, one for each target.

A further subqueue stores records of which target each of them is for. A subqueue is given to
another target only when those records are written anew, so their order does not matter.
"""

from collections import deque
from typing import Final, final

from librt.strings import BytesWriter, read_i64_be, write_i64_be
from mypy_extensions import i64

from leveret.message.message import NO_ADDRESS, Message
from leveret.message.properties import NO_PROPERTIES
from leveret.message.table import to_bytes, to_text
from leveret.runtime.future import Future
from leveret.runtime.scheduler import NEVER
from leveret.storage.entry import QueueEntry
from leveret.storage.queue.backlog import Backlog
from leveret.storage.queue.scan import read_all_blocking
from leveret.storage.queue.subqueue import Subqueue
from leveret.storage.subqueue_keys import (
    TARGET_NAMES_SUBQUEUE,
    is_target_subqueue,
    target_subqueue_key,
)

_IDLE_SUBQUEUES_KEPT: Final = 64


@final
class CopyTally:
    """What has become of the copies of a message that has several targets. It is not stored."""

    def __init__(self, copies: i64) -> None:
        self.undecided = copies
        self.is_accepted = False


@final
class TargetSubqueue:
    """The messages for one target queue, and how sending them is going."""

    def __init__(self, subqueue: Subqueue, queue_id: i64, name: str) -> None:
        self.subqueue = subqueue
        self.queue_id = queue_id
        self.name = name
        # The messages that have been sent, each with the target's answer.
        self.in_flight: deque[tuple[QueueEntry, Message, Future]] = deque()
        self.in_flight_bytes: i64 = 0
        self.answered_ms: i64 = 0  # The last answer, or the oldest send if that is later.
        self.watched: Future | None = None  # The answer that will wake the sender.
        self.is_failing = False  # The target did not accept the last message that it was sent.
        self.has_timed_out = False  # It has not answered in time for the source's deletion.
        self.tallies: dict[int, CopyTally] = {}  # By position.

    def count(self) -> i64:
        return self.subqueue.ready + len(self.in_flight)


@final
class TargetSubqueues:
    """Assigns subqueues to targets, and stores the assignment."""

    def __init__(self, backlog: Backlog) -> None:
        """Read which targets have stored messages. This blocks."""
        self._backlog = backlog
        self._names = backlog.subqueue(TARGET_NAMES_SUBQUEUE)
        self.by_id: dict[int, TargetSubqueue] = {}
        self._by_key: dict[int, TargetSubqueue] = {}
        self._next_number: i64 = 0
        self._prune_at: i64 = _IDLE_SUBQUEUES_KEPT
        read_all_blocking(self._names, self._restore)
        for subqueue in backlog.subqueues.values():
            if (
                is_target_subqueue(subqueue.key)
                and subqueue.ready
                and subqueue.key not in self._by_key
            ):
                self._add(subqueue.key, -subqueue.key, "")  # A repair has lost its name.

    def open(self, queue_id: i64, name: str) -> TargetSubqueue:
        target = self.by_id.get(queue_id)
        if target is None:
            while target_subqueue_key(self._next_number) in self._by_key:
                self._next_number += 1
            target = self._add(target_subqueue_key(self._next_number), queue_id, name)
            self._store(target)
        return target

    def has(self, target: TargetSubqueue) -> bool:
        return self.by_id.get(target.queue_id) is target

    def is_prune_due(self) -> bool:
        return len(self.by_id) >= self._prune_at

    def prune(self) -> None:
        """Forget the targets for which no message waits. Every taken message must be in flight."""
        self.by_id = {key: target for key, target in self.by_id.items() if target.count()}
        self._by_key = {target.subqueue.key: target for target in self.by_id.values()}
        self._next_number, self._prune_at = 0, 2 * len(self.by_id) + _IDLE_SUBQUEUES_KEPT
        if self._names.ready:
            self._names.purge()
        for target in self.by_id.values():
            self._store(target)

    def _add(self, key: i64, queue_id: i64, name: str) -> TargetSubqueue:
        target = TargetSubqueue(self._backlog.subqueue(key), queue_id, name)
        self.by_id[queue_id] = self._by_key[key] = target
        return target

    def _store(self, target: TargetSubqueue) -> None:
        body = BytesWriter()
        write_i64_be(body, target.subqueue.key)
        write_i64_be(body, target.queue_id)
        body.write(to_bytes(target.name))
        record = Message(NO_ADDRESS, NO_PROPERTIES, body.getvalue())
        self._names.push(record, NEVER, durable=self._backlog.durable, deliveries=0)

    def _restore(self, record: Message) -> None:
        body = record.body
        self._add(read_i64_be(body, 0), read_i64_be(body, 8), to_text(body[16:]))
