"""What the broker asks of the other nodes of a cluster."""

from abc import ABC, abstractmethod

from leveret.broker.queue.queue import Queue
from leveret.broker.session.transaction import Transaction
from leveret.runtime.future import Future


class Peers(ABC):  # SHIM
    """The other nodes."""

    @abstractmethod
    def adopt(self, queue: Queue) -> None:
        """Let them reach a queue of this node, or give one of theirs a remote backend."""

    @abstractmethod
    def on_options_changed(self, queue: Queue) -> None: ...

    @abstractmethod
    def forget(self, queue: Queue) -> None: ...

    @abstractmethod
    def commit(self, transaction: Transaction, ended: Future) -> None:
        """Commit a transaction that involves their queues."""
