"""Replies that leave in the order of their requests, each once what it reports is durable."""

from collections import deque
from collections.abc import Callable
from typing import Final, final

from librt.strings import BytesWriter
from mypy_extensions import i64

from leveret.broker.errors import as_refusal
from leveret.protocols.common.output_buffer import OutputBuffer
from leveret.runtime.future import Future

_WAITING_BYTES_MAX: Final = 1 << 20
_BATCH_OVERHEAD: Final = 512


def _ignore(failure: Exception) -> None:
    pass


@final
class _ReplyGroup:
    """Consecutive replies that wait for the same future."""

    def __init__(self, after: Future) -> None:
        self.after = after
        self.frames = BytesWriter()


@final
class ReplyQueue:
    """Holds a reply until its future has succeeded and all earlier replies have left.

    If a future fails, its reply and all later ones are dropped, and `on_failure` is called.
    """

    def __init__(self, output: OutputBuffer, on_failure: Callable[[Exception], None]) -> None:
        self._output = output
        self._on_failure = on_failure
        self._batches: deque[_ReplyGroup] = deque()
        self._newest: _ReplyGroup | None = None
        self._older_bytes: i64 = 0
        self._emptied: Future | None = None

    def begin(self, after: Future | None) -> BytesWriter:
        """Return the writer for a reply that must follow `after` and all earlier replies."""
        newest = self._newest
        if after is not None and after.done and after.error is not None:
            raise as_refusal(after.error)
        if after is None or after.done:
            return self._output.begin() if newest is None else newest.frames
        if newest is not None:
            if newest.after is after:
                return newest.frames
            self._older_bytes += len(newest.frames) + _BATCH_OVERHEAD
        newest = self._newest = _ReplyGroup(after)
        self._batches.append(newest)
        after.then(self._send_due)
        return newest.frames

    def send(self, frames: bytes, after: Future | None) -> None:
        self.begin(after).write(frames)

    def release(self) -> None:
        """Stop reporting failures, which breaks the reference cycle with the connection."""
        self._on_failure = _ignore

    def is_full(self) -> bool:
        newest = self._newest
        return newest is not None and self._older_bytes + len(newest.frames) > _WAITING_BYTES_MAX

    def emptied(self) -> Future:
        """Return a future that is done when no reply waits."""
        if self._newest is None:
            return Future(done=True)
        if self._emptied is None:
            self._emptied = Future()
        return self._emptied

    def _send_due(self) -> None:
        while self._batches and self._batches[0].after.done:
            batch = self._batches.popleft()
            failure = batch.after.error
            if failure is not None:  # A later reply would vouch for this request too.
                self._batches.clear()
                self._newest, self._older_bytes = None, 0
                self._on_failure(failure)
                break
            self._output.send(batch.frames.getvalue())
            if batch is self._newest:
                self._newest = None
            else:
                self._older_bytes -= len(batch.frames) + _BATCH_OVERHEAD
        emptied = self._emptied
        if self._newest is None and emptied is not None:
            self._emptied = None
            emptied.resolve()
