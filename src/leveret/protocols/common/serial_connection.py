"""A connection without channels: one request at a time, and replies in the same order."""

from abc import abstractmethod
from collections.abc import Coroutine
from typing import Any

from leveret.broker.broker import Broker
from leveret.broker.errors import RefusalError, as_refusal
from leveret.broker.link import Link
from leveret.broker.queue.publishing import PublishOutcome
from leveret.broker.session.session import Session
from leveret.message.message import Message
from leveret.protocols.common.connection import CLOSED, OPEN, WORK_PER_TURN, BaseConnection
from leveret.protocols.common.reply_queue import ReplyQueue
from leveret.runtime.future import Future


class SerialConnection(BaseConnection):
    """The base class of the MQTT and STOMP connections."""

    def __init__(self, broker: Broker, link: Link) -> None:
        super().__init__(broker, link)
        self.replies = ReplyQueue(self.output, self._on_reply_failed)
        self._awaited: Future | None = None
        self._request: Future | None = None  # The request that is waiting, if any.

    @abstractmethod
    def handle_next(self) -> bool:
        """Handle the next frame of `input`, or piece of a body. Return False if it is incomplete.

        To apply back-pressure, call `wait_for` and leave the frame in `input`.
        """

    def parse(self) -> bool:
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
            if not self.handle_next():
                break
        return True

    def is_waiting(self) -> bool:
        return (self._awaited is not None or self._request is not None) and self.state <= OPEN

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
        request = self.broker.scheduler.spawn(handler)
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
        self._stop_waiting()
        request, self._request = self._request, None
        if request is not None:
            request.cancel()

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
