"""`StreamState`, what one node knows of a stream: its copy, its leader and its readers."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable

from mypy_extensions import i64

from leveret.broker.errors import not_found
from leveret.broker.held_buffers import BufferHolder
from leveret.broker.queue.backend import BaseStream
from leveret.broker.queue.consumers import Consumer
from leveret.broker.queue.queue import Queue
from leveret.broker.queue.stream_options import FILTER_BYTES_MIN, SEGMENT_BYTES_DEFAULT
from leveret.broker.stream.groups import GroupMember, Presence
from leveret.broker.stream.leader import StreamLeader
from leveret.broker.stream.start import FIRST, OFFSET, Start
from leveret.storage.errors import DamageError
from leveret.storage.stream.log import StreamLog
from leveret.storage.stream.resources import LogOptions


class Reader(BufferHolder):
    """Whoever reads a stream on this node, over any protocol."""

    def __init__(self, name: str) -> None:
        self.name = name  # That of its stored offset or its group, or else its consumer tag.

    @abstractmethod
    def next_offset(self) -> i64:
        """Return the offset of the next message that it will read."""

    @abstractmethod
    def lag(self) -> i64:
        """Return how many committed messages it has yet to read."""

    @abstractmethod
    def on_source_changed(self) -> None:
        """Go on from the same offset, since the stream has another copy or leader now."""


class StreamState(BaseStream):
    """The part of a `Stream` that its readers, its leader and the cluster use."""

    def __init__(self, queue: Queue) -> None:
        super().__init__(queue.vhost.dispatcher)
        self.queue = queue
        self.log: StreamLog | None = None  # This node's copy, if it has one.
        self.leader_node = queue.owner_node  # Empty while there is none.
        self.copy_nodes: tuple[str, ...] = (queue.owner_node,)  # The leader's too.
        self.readers: dict[Reader, None] = {}
        self.listed_reader_count: i64 = 0
        self._owns_log = False
        self._leader: StreamLeader | None = None
        self._members: dict[GroupMember, None] = {}
        self._watchers: dict[Callable[[], None], None] = {}

    @property
    def leader(self) -> StreamLeader:
        """The leader, on this node or another. Look it up for each call, since it may change."""
        if self._leader is None:
            self.queue.require_undamaged()
            raise not_found(f"{self.queue.description()} has no leader")
        return self._leader

    def has_leader(self) -> bool:
        """Return whether `leader` can be called. In a cluster, its calls may still fail."""
        return self._leader is not None

    async def seek(self, start: Start) -> int:
        """Return the offset of the first message that a reader from there must get."""
        log = self.log
        if log is not None and start.kind == FIRST:
            return log.start_offset
        if log is not None and start.kind == OFFSET and start.value <= log.committed_offset:
            return max(start.value, log.start_offset)
        return await self.leader.seek(start)  # A follower may not know the end yet.

    def join(self, member: GroupMember) -> None:
        """Put a member in its group, under this leader and those that follow."""
        self._members[member] = None
        if self._leader is not None:
            self._leader.join(member)

    def leave(self, member: GroupMember) -> None:
        if member in self._members:
            del self._members[member]
            if self._leader is not None:
                self._leader.leave(member)

    def add_presence(self) -> Presence:
        """Make a consumer count on the leader, until `remove_presence`."""
        presence = Presence()
        self.listed_reader_count += 1
        self.join(presence)
        return presence

    def remove_presence(self, presence: Presence) -> None:
        if presence in self._members:
            self.listed_reader_count -= 1
            self.leave(presence)

    def watch(self, watcher: Callable[[], None]) -> None:
        """Call `watcher` when the stream is deleted, changes its leader, or loses its copy here."""
        self._watchers[watcher] = None

    def unwatch(self, watcher: Callable[[], None]) -> None:
        self._watchers.pop(watcher, None)

    @abstractmethod
    def cancel(self, consumer: Consumer) -> None:
        """End an AMQP or STOMP consumer, and tell its client."""

    def open_own_log(self) -> None:
        """Open the only copy of a stream that is not replicated. It is dropped with the stream."""
        self.set_log(self.queue.vhost.context.store.streams.open(self.queue.id))
        self._owns_log = True

    # For the cluster

    def set_log(self, log: StreamLog | None) -> None:
        """Read from another copy, or with None from the leader. The caller drops the old one."""
        earlier, self.log, self._owns_log = self.log, log, False
        if earlier is not log:
            self.on_options_changed()
            self._move_readers()
            if earlier is not None:
                self._notify_watchers()

    def set_leader(self, leader: StreamLeader) -> None:
        """Follow a change of leader. The same object may be given again for another node."""
        self._leader = leader
        self._notify_watchers()
        for member in list(self._members):
            leader.join(member)
        if self.log is None:
            self._move_readers()

    def set_placement(self, leader_node: str, copy_nodes: tuple[str, ...]) -> None:
        self.leader_node, self.copy_nodes = leader_node, copy_nodes

    # For the `Queue`

    def message_count(self) -> i64:
        log = self.log
        if log is None or not self.queue.is_local():
            return 0
        return log.count_from(0) + log.end_offset - log.committed_offset  # Uncommitted ones too.

    def size_bytes(self) -> i64:
        log = self.log
        return log.size_bytes if log is not None and self.queue.is_local() else i64(0)

    def damage(self) -> DamageError | None:
        return None if self.log is None else self.log.damage

    def on_options_changed(self) -> None:
        if self.log is not None:
            self.configure_log(self.log)

    def configure_log(self, log: StreamLog) -> None:
        options = self.queue.options.stream
        if options is not None:
            segment_bytes = options.segment_bytes_max or SEGMENT_BYTES_DEFAULT
            filter_bytes = options.filter_bytes or FILTER_BYTES_MIN
            log.configure(
                LogOptions(options.bytes_max, options.age_ms_max, segment_bytes, filter_bytes)
            )

    def on_deleted(self) -> None:
        self._notify_watchers()

    def drop(self) -> None:
        for member in list(self._members):
            self.leave(member)
        self._watchers.clear()
        log, self._leader, self.log = self.log, None, None
        self._move_readers()
        if log is not None and self._owns_log:
            log.drop()

    def _move_readers(self) -> None:
        for reader in list(self.readers):
            reader.on_source_changed()

    def _notify_watchers(self) -> None:
        for watcher in list(self._watchers):
            if watcher in self._watchers:
                watcher()
