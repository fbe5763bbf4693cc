"""Notices a message that comes back to its queue again and again, for the queue's diagnosis.

Classic queues keep no delivery counts, so `LoopWatch` follows a few requeued messages itself. One
that is acknowledged frees its slot and one that loops keeps it, so a loop is found in the end.
"""

from typing import Final, final

from mypy_extensions import i64

from leveret.message.headers import latest_death_count
from leveret.message.lookup import text_property
from leveret.message.message import Message
from leveret.message.properties import CORRELATION_ID, MESSAGE_ID
from leveret.storage.entry import QueueEntry

_ROUNDS_MIN: Final = 10  # Fewer are ordinary retries, or the restarts of a deployment.
_FOLLOWED_MAX: Final = 16
_REMEMBERED_MS_MIN: Final = 5_000
_REMEMBERED_MS_MAX: Final = 600_000
_EXCERPT_BYTES: Final = 40


@final
class Loop:
    """One message, and how often it has been requeued or dead-lettered."""

    def __init__(self, entry: QueueEntry, rounds: i64, until_ms: i64) -> None:
        self.subqueue_key: i64 = entry.subqueue.key
        self.position: i64 = entry.position
        self.rounds = rounds  # How often the message has come back.
        self.until_ms = until_ms  # The loop has ended if the message has not come back by then.
        self.label: str | None = None  # Its id, or else the start of its body.
        self.routing_key = ""

    def identify(self, message: Message) -> None:
        label = text_property(message.properties, MESSAGE_ID)
        label = label or text_property(message.properties, CORRELATION_ID)
        self.label = (label or message.body[:_EXCERPT_BYTES]).decode("utf-8", "replace")
        self.routing_key = message.routing_key()


@final
class LoopWatch:
    """The loops of one queue. A queue has a watch only while there is something to follow."""

    def __init__(self) -> None:
        self._requeued: list[Loop] = []
        self._dead_lettered: Loop | None = None

    def on_requeued(self, entry: QueueEntry, now_ms: i64) -> None:
        loop = self._find(entry)
        if loop is not None:
            loop.rounds += 1
            loop.until_ms = now_ms + _REMEMBERED_MS_MAX
        elif len(self._requeued) < _FOLLOWED_MAX or self._forget_one_ended(now_ms):
            rounds = max(entry.delivery_count(), i64(1))
            self._requeued.append(Loop(entry, rounds, now_ms + _REMEMBERED_MS_MAX))

    def on_redelivered(self, entry: QueueEntry, message: Message) -> None:
        """Identify a message that is about to count as looping. At a requeue it may be on disk."""
        loop = self._find(entry)
        if loop is not None and loop.label is None and loop.rounds + 1 >= _ROUNDS_MIN:
            loop.identify(message)

    def on_moved(self, old: QueueEntry, new: QueueEntry) -> None:
        loop = self._find(old)
        if loop is not None:
            loop.subqueue_key, loop.position = new.subqueue.key, new.position

    def on_removed(self, entry: QueueEntry) -> None:
        loop = self._find(entry)
        if loop is not None:
            self._requeued.remove(loop)

    def on_dead_lettered(
        self, entry: QueueEntry, message: Message, letter: Message, now_ms: i64, wall_ms: i64
    ) -> None:
        """Note that a message which has been dead-lettered before leaves as `letter`.

        Such a message returns as a new entry, so the ack that ends its loop cannot be recognised.
        The loop counts as ended once the message stays away for three times its usual interval.
        """
        rounds, first_at_ms = latest_death_count(letter)
        known = self.dead_lettered(now_ms)
        if rounds >= _ROUNDS_MIN and (known is None or rounds >= known.rounds):
            wait_ms = 3 * (int(wall_ms) - first_at_ms) // (rounds - 1)
            wait_ms = min(max(wait_ms, _REMEMBERED_MS_MIN), _REMEMBERED_MS_MAX)
            self._dead_lettered = loop = Loop(entry, rounds, now_ms + wait_ms)
            loop.identify(message)

    def requeued(self, now_ms: i64) -> Loop | None:
        """Return the message that has been requeued most often, if that makes a loop."""
        worst: Loop | None = None
        for loop in self._requeued:
            is_loop = loop.rounds >= _ROUNDS_MIN and loop.label is not None
            if is_loop and now_ms < loop.until_ms and (worst is None or loop.rounds > worst.rounds):
                worst = loop
        return worst

    def dead_lettered(self, now_ms: i64) -> Loop | None:
        """Return the message that has lately been dead-lettered most often, if that is a loop."""
        loop = self._dead_lettered
        return loop if loop is not None and now_ms < loop.until_ms else None

    def is_idle(self, now_ms: i64) -> bool:
        return len(self._requeued) == 0 and self.dead_lettered(now_ms) is None

    def _find(self, entry: QueueEntry) -> Loop | None:
        for loop in self._requeued:
            if loop.position == entry.position and loop.subqueue_key == entry.subqueue.key:
                return loop
        return None

    def _forget_one_ended(self, now_ms: i64) -> bool:
        for loop in self._requeued:
            if loop.until_ms <= now_ms:
                self._requeued.remove(loop)
                return True
        return False
