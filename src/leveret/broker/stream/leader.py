"""What any node may ask of the node that leads a stream.

On that node the calls go to a `LocalLeader`. In a cluster, the others send them over a link. A
future fails with a `RefusalError` if the leader refuses, is lost, or cannot be reached.
"""

from abc import ABC, abstractmethod

from msgspec import Struct

from leveret.broker.events.actor import Actor
from leveret.broker.stream.groups import GroupMember
from leveret.broker.stream.start import Start
from leveret.runtime.future import Future
from leveret.storage.stream.chunk import Chunk


class StreamStatus(Struct, frozen=True):
    """What a stream holds. An offset or a time that an empty stream lacks is -1."""

    first_offset: int
    next_offset: int  # One above the last committed offset, and 0 in a new stream.
    first_chunk_offset: int
    last_chunk_offset: int
    committed_chunk_offset: int
    first_timestamp_ms: int  # That of the oldest segment, whose first messages may have gone.
    last_timestamp_ms: int
    size_bytes: int
    segments: int

    def messages(self) -> int:
        return self.next_offset - self.first_offset if self.first_offset >= 0 else 0

    def lag_after(self, stored_offset: int) -> int:
        """Return how many of the stream's messages follow a stored offset."""
        return max(0, min(self.next_offset - stored_offset - 1, self.messages()))


class TrackingStatus(Struct, frozen=True):
    """A stream's stored offsets, named publishers and groups, as its leader reports them."""

    offsets: dict[str, int]  # The last offset that each consumer has processed.
    publishers: dict[str, int]  # The highest publishing id of each.
    groups: dict[str, int]  # How many members each single-active-consumer group has.


class StreamLeader(ABC):
    """Decides a stream's writes, stored offsets and groups. Calls take effect in their order."""

    # Publishing

    @abstractmethod
    def append(self, publisher: str, data: bytes, at: int, count: int, has_filters: bool) -> Future:
        """Append entries, and return their commit. The caller has checked that they are whole.

        From `at`, `data` has `count` times what a Publish frame of the stream protocol has: a
        64-bit publishing id, with `has_filters` a filter value, and an entry. With a `publisher`
        name, an entry is dropped unless its id is above that name's highest.
        """

    @abstractmethod
    def publisher_sequence(self, name: str) -> Future[int | None]:
        """Return a publisher's highest id, once that is committed. None is an unknown name."""

    @abstractmethod
    def delete_publisher(self, name: str, actor: Actor) -> Future[bool]:
        """Forget a publisher's highest id. Return whether there was one."""

    # Stored offsets

    @abstractmethod
    def store_offset(self, name: str, offset: int) -> Future:
        """Store the last offset that a consumer has processed. -1 is before the first."""

    @abstractmethod
    def stored_offset(self, name: str) -> Future[int | None]: ...

    @abstractmethod
    def delete_offset(self, name: str, actor: Actor) -> Future[bool]:
        """Forget a stored offset. Return whether there was one."""

    # Groups

    @abstractmethod
    def join(self, member: GroupMember) -> None:
        """Add a member to its group. Protocols call `Stream.join`, which outlasts a leader."""

    @abstractmethod
    def leave(self, member: GroupMember) -> None: ...

    # Reading, for a node that has no copy

    @abstractmethod
    def seek(self, start: Start) -> Future[int]:
        """Return the offset of the first message that a reader from there must get."""

    @abstractmethod
    def read(self, offset: int) -> Future[tuple[list[Chunk], int, int]]:
        """Return some committed chunks from the one that holds an offset, and both ends of the log.

        The ends are the first offset and the next one. If nothing is committed at that offset, this
        waits for a few seconds at most, and may return no chunk. The caller releases each `file`.
        """

    # Managing

    @abstractmethod
    def status(self) -> Future[StreamStatus]: ...

    @abstractmethod
    def tracking(self) -> Future[TrackingStatus]: ...

    @abstractmethod
    def truncate(self, before: int, actor: Actor) -> Future[int]:
        """Discard the messages before an offset, and return how many those were."""
