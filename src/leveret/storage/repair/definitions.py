"""What a repair must know about the definitions, which storage keeps as opaque bytes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection

from leveret.storage.catalog.database import Changes
from leveret.storage.repair.report import Report


class Definitions(ABC):
    """The definitions that have survived, made consistent. The broker implements this.

    A `queue_id` is the id of a backlog, which belongs to a queue, a delayed exchange or a replica.
    """

    @abstractmethod
    def describe(self, stored: bytes) -> str:
        """Name an encoded definition for the report. Damaged bytes may raise any exception."""

    @abstractmethod
    def has_definition(self, queue_id: int) -> bool:
        """Return whether the definition that a backlog belongs to has survived."""

    @abstractmethod
    def queue_name(self, queue_id: int) -> str:
        """Return the name of a backlog's queue, or the name that it will be recovered under."""

    @abstractmethod
    def vhost_of(self, queue_id: int) -> str: ...

    @abstractmethod
    def may_keep_transient(self, queue_id: int) -> bool:
        """Return whether a backlog may have stored transient messages as durable."""

    @abstractmethod
    def inherit_vhost(self, queue_id: int, original_id: int) -> None:
        """Put a queue that is yet to be recovered in the virtual host of another."""

    @abstractmethod
    def add_recovered_queue(self, queue_id: int) -> None:
        """Define a new queue for a backlog that has lost its definition."""

    @abstractmethod
    def add_recovered_stream(self, log_id: int) -> None:
        """Define a new stream for a log that has lost its definition."""

    @abstractmethod
    def stream_ids(self) -> list[int]:
        """Return the streams whose only copy is in this directory."""

    @abstractmethod
    def mark_replicas_damaged(self, may_be_incomplete: Callable[[int], bool]) -> None:
        """Keep each replica whose backlog may be incomplete from ever counting as in sync."""

    @abstractmethod
    def queue_count(self) -> int: ...

    @abstractmethod
    def rows(self) -> Changes:
        """Return the catalog's rows for all the definitions."""


# Takes the encoded definitions, oldest first, and the report to which it adds its findings.
LoadDefinitions = Callable[[Collection[bytes], Report], Definitions]
