"""A connection without channels: one request at a time, and replies in the same order."""

from abc import abstractmethod
from collections.abc import Coroutine
from typing import Any, Final

from mypy_extensions import i64

from leveret.broker.broker import Broker
from leveret.broker.errors import RefusalError, as_refusal
from leveret.broker.link import Link
from leveret.broker.queue.publishing import PublishOutcome
from leveret.broker.session.session import Session
from leveret.message.message import Message
from leveret.protocols.common.connection import CLOSED, OPEN, WORK_PER_TURN, BaseConnection
from leveret.protocols.common.input_buffer import InputBuffer
from leveret.protocols.common.read_ahead import HELD_BYTES_SHARE
from leveret.protocols.common.reply_queue import ReplyQueue
from leveret.runtime.future import Future

# The kinds of frame, as they matter while a limit holds a client's publishes back.
UNKNOWN_FRAME: Final = 0  # Too little of it has arrived.
PUBLISH_FRAME: Final = 1
OVERTAKING_FRAME: Final = 2  # An ack or a ping, which need not wait for earlier publishes.
ORDERED_FRAME: Final = 3

HELD_FRAME_BYTES_MAX: Final = 256 << 10  # Nothing overtakes a larger frame.


class SerialConnection(BaseConnection):
    """The base class of the MQTT and STOMP connections."""

    def __init__(self, broker: Broker, link: Link) -> None:
        super().__init__(broker, link)
        self.replies = ReplyQueue(self.output, self._on_reply_failed)
        self._awaited: Future | None = None
        self._request: Future | None = None  # The request that is waiting, if any.
        self._held: InputBuffer | None = None  # Whole frames, from a throttled publish on.
        self._is_in_held_frame = False
        self._throttled: Future | None = None  # Done when it is worth trying to publish again.

    @abstractmethod
    def handle_next(self) -> bool:
        """Handle the next frame of `input`, or piece of a body. Return False if it is incomplete.

        To apply back-pressure, call `wait_for` and leave the frame in `input`.
        """

    @abstractmethod
    def peek_frame(self, source: InputBuffer) -> tuple[i64, i64]:
        """Return the kind of the next frame, and its size or else a size that it has at least.

        The size is taken for exact if that many bytes have arrived. Only padding may be consumed.
        """

    def is_inside_frame(self) -> bool:
        """Return whether `handle_next` has begun a frame, and must be given the rest of it."""
        return False

    def parse(self) -> bool:
        is_limited, client = self._is_limited(), self.client
        while self.state <= OPEN:
            if (
                self.work >= WORK_PER_TURN
                or self._awaited is not None
                or self._request is not None
                or self.login is not None
                or self.output.is_backed_up()
                or self.replies.is_full()
            ):
                # With no input buffered, reading goes on, so that a closed socket is noticed.
                return not self.input.ensure(1)
            if is_limited or self.client is not client:
                needs_input = self._step_under_limit()
                if needs_input is not None:
                    return needs_input
                is_limited, client = self._is_limited(), self.client
            elif not self.handle_next():
                break
        return True

    def is_waiting(self) -> bool:
        return self.state <= OPEN and (
            self._awaited is not None or self._request is not None or self._held is not None
        )

    def wait_for(self, future: Future | None) -> None:
        """Take no input until `future` is done. This replaces an earlier wait."""
        if future is not None:
            self._stop_waiting()
            self._awaited = future
            future.then(self._on_wait_over)

    def run_request(self, handler: Coroutine[Any, Any, None]) -> None:
        """Run a request that may wait, and take no input until it has ended.

        The request is cancelled if the connection ends first.
        """
        request = self.spawn(handler)
        if self.state > OPEN:
            request.cancel()
        elif request.done:
            request.result()  # This raises its refusal, if any.
        else:
            self._request = request
            request.then(self._on_request_done)

    def on_request_refused(self, refusal: RefusalError) -> None:
        """Handle the refusal of a request that had waited."""
        self.fail(refusal)

    def publish(self, session: Session, message: Message) -> PublishOutcome:
        """Publish a scanned message that `admit_publish` has allowed, and apply back-pressure."""
        session.publisher.publish(message, mandatory=False)
        outcome = session.publisher.outcome
        self.work += 1 + outcome.copies + session.client.vhost.router.take_work()
        if outcome.commit is not None:
            # Ending the turn sooner lets one batch be synced while the next is read.
            self.work += len(message.body) >> 7
        if outcome.pause is not None:
            self.wait_for(outcome.pause)
        return outcome

    def close_with(self, last_frame: bytes, after: Future | None) -> None:
        """End the connection, send a last frame and close the socket.

        The frame follows `after`, all earlier replies, and the requeueing of the client's messages.
        """
        self.end(CLOSED)
        self.replies.send(b"", None if self.client is None else self.client.close())
        if after is None or after.error is None:
            self.replies.send(last_frame, after)
        self.replies.emptied().then(self.close_link)

    def release(self) -> None:
        self.replies.release()
        self._held = None
        self._stop_waiting()
        request, self._request = self._request, None
        if request is not None:
            request.cancel()

    def _is_limited(self) -> bool:
        client = self.client
        return self._held is not None or (client is not None and client.throttles is not None)

    def _step_under_limit(self) -> bool | None:
        """Handle or hold one frame. If neither can be done, return whether input is needed."""
        client, held = self.client, self._held
        if self.is_inside_frame():
            return self._handle_from(held if self._is_in_held_frame else None)
        if client is None or client.blocking_throttle() is None:
            return self._handle_from(held)
        kind = self.peek_frame(self.input if held is None else held)[0]
        if kind == UNKNOWN_FRAME and held is not None:  # Only padding was left.
            self._held = None
            return None
        if kind != PUBLISH_FRAME:
            return True if kind == UNKNOWN_FRAME else self._handle_from(held)
        if self._throttled is None or self._throttled.done:
            self._throttled = client.wait_to_publish()
            assert self._throttled is not None
            self._throttled.then(self.wake)
        return self._read_past_publishes()

    def _read_past_publishes(self) -> bool | None:
        source, held = self.input, self._held or InputBuffer()
        kind, size = self.peek_frame(source)
        if kind == UNKNOWN_FRAME:
            return True
        if size > HELD_FRAME_BYTES_MAX:
            return False
        if not source.ensure(size):
            return True
        if kind == OVERTAKING_FRAME:
            return self._handle_from(None)
        if held.size() > HELD_BYTES_SHARE and not self.may_read_ahead(held.size()):
            return False
        self.work += 2
        held.add(source.data[source.offset : source.offset + size])
        source.offset += size
        self._held = held
        return None

    def _handle_from(self, held: InputBuffer | None) -> bool | None:
        """Call `handle_next` on the held frames, or with None on the input."""
        self._is_in_held_frame = held is not None
        if held is None:
            return None if self.handle_next() else True
        arriving, self.input = self.input, held
        try:
            self.handle_next()
        finally:
            self.input = arriving
        if not held.size():
            self._held = None
        return None

    def _on_request_done(self) -> None:
        request, self._request = self._request, None
        if request is not None:
            if request.error is not None:
                self.on_request_refused(as_refusal(request.error))
            self.wake()

    def _stop_waiting(self) -> None:
        if self._awaited is not None:
            self._awaited.remove_callback(self._on_wait_over)
            self._awaited = None

    def _on_reply_failed(self, failure: Exception) -> None:
        self.fail(as_refusal(failure))

    def _on_wait_over(self) -> None:
        self._awaited = None
        self.wake()
