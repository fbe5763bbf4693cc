"""Enforces `x-max-length` and `x-max-length-bytes`, which count ready and delayed messages.

Before a message is refused or dropped, the queue expires and delivers what it can. So a limit acts
as it would if messages were not dispatched in batches.
"""

from abc import abstractmethod
from typing import Final, final

from mypy_extensions import i64, trait

from leveret.broker.queue.feature import ADMIT, HANDLED, REFUSE, Feature
from leveret.broker.queue.features.deferred_drops import DropContext
from leveret.broker.queue.options import DROP_HEAD, QueueOptions
from leveret.broker.queue.publishing import PublishOptions, PublishOutcome
from leveret.message.headers import MAXLEN
from leveret.message.message import HAS_DUE_TIME, Message
from leveret.runtime.future import Future
from leveret.runtime.scheduler import NEVER
from leveret.storage.entry import QueueEntry

NO_LIMIT: Final = 1 << 61

_DROPS_PER_PUBLISH_MAX: Final = 4096


@trait
class LimitContext(DropContext):
    """What `LengthLimit` needs of its queue."""

    @abstractmethod
    def holds_more_than(self, count: i64, size: i64) -> bool:
        """Return whether the queue holds more messages or bytes, counting all that take room."""

    @abstractmethod
    def must_trim_to(self, count: i64, size: i64) -> bool:
        """Like `holds_more_than`, but count only the messages that can be dropped."""

    @abstractmethod
    def take_to_drop(self) -> QueueEntry | None:
        """Take the message to drop next, unless it must be read first."""

    @abstractmethod
    def make_room(self, outcome: PublishOutcome | None) -> bool:
        """Expire and deliver what can be. Return whether a consumer awaits a commit."""

    @abstractmethod
    def consumer_credit(self, wanted: i64) -> i64:
        """Return how many of that many messages the consumers could take now."""

    @abstractmethod
    def delivers_next_publish(self) -> bool:
        """Return whether a consumer with credit would be given a new message at once."""

    @abstractmethod
    def dead_letter_refused(self, message: Message) -> bool:
        """Dead-letter a message that never entered the queue, or return False if it may not."""


@final
class LengthLimit(Feature):
    """Refuses new messages or drops the oldest ones, as `x-overflow` says."""

    def __init__(self, queue: LimitContext) -> None:
        self._queue = queue
        self._backlog = queue.backlog
        self._length_max: i64 = NO_LIMIT
        self.bytes_max: i64 = NO_LIMIT
        self._drops_head = True
        self._trimmed: Future | None = None
        self._consumer_credit: i64 = 0  # A lower bound, cached until the queue's next update.
        self._is_all_credit_counted = False

    @staticmethod
    def is_enabled(options: QueueOptions) -> bool:
        return options.is_limited()

    def configure(self, options: QueueOptions) -> None:
        self._length_max = _or_no_limit(options.length_max)
        self.bytes_max = _or_no_limit(options.bytes_max)
        self._drops_head = options.overflow == DROP_HEAD
        self.release_waiters()

    def admit(self, message: Message, options: PublishOptions, outcome: PublishOutcome) -> i64:
        if options.ignore_limits or not self.refuses(1, message.size(), outcome):
            return ADMIT
        if not self._queue.dead_letter_refused(message):
            return REFUSE
        outcome.refuse()
        return HANDLED

    def admit_all(self, messages: list[Message]) -> list[Message] | None:
        if self._drops_head or not messages:
            return messages
        queued = messages
        is_delayed = any(message.scan_flags & HAS_DUE_TIME for message in messages)
        if self._queue.delivers_next_publish() and not is_delayed:
            # Those that go straight to a waiting consumer take no room.
            queued = messages[self._queue.consumer_credit(len(messages)) :]
        size = sum([int(message.size()) for message in queued])
        return None if self.refuses(max(len(queued), 1), size, None) else messages

    def on_published(self, entry: QueueEntry, outcome: PublishOutcome) -> None:
        if not self.needs_trim() or self._backlog.damage is not None:
            return
        if self._queue.make_room(outcome):
            self._queue.defer_drops()
            return
        self._trim(_DROPS_PER_PUBLISH_MAX)
        if self.needs_trim():
            outcome.add_pause(self.trimmed())

    def run(self, work_max: i64) -> i64:
        self._consumer_credit, self._is_all_credit_counted = 0, False
        return self._trim(work_max if self._queue.drops_deferred_since_ms() == NEVER else i64(0))

    def stop(self) -> None:
        self.release_waiters()

    def refuses(self, count: i64, size: i64, outcome: PublishOutcome | None) -> bool:
        """Return whether that many more messages are refused, even after making room."""
        if not self.is_refusing(count, size):
            return False
        if self._queue.make_room(outcome):
            return self._refuses_after_commit(count, size)
        return self.is_refusing(count, size)

    def is_refusing(self, count: i64, size: i64) -> bool:
        """Like `refuses`, but change nothing."""
        return not self._drops_head and self._is_exceeded_by(count, size)

    def is_full_for(self, size: i64) -> bool:
        """Return whether one more message would be refused, or would push another out."""
        if not self._is_exceeded_by(1, size):
            return False
        self._queue.deliver_before_dropping(None)
        return self._is_exceeded_by(1, size)

    def needs_trim(self) -> bool:
        return self._drops_head and self._queue.must_trim_to(self._length_max, self.bytes_max)

    def trimmed(self) -> Future:
        """Return a future that is done when it is worth asking `needs_trim` again."""
        if self._trimmed is None:
            self._trimmed = Future()
        return self._trimmed

    def release_waiters(self) -> None:
        trimmed, self._trimmed = self._trimmed, None
        if trimmed is not None:
            trimmed.resolve()

    def _is_exceeded_by(self, count: i64, size: i64) -> bool:
        return self._queue.holds_more_than(self._length_max - count, self.bytes_max - size)

    def _refuses_after_commit(self, count: i64, size: i64) -> bool:
        """Like `is_refusing`, but leave out what consumers will take after the commit."""
        ready = self._backlog.ready
        if self._consumer_credit < ready and not self._is_all_credit_counted:
            self._consumer_credit = self._queue.consumer_credit(2 * ready)
            self._is_all_credit_counted = self._consumer_credit < 2 * ready
        taken = min(self._consumer_credit, ready)
        taken_bytes = int(self._backlog.ready_bytes) * int(taken) // max(int(ready), 1)
        return self.is_refusing(count - taken, size - i64(taken_bytes))

    def _trim(self, count_max: i64) -> i64:
        """Drop from the head, as far as that is in memory. Return how many were dropped."""
        queue = self._queue
        dropped: i64 = 0
        while dropped < count_max and self.needs_trim() and queue.can_dead_letter():
            entry = queue.take_to_drop()
            if entry is None:
                break
            queue.dead_letter(entry, MAXLEN)
            dropped += 1
        if not self.needs_trim():
            self.release_waiters()
        return dropped


def _or_no_limit(limit: int | None) -> i64:
    return NO_LIMIT if limit is None else min(limit, NO_LIMIT)
