"""`ChunkReader`, which reads a stream's committed chunks in order, wherever they are."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Final

from mypy_extensions import i64

from leveret.broker.errors import RefusalError, ReplyCode
from leveret.broker.stream.state import Reader, StreamState
from leveret.runtime.future import Future, do_nothing
from leveret.storage.stream.chunk import Chunk
from leveret.storage.stream.chunk_filter import ChunkFilter
from leveret.storage.stream.reader import LogReader

_RETRY_MS: Final = 250


class ChunkReader(Reader):
    """Reads chunks from this node's copy, or else from the leader. It is listed until `close`.

    When `next` has returned None, `on_ready` is called once there may be more, or an `error`. That
    call must only schedule work.
    """

    def __init__(
        self,
        stream: StreamState,
        offset: i64,
        on_ready: Callable[[], None],
        chunk_filter: ChunkFilter | None = None,
        name: str = "",
        *,
        is_listed: bool = True,
    ) -> None:
        """Begin at an offset from `StreamState.seek`. The first chunk may start before it.

        Only one that `is_listed` counts as a consumer.
        """
        super().__init__(name)
        self.stream = stream
        self._offset = offset  # Unless `_local` is set, which then knows better.
        self._on_ready = on_ready
        self._chunk_filter = chunk_filter
        self.held_chunks = stream.queue.vhost.context.held_chunks
        self._local: LogReader | None = None
        self._refusal: RefusalError | None = None
        # The rest is for a node that has no copy.
        self._fetched: deque[Chunk] = deque()
        self.fetched_bytes: i64 = 0
        self._lent: Chunk | None = None  # The last one that `next` has returned.
        self._fetching: Future | None = None
        self._leader_start: i64 = 0
        self._leader_end: i64 = -1  # Until the leader has told.
        self._presence = stream.add_presence() if is_listed else None
        stream.readers[self] = None

    def next(self) -> Chunk | None:
        """Return the next chunk. Its `file` lasts until the end of the turn, unless retained."""
        local = self._open_local()
        return self._next_fetched() if local is None else local.next()

    def peek(self) -> Chunk | None:
        """Return the next chunk, and stay at it until `advance`."""
        local = self._open_local()
        return self._peek_fetched() if local is None else local.peek()

    def advance(self) -> None:
        if self._local is not None:
            self._local.advance()
        else:
            self._next_fetched()

    def next_wire(self, bytes_max: i64) -> Chunk | None:
        """Like `next`, but merge small chunks of this node's copy, up to that size."""
        local = self._open_local()
        return self._next_fetched() if local is None else local.next_wire(bytes_max)

    def error(self) -> Exception | None:
        """Return why nothing more can be read, such as damage."""
        log = self.stream.log
        if self._local is None or log is None:
            return self._refusal
        # A cluster replaces a damaged copy, and has the reader go on from another.
        return None if len(log.replica_state) else self._local.error

    def next_offset(self) -> i64:
        return self._offset if self._local is None else self._local.offset

    def start_offset(self) -> i64:
        """Return the first offset that the stream still has, as far as this node knows."""
        log = self.stream.log
        return self._leader_start if log is None else log.start_offset

    def end_offset(self) -> i64:
        """Return the offset after the last committed one, or -1 if that is not known yet."""
        log = self.stream.log
        return self._leader_end if log is None else log.committed_offset

    def lag(self) -> i64:
        return max(self.end_offset() - max(self.next_offset(), self.start_offset()), i64(0))

    def move_to(self, offset: i64) -> None:
        """Free all that was read ahead. The next read is from that offset."""
        local, self._local, self._offset = self._local, None, offset
        if local is not None:
            local.close()
        fetching, self._fetching = self._fetching, None
        if fetching is not None:
            fetching.cancel()
        self._lend(None)
        self.release_buffer()
        self.held_chunks.forget(self)

    def release_buffer(self) -> None:
        """Drop the chunks that were fetched ahead. They are fetched again when they are wanted."""
        self.fetched_bytes = 0
        while self._fetched:
            self._release_file(self._fetched.pop())

    def close(self) -> None:
        self.move_to(self.next_offset())
        self._on_ready = do_nothing
        self.stream.readers.pop(self, None)
        if self._presence is not None:
            self.stream.remove_presence(self._presence)

    def on_source_changed(self) -> None:
        self.move_to(self.next_offset())
        self._refusal = None
        self._on_ready()

    def _open_local(self) -> LogReader | None:
        if self._local is None and self.stream.log is not None:
            self._local = LogReader(
                self.stream.log,
                self._on_ready,
                offset=self._offset,
                chunk_filter=self._chunk_filter,
            )
        return self._local

    def _peek_fetched(self) -> Chunk | None:
        if self._fetched:
            return self._fetched[0]
        self._next_fetched()
        return None

    def _next_fetched(self) -> Chunk | None:
        chunk = self._fetched.popleft() if self._fetched else None
        self._lend(chunk)
        if chunk is not None:
            self._offset = chunk.end_offset
            self.fetched_bytes -= chunk.size
        is_idle = self._fetching is None or self._fetching.done
        if not self._fetched and is_idle and self._refusal is None and self.stream.has_leader():
            self._fetching = self.stream.queue.scheduler.spawn(self._fetch())
        return chunk

    async def _fetch(self) -> None:
        scheduler = self.stream.queue.scheduler
        read = self.stream.leader.read(self._offset)
        is_wanted = False
        try:
            await read.wait()
            is_wanted = True
        finally:
            if not is_wanted:
                read.then(partial(self._discard, read))
        failure = read.error
        if failure is None:
            chunks, self._leader_start, self._leader_end = read.result()
            self._fetched.extend(chunks)
            self.fetched_bytes += sum([chunk.size for chunk in chunks])
            self.held_chunks.hold(self, [], self.fetched_bytes)  # It may have no credit by now.
        elif isinstance(failure, RefusalError) and failure.code is ReplyCode.PRECONDITION_FAILED:
            self._refusal = failure
        else:
            await scheduler.sleep(_RETRY_MS)
        scheduler.call_soon(self._on_ready)

    def _discard(self, read: Future[tuple[list[Chunk], int, int]]) -> None:
        if read.error is None:
            for chunk in read.result()[0]:
                self._release_file(chunk)

    def _lend(self, chunk: Chunk | None) -> None:
        lent, self._lent = self._lent, chunk
        if lent is not None:
            self._release_file(lent)

    def _release_file(self, chunk: Chunk) -> None:
        if chunk.file is not None:
            self.stream.queue.vhost.context.bodies.release(chunk.file)
