"""A publisher that a client has declared: it appends to a stream, and confirms each commit."""

from collections import deque
from collections.abc import Callable
from struct import pack
from typing import Final, final

from librt.strings import BytesWriter, write_u32_be
from mypy_extensions import i64, u8, u32

from leveret.broker.errors import RefusalError
from leveret.broker.limits import Budget
from leveret.broker.session.client import Client
from leveret.broker.session.session import Session
from leveret.broker.stream.state import StreamState
from leveret.protocols.common.output_buffer import OutputBuffer
from leveret.protocols.stream.codec import keys
from leveret.protocols.stream.codec.codes import Code, code_of
from leveret.protocols.stream.codec.fields import frame
from leveret.protocols.stream.codec.published import ID_BYTES, PublishedEntries
from leveret.runtime.future import Future, do_nothing, failed

_CONFIRM_START: Final = frame(keys.PUBLISH_CONFIRM)[4:]
_CONFIRM_HEADER_BYTES: Final = 9
# An unconfirmed entry counts as this much more than its size, which limits their number too.
_ENTRY_WEIGHT: Final = 128


def publish_error(publisher_id: int, ids: bytes, code: Code) -> bytes:
    """Return the PublishError for some publishing ids, as they were on the wire."""
    suffix = pack(">H", code)
    errors = [ids[at : at + ID_BYTES] + suffix for at in range(0, len(ids), ID_BYTES)]
    return frame(keys.PUBLISH_ERROR, pack(">BI", publisher_id, len(errors)) + b"".join(errors))


@final
class _Unconfirmed:
    """The entries that wait for one commit, and that one frame will confirm."""

    def __init__(self, commit: Future) -> None:
        self.commit = commit
        self.ids = BytesWriter()
        self.messages: i64 = 0
        self.weight: i64 = 0


@final
class StreamPublisher:
    """Appends a publisher's entries, and confirms them in order. Its counters count entries."""

    def __init__(
        self,
        publisher_id: i64,
        reference: str,
        stream: StreamState,
        *,
        session: Session,
        output: OutputBuffer,
        window: Budget,
        frame_bytes_max: i64,
        on_lost: Callable[[], None],
    ) -> None:
        """`window` is what the connection may have unconfirmed.

        `on_lost` is called if it is unknown whether an append has been stored.
        """
        self.id = publisher_id
        self.reference = reference  # The name by which the stream drops duplicates, or empty.
        self.stream = stream
        self.published: i64 = 0
        self.confirmed: i64 = 0
        self.errored: i64 = 0
        self._session = session
        self._output = output
        self._window = window
        # The ids of one frame must also fit in a PublishError, which adds a code to each.
        self._id_bytes_max: i64 = (frame_bytes_max - 4 - _CONFIRM_HEADER_BYTES) // 10 * ID_BYTES
        self._on_lost = on_lost
        self._unconfirmed: deque[_Unconfirmed] = deque()
        self._newest: _Unconfirmed | None = None

    def publish(self, entries: PublishedEntries, data: bytes, at: i64, has_filters: bool) -> None:
        """Append the entries that have been scanned from `at`, and refuse any that are bad."""
        ids, count = entries.ids.getvalue(), entries.accepted
        self.published += len(ids) // ID_BYTES
        if count * ID_BYTES < len(ids):
            self._refuse(ids[count * ID_BYTES :], Code.PRECONDITION_FAILED)
            ids = ids[: count * ID_BYTES]
        if not count:
            return
        if not self.stream.queue.is_local():  # The leader is sent `data`, which has other frames.
            data, at = data[at : at + entries.size_bytes], 0
        try:
            commit = self.stream.leader.append(self.reference, data, at, count, has_filters)
        except RefusalError as refusal:
            commit = failed(refusal)
        client = self._session.client
        if client.throttles is not None:
            commit = _paced(commit, client, entries)
        waiting = self._newest
        if (
            waiting is None
            or waiting.commit is not commit
            or len(waiting.ids) + len(ids) > self._id_bytes_max
        ):
            waiting = self._newest = _Unconfirmed(commit)
            self._unconfirmed.append(waiting)
        is_new = not waiting.messages
        weight = entries.size_bytes + count * _ENTRY_WEIGHT
        waiting.ids.write(ids)
        waiting.messages += entries.accepted_messages
        waiting.weight += weight
        self._window.used += weight
        self._count_publishes(entries.accepted_messages)
        if is_new:
            commit.then(self._confirm_due)

    def first_commit(self) -> Future | None:
        """Return what the oldest unconfirmed entry waits for."""
        return self._unconfirmed[0].commit if self._unconfirmed else None

    def last_commit(self) -> Future | None:
        """Return what the latest unconfirmed entry waits for."""
        return None if self._newest is None else self._newest.commit

    def close(self) -> None:
        """Give up the confirms that are outstanding, since another publisher may take this id."""
        self._on_lost = do_nothing
        while self._unconfirmed:
            self._take_oldest()

    def _count_publishes(self, messages: i64) -> None:
        counts = self._session.counts
        counts.publish += messages
        counts.publish_confirm += messages
        counts.routed += messages
        self._session.unconfirmed += messages

    def _take_oldest(self) -> _Unconfirmed:
        oldest = self._unconfirmed.popleft()
        if oldest is self._newest:
            self._newest = None
        self._window.used -= oldest.weight
        self._session.unconfirmed -= oldest.messages
        return oldest

    def _confirm_due(self) -> None:
        while self._unconfirmed and self._unconfirmed[0].commit.done:
            due = self._take_oldest()
            error = due.commit.error
            if error is None:
                self._confirm(due.ids.getvalue())
                self._session.counts.confirm += due.messages
            elif code_of(error) == Code.PRECONDITION_FAILED:
                self._refuse(due.ids.getvalue(), Code.PRECONDITION_FAILED)
            else:  # A later entry must not be stored, or the stream would drop this one's resend.
                self._on_lost()

    def _confirm(self, ids: bytes) -> None:
        count: i64 = len(ids) // ID_BYTES
        self.confirmed += count
        out = self._output.begin()
        write_u32_be(out, u32(_CONFIRM_HEADER_BYTES + len(ids)))
        out.write(_CONFIRM_START)
        out.append(u8(self.id))
        write_u32_be(out, u32(count))
        out.write(ids)

    def _refuse(self, ids: bytes, code: Code) -> None:
        self._session.publisher.protocol_counts.count_error(code.name)
        self.errored += len(ids) // ID_BYTES
        self._output.send(publish_error(self.id, ids, code))


def _paced(commit: Future, client: Client, entries: PublishedEntries) -> Future:
    """Count a frame against the client's limits. A batch past them is confirmed late."""
    client.count_publishes(entries.accepted_messages, entries.size_bytes)
    if entries.accepted_messages == 1 or commit.error is not None:
        return commit
    turn = client.wait_to_publish()
    return commit if turn is None else commit.join(turn)
