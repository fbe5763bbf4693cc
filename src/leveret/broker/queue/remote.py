"""What the broker knows of the queues that live on other nodes of a cluster.

Every node has a `Queue` for every queue. One that lives elsewhere holds no message, and has a
`RemoteQueue` that carries each operation to its home.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from mypy_extensions import i64

from leveret.broker.queue.receipt import Receipt
from leveret.message.message import Message
from leveret.runtime.future import Future
from leveret.storage.entry import QueueEntry

if TYPE_CHECKING:
    from leveret.broker.queue.queue import Queue
    from leveret.broker.session.client import Client
    from leveret.broker.session.subscription import Subscription
    from leveret.broker.session.transaction import Transaction


class RemoteConsumer(ABC):
    """What a subscription is sent from another node. It lasts until all of that is settled."""

    def __init__(self) -> None:
        self.ended = False
        self.remaining: i64 = 0  # How many were still ready after the last `get`.

    @abstractmethod
    def conclude(self, entry: QueueEntry, outcome: i64) -> None: ...

    @abstractmethod
    def on_prefetch_changed(self) -> None:
        """A limit may have changed."""

    @abstractmethod
    def sync(self) -> Future:
        """Done when its home has stored what was settled so far. Fails if the link was lost."""

    @abstractmethod
    def close(self) -> Future:
        """Done when its home has taken back whatever was not settled."""


class RemoteQueue(ABC):
    """A call that needs the home's answer raises `NotYetError`, and has it when it is made again.

    While the home is out of reach, such a call is refused with 404.
    """

    @abstractmethod
    def is_reachable(self) -> bool: ...

    @abstractmethod
    def forward(self, message: Message, receipt: Receipt) -> None: ...

    @abstractmethod
    def count(self, client: Client) -> tuple[int, int]:
        """Its ready messages and its consumers. This renews its lease."""

    @abstractmethod
    def purge(self, client: Client) -> int: ...

    @abstractmethod
    def delete(self, client: Client, if_unused: bool, if_empty: bool) -> int: ...

    @abstractmethod
    def add_consumer(self, subscription: Subscription) -> None: ...

    @abstractmethod
    def remove_consumer(self, subscription: Subscription) -> Future: ...

    @abstractmethod
    def get(self, puller: Subscription) -> bool: ...

    @abstractmethod
    def update(self, work_max: i64) -> i64:
        """Pass on what has arrived to the consumers that have room. Returns the work done."""


class Peers(ABC):
    """The other nodes."""

    @abstractmethod
    def adopt(self, queue: Queue) -> None:
        """Let them reach a queue of this node, or give one of theirs its `remote`."""

    @abstractmethod
    def on_options_changed(self, queue: Queue) -> None:
        """It is new, or its policies have changed."""

    @abstractmethod
    def forget(self, queue: Queue) -> None: ...

    @abstractmethod
    def commit(self, transaction: Transaction, ended: Future) -> None:
        """Commit one that involves their queues."""

    @abstractmethod
    def recall(self, client: Client, name: str) -> int | None:
        """The count that the deletion of that queue has just answered with, if it has."""
