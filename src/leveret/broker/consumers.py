"""A queue's consumers, and the choice of the one that gets the next message."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Final, final

from mypy_extensions import i64

from leveret.message.message import Message
from leveret.storage.entry import Entry

if TYPE_CHECKING:
    from leveret.broker.queue import Queue

UNLIMITED: Final = 1 << 40


class Consumer(ABC):
    """All that a queue knows of whoever takes its messages."""

    def __init__(self, queue: Queue, priority: i64, exclusive: bool) -> None:
        self.queue = queue
        self.priority = priority
        self.exclusive = exclusive
        self.ring: Ring | None = None  # Set while it is entitled to messages.
        self.next: Consumer | None = None  # Set while it is in its ring.
        self.previous: Consumer | None = None

    @abstractmethod
    def room(self) -> i64:
        """How many messages it can take now. After answering 0, it must `resume` itself."""

    @abstractmethod
    def slack(self) -> i64:
        """How many bytes it can take without room, to save a message from being dropped."""

    @abstractmethod
    def deliver(self, entry: Entry, message: Message, redelivered: bool) -> None:
        """The entry is now the consumer's, to settle or to give back."""

    @abstractmethod
    def revoke(self) -> None:
        """The queue has been deleted or stopped, and has let go of this consumer."""

    def resume(self) -> None:
        ring = self.ring
        if ring is not None and self.next is None:
            ring.append(self)
            self.queue.mark_changed()


@final
class Ring:
    """The consumers of one priority that may have room, in the order of their turns."""

    def __init__(self, priority: i64, lower: Ring | None) -> None:
        self.priority = priority
        self.lower = lower
        self.head: Consumer | None = None
        self.members = 0

    def append(self, consumer: Consumer) -> None:
        head = self.head
        if head is None:
            self.head = consumer.next = consumer.previous = consumer
        else:
            last = head.previous
            assert last is not None
            consumer.previous, consumer.next = last, head
            last.next = head.previous = consumer

    def remove(self, consumer: Consumer) -> None:
        following, preceding = consumer.next, consumer.previous
        if following is None or preceding is None:
            return
        preceding.next, following.previous = following, preceding
        if self.head is consumer:
            self.head = None if following is consumer else following
        consumer.next = consumer.previous = None


@final
class Consumers:
    def __init__(self, single_active: bool) -> None:
        self._single_active = single_active
        self._is_place_kept = False
        self.all: dict[Consumer, None] = {}
        self._highest: Ring | None = None

    def admits(self, exclusive: bool) -> bool:
        if exclusive:
            return not self.all and not self._single_active
        return len(self.all) != 1 or not next(iter(self.all)).exclusive

    def add(self, consumer: Consumer) -> None:
        self.all[consumer] = None
        if not self._single_active or (len(self.all) == 1 and not self._is_place_kept):
            self._entitle(consumer)

    def keep_place(self) -> None:
        """None becomes the single active one until `fill_place`. There must be none yet."""
        self._is_place_kept = True

    def fill_place(self, consumer: Consumer | None) -> None:
        """With that one of its consumers, or else the oldest. Only if it is still kept."""
        if self._is_place_kept:
            self._is_place_kept = False
            if consumer is not None:
                self.all = dict.fromkeys([consumer, *self.all])
            if self.all:
                self._entitle(next(iter(self.all)))

    def remove(self, consumer: Consumer) -> None:
        del self.all[consumer]
        ring, consumer.ring = consumer.ring, None
        if ring is None:
            return
        ring.remove(consumer)
        ring.members -= 1
        if not ring.members:
            self._link(self._ring_above(ring.priority), ring.lower)
        if self._single_active and self.all:
            self._entitle(next(iter(self.all)))

    def next_with_room(self) -> Consumer | None:
        ring = self._highest
        while ring is not None:
            consumer = ring.head
            if consumer is None:
                ring = ring.lower
            elif consumer.room():
                return consumer
            else:
                ring.remove(consumer)
        return None

    def next_with_slack(self) -> Consumer | None:
        best: Consumer | None = None
        for consumer in self.all:
            is_better = best is None or consumer.priority > best.priority
            if is_better and consumer.ring is not None and consumer.slack() > 0:
                best = consumer
        return best

    def end_turn(self, consumer: Consumer) -> None:
        ring = consumer.ring
        assert ring is not None
        ring.head = consumer.next

    def room(self) -> int:
        return sum([int(consumer.room()) for consumer in self.all if consumer.ring is not None])

    def _entitle(self, consumer: Consumer) -> None:
        above = self._ring_above(consumer.priority)
        ring = self._highest if above is None else above.lower
        if ring is None or ring.priority != consumer.priority:
            ring = Ring(consumer.priority, ring)
            self._link(above, ring)
        ring.members += 1
        consumer.ring = ring
        consumer.resume()

    def _ring_above(self, priority: i64) -> Ring | None:
        above, ring = None, self._highest
        while ring is not None and ring.priority > priority:
            above, ring = ring, ring.lower
        return above

    def _link(self, above: Ring | None, ring: Ring | None) -> None:
        if above is None:
            self._highest = ring
        else:
            above.lower = ring


@final
class Waitlist:
    """Consumers that lack room for one shared reason, such as a full socket."""

    def __init__(self) -> None:
        self._waiting: dict[Consumer, None] = {}

    def add(self, consumer: Consumer) -> None:
        self._waiting[consumer] = None

    def remove(self, consumer: Consumer) -> None:
        self._waiting.pop(consumer, None)

    def release(self) -> None:
        if self._waiting:
            waiting, self._waiting = self._waiting, {}
            for consumer in waiting:
                consumer.resume()


@final
class Throttle:
    """Holds back the consumers of many sessions at once."""

    def __init__(self) -> None:
        self.is_closed = False
        self.waiting = Waitlist()

    def open(self) -> None:
        self.is_closed = False
        self.waiting.release()
