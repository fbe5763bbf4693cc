"""A connection without channels: one request at a time, and replies in the same order."""

from abc import abstractmethod

from leveret.broker.broker import Broker
from leveret.broker.errors import as_refusal
from leveret.broker.queue.receipt import Receipt
from leveret.broker.session.session import Session
from leveret.message.message import Message
from leveret.protocols.common.connection import CLOSED, OPEN, WORK_PER_TURN, BaseConnection
from leveret.protocols.common.link import Link
from leveret.protocols.common.reply_queue import ReplyQueue
from leveret.runtime.future import Future, NotYetError


class SerialConnection(BaseConnection):
    def __init__(self, broker: Broker, link: Link) -> None:
        super().__init__(broker, link)
        self.replies = ReplyQueue(self.output, self._reply_failed)
        self._awaited: Future | None = None

    @abstractmethod
    def handle_next(self) -> bool:
        """Act on the next frame of `input`, or piece of a body. False if it has not all come.

        After `NotYetError` it is called again, so it moves `input.at` only once it has acted.
        """

    def parse(self) -> bool:
        try:
            return self._take_all()
        except NotYetError as delay:
            self.wait_for(delay.pending)
            return False

    def _take_all(self) -> bool:
        while self.state <= OPEN:
            if (
                self.work >= WORK_PER_TURN
                or self._awaited is not None
                or self.login is not None
                or self.output.is_backed_up()
                or self.replies.is_full()
            ):
                # With nothing to hold back it goes on reading, and so notices a client that leaves.
                return not self.input.ensure(1)
            if not self.handle_next():
                break
        return True

    def is_waiting(self) -> bool:
        return self._awaited is not None and self.state <= OPEN

    def wait_for(self, pending: Future | None) -> None:
        """Take no input until it is done. This replaces an earlier wait."""
        if pending is not None:
            self._stop_waiting()
            self._awaited = pending
            pending.then(self._go_on)

    def publish(self, session: Session, message: Message) -> Receipt:
        """After `admit_publish`. The message is scanned."""
        session.publisher.publish(message, False)
        receipt = session.publisher.receipt
        self.work += 1 + receipt.copies + session.client.vhost.router.take_work()
        if receipt.commit is not None:
            # Ending the turn sooner lets one batch be synced while the next is read.
            self.work += len(message.body) >> 7
        if receipt.pause is not None:
            self.wait_for(receipt.pause)
        return receipt

    def close_with(self, last_words: bytes, after: Future | None) -> None:
        """Send them after `after`, the replies that are due and the end of its client."""
        self.end(CLOSED)
        self.replies.send(b"", None if self.client is None else self.client.close())
        if after is None or after.error is None:
            self.replies.send(last_words, after)
        self.replies.emptied().then(self.close_link)

    def release(self) -> None:
        self.replies.release()
        self._stop_waiting()

    def _stop_waiting(self) -> None:
        if self._awaited is not None:
            self._awaited.remove_callback(self._go_on)
            self._awaited = None

    def _reply_failed(self, failure: Exception) -> None:
        self.fail(as_refusal(failure))

    def _go_on(self) -> None:
        self._awaited = None
        self.wake()
