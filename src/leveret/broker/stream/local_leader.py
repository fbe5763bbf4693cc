"""`LocalLeader`, which decides a stream's writes on the node that leads it."""

from functools import partial
from typing import Final, TypeVar

from leveret.broker.discards import PURGED
from leveret.broker.errors import RefusalError, not_found, precondition_failed
from leveret.broker.events.actor import Actor
from leveret.broker.queue.publishing import PublishOptions
from leveret.broker.queue.queue_events import emit_for_queue
from leveret.broker.stream.appending import EntryAppender
from leveret.broker.stream.groups import GroupMember, Groups
from leveret.broker.stream.leader import StreamLeader, StreamStatus, TrackingStatus
from leveret.broker.stream.seeking import offset_of, read_chunks
from leveret.broker.stream.start import Start
from leveret.broker.stream.state import StreamState
from leveret.message.table import to_bytes
from leveret.runtime.future import Future, failed
from leveret.storage.stream.chunk import Chunk
from leveret.storage.stream.log import StreamLog
from leveret.storage.stream.tracking import NAMES_MAX

_T = TypeVar("_T")

_NAME_BYTES_MAX: Final = 255

_NEW_MESSAGES = PublishOptions()


class LocalLeader(StreamLeader):
    """Leads a stream from this node's copy, until `close`.

    An answer waits for the commit of what it tells, so that no failover can take it back.
    """

    def __init__(self, stream: StreamState, log: StreamLog) -> None:
        self._stream = stream
        self._queue = stream.queue
        self._scheduler = stream.queue.scheduler
        self._log = log
        self._is_closed = False
        self.groups = Groups(self._scheduler)

    def close(self) -> None:
        self._is_closed = True
        self.groups.close()

    def append(self, publisher: str, data: bytes, at: int, count: int, has_filters: bool) -> Future:
        log, refusal = self._log, self._refusal()
        if refusal is None and self._queue.is_sealed():
            refusal = not_found(f"{self._queue.description()} is being deleted")
        if refusal is None and publisher:
            has_room = log.tracking.has_room_for_publisher(publisher)
            refusal = self._refusal_of_name("publisher", publisher, has_room=has_room)
        stored, size_before = self._queue.vhost.stored_bytes, log.size_bytes
        if refusal is None and stored.is_limited and not stored.admit(0, _NEW_MESSAGES):
            refusal = precondition_failed("the virtual host has reached its max-stored-bytes")
        if refusal is not None:
            return failed(refusal)
        entries = EntryAppender(log, publisher, has_filters)
        self._queue.counts.publish += entries.append(data, at, count)
        if stored.is_limited:
            stored.local += max(log.size_bytes - size_before, 0)
        return log.committed()  # A duplicate must wait for the commit of its original too.

    def publisher_sequence(self, name: str) -> Future[int | None]:
        return self._once_committed(self._log.publisher_id(name))

    def delete_publisher(self, name: str, actor: Actor) -> Future[bool]:
        highest = None if self._is_closed else self._log.publisher_id(name)
        if highest is not None:
            self._log.forget_publisher(name)
            self._emit("stream.publisher_deleted", actor, 0, publisher=name, sequence=highest)
        return self._once_committed(highest is not None)

    def store_offset(self, name: str, offset: int) -> Future:
        has_room = self._log.tracking.has_room_for_offset(name)
        refusal = self._refusal() or self._refusal_of_name("stored offset", name, has_room=has_room)
        if refusal is not None:
            return failed(refusal)
        self._log.store_offset(name, offset)
        return self._log.committed()

    def stored_offset(self, name: str) -> Future[int | None]:
        return self._once_committed(self._log.tracking.offsets.get(name))

    def delete_offset(self, name: str, actor: Actor) -> Future[bool]:
        offset = None if self._is_closed else self._log.tracking.offsets.get(name)
        if offset is not None:
            self._log.store_offset(name, None)
            self._emit("stream.offset_deleted", actor, 0, consumer=name, offset=offset)
        return self._once_committed(offset is not None)

    def join(self, member: GroupMember) -> None:
        self.groups.join(member)

    def leave(self, member: GroupMember) -> None:
        self.groups.leave(member)

    def seek(self, start: Start) -> Future[int]:
        refusal = self._refusal()
        if refusal is not None:
            return failed(refusal)
        return self._scheduler.spawn(offset_of(self._log, start))

    def read(self, offset: int) -> Future[tuple[list[Chunk], int, int]]:
        refusal = self._refusal()
        if refusal is not None:
            return failed(refusal)
        return self._scheduler.spawn(read_chunks(self._queue, self._log, offset))

    def status(self) -> Future[StreamStatus]:
        refusal, status = self._refusal(), Future[StreamStatus]()
        if refusal is not None:
            return failed(refusal)
        status.set_result(status_of(self._log))
        return status

    def tracking(self) -> Future[TrackingStatus]:
        tracking = self._log.tracking
        publishers = {name: mark.id for name, mark in tracking.publishers.items()}
        known = TrackingStatus(dict(tracking.offsets), publishers, self.groups.sizes())
        return self._once_committed(known)

    def truncate(self, before: int, actor: Actor) -> Future[int]:
        return self._scheduler.spawn(self._truncate(before, actor, "stream.truncated"))

    async def purge(self, actor: Actor) -> int:
        """Discard every message that has been published so far. Offsets go on counting."""
        return await self._truncate(self._log.end_offset, actor, "queue.purged")

    async def _truncate(self, before: int, actor: Actor, action: str) -> int:
        log = self._log
        await self._once_committed(None)  # Only what is committed can be discarded.
        before = max(0, min(before, log.committed_offset))
        count = int(log.count_from(0) - log.count_from(before))
        log.truncate(before)
        self._queue.discards().count(PURGED, count)
        self._emit(action, actor, count, messages_ready=count, before=before)
        return await self._once_committed(count)

    def _once_committed(self, value: _T) -> Future[_T]:
        refusal = self._refusal()
        if refusal is not None:
            return failed(refusal)
        answer, commit = Future[_T](), self._log.committed()
        commit.then(partial(self._answer, answer, value, commit))
        return answer

    def _answer(self, answer: Future[_T], value: _T, commit: Future) -> None:
        failure = self._refusal() or commit.error
        if failure is None:
            answer.set_result(value)
        else:
            answer.fail(failure)

    def _refusal(self) -> RefusalError | None:
        """Return why this leader can do nothing, if that is so."""
        queue = self._queue
        if queue.deleted:
            return not_found(f"{queue.description()} has been deleted")
        if queue.down_reason is not None:
            return not_found(f"{queue.description()} is down: {queue.down_reason}")
        if self._is_closed:
            return not_found(f"{queue.description()} has changed its leader")
        return None

    def _refusal_of_name(self, kind: str, name: str, *, has_room: bool) -> RefusalError | None:
        if not 1 <= len(to_bytes(name)) <= _NAME_BYTES_MAX:
            return precondition_failed(f"a {kind} needs a name of 1 to {_NAME_BYTES_MAX} bytes")
        if has_room:
            return None
        detail = f"{self._queue.description()} may remember {NAMES_MAX} {kind}s; delete some"
        return precondition_failed(detail).because("limit_reached", kind=kind, limit=NAMES_MAX)

    def _emit(self, action: str, actor: Actor, messages: int, **details: object) -> None:
        emit_for_queue(action, actor, self._queue, messages, details)


def status_of(log: StreamLog) -> StreamStatus:
    """Return the status of one copy."""
    is_empty = not log.count_from(0)
    return StreamStatus(
        first_offset=-1 if is_empty else log.start_offset,
        next_offset=log.committed_offset,
        first_chunk_offset=-1 if is_empty else log.start_offset,
        last_chunk_offset=log.last_chunk_offset,
        committed_chunk_offset=log.committed_chunk_offset,
        first_timestamp_ms=-1 if is_empty else log.segments[0].first_ms,
        last_timestamp_ms=-1 if is_empty else log.committed_ms,
        size_bytes=log.size_bytes,
        segments=len(log.segments),
    )
