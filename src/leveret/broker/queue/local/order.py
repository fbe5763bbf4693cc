"""Chooses which of a queue's subqueues a message joins, and which is served next."""

from abc import ABC, abstractmethod
from typing import final

from mypy_extensions import i64

from leveret.message.message import Message
from leveret.storage.queue.backlog import Backlog
from leveret.storage.queue.subqueue import Subqueue
from leveret.storage.subqueue_keys import FIRST_DUE_RETRY_SUBQUEUE, is_due_retry


class SubqueueOrder(ABC):
    """Spreads a queue's ready messages over subqueues, and orders those."""

    @abstractmethod
    def subqueue_for(self, message: Message) -> Subqueue: ...

    @abstractmethod
    def next_subqueue(self) -> Subqueue:
        """Return the subqueue to deliver from. Some message must be ready."""

    def subqueue_for_due_retry(self, message: Message) -> Subqueue:
        return self.subqueue_for(message)

    def first_due_retries(self) -> Subqueue | None:
        """Return the first subqueue of due retries that has a message ready."""
        return None

    def subqueue_to_trim(self) -> Subqueue:
        return self.next_subqueue()

    def on_returned(self, key: i64) -> None:
        """Note that a message is back in the subqueue with that key."""
        return


def serving_order(subqueue: Subqueue) -> int:
    """Return a sort key that puts higher priorities first, and within one the due retries."""
    if is_due_retry(subqueue.key):
        return -2 * (subqueue.key - FIRST_DUE_RETRY_SUBQUEUE) - 1
    return -2 * subqueue.key


@final
class PriorityOrder(SubqueueOrder):
    """Gives each priority a subqueue on first use, and a second one for its due retries."""

    def __init__(self, backlog: Backlog, priority_max: i64) -> None:
        self._backlog = backlog
        self._priority_max = priority_max
        self._highest_first: list[Subqueue] = []
        self._due_retries: list[Subqueue] = []
        self._sort()

    def subqueue_for(self, message: Message) -> Subqueue:
        return self._subqueue(min(message.priority, self._priority_max))

    def subqueue_for_due_retry(self, message: Message) -> Subqueue:
        return self._subqueue(FIRST_DUE_RETRY_SUBQUEUE + min(message.priority, self._priority_max))

    def next_subqueue(self) -> Subqueue:
        subqueue = _first_with_ready(self._highest_first)
        assert subqueue is not None
        return subqueue

    def first_due_retries(self) -> Subqueue | None:
        return _first_with_ready(self._due_retries)

    def _subqueue(self, key: i64) -> Subqueue:
        subqueue = self._backlog.subqueues.get(key)
        if subqueue is None:
            subqueue = self._backlog.subqueue(key)
            self._sort()
        return subqueue

    def _sort(self) -> None:
        subqueues = [
            subqueue for subqueue in self._backlog.subqueues.values() if subqueue.is_deliverable
        ]
        self._highest_first = sorted(subqueues, key=serving_order)
        self._due_retries = [
            subqueue for subqueue in self._highest_first if is_due_retry(subqueue.key)
        ]


def _first_with_ready(subqueues: list[Subqueue]) -> Subqueue | None:
    for subqueue in subqueues:
        if subqueue.ready:
            return subqueue
    return None
