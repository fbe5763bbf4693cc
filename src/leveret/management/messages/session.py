"""A request that publishes or gets: a session that lasts as long as the request."""

import contextlib
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from functools import partial

from leveret.broker.errors import RefusalError, precondition_failed
from leveret.broker.inspection.bodies import BodyChunks
from leveret.broker.queue.queue import Queue
from leveret.broker.session.session import DeliverySink, Session
from leveret.broker.session.subscription import Subscription
from leveret.management.errors import unavailable
from leveret.management.handling.call import Call
from leveret.management.messages.outcomes import Outcome, PublishObserver
from leveret.message.message import BodyFile, Message
from leveret.storage.bodies import BodyFiles, BodyWriter
from leveret.storage.disk_space import RETRY_MS

_CHUNK_BYTES = 128 << 10


@dataclass(frozen=True)
class Delivery:
    message: Message
    redelivered: bool
    queue: Queue
    remaining: int


class _LatestDeliverySink(DeliverySink):
    """Keeps the latest delivery, and holds its file until the next."""

    def __init__(self, bodies: BodyFiles) -> None:
        self._bodies = bodies
        self.delivery: Delivery | None = None

    def deliver(self, to: Subscription, tag: int, message: Message, redelivered: bool) -> None:
        if message.file is not None:
            self._bodies.retain(message.file)
        self.delivery = Delivery(message, redelivered, to.queue, to.ready_count())

    def clear(self) -> None:
        if self.delivery is not None and self.delivery.message.file is not None:
            self._bodies.release(self.delivery.message.file)
        self.delivery = None

    def return_unroutable(self, message: Message) -> None:
        """The outcome says so too."""

    def on_consumer_cancelled(self, subscription: Subscription) -> None:
        """A request has no consumer."""

    def fail(self, refusal: RefusalError) -> None:
        """Only a consumer timeout does this, and the request has a time limit of its own."""


class RequestSession:
    def __init__(self, call: Call) -> None:
        self._call = call
        self._broker = call.broker
        self._sink = _LatestDeliverySink(call.broker.store.bodies)
        self.client = call.client()
        self._session = Session(self.client, self._sink, 1)
        self._session.publisher.options.wants_commit = True
        # If this is set, a publish asks it for the message's queues, and fills in `outcomes`.
        self.find_queues: Callable[[], list[Queue]] | None = None
        self.outcomes: list[Outcome] = []
        self.is_held = False

    async def publish(self, message: Message, body: bytes) -> bool:
        """Whether it was routed. Returns when a confirm would be sent."""
        call, store = self._call, self._broker.store
        bytes_max = self._broker.limits.body_bytes_max
        if len(body) > bytes_max:
            refusal = precondition_failed(
                f"message size {len(body)} is larger than configured max size {bytes_max}"
            )
            raise refusal.because("too_long", bytes_max=bytes_max).at("payload")
        message.scan()
        writer = None
        if len(body) > store.limits.inline_body_bytes_max:
            writer = store.bodies.create(len(body))
            message.file = writer.file
        else:
            message.body = body
        try:
            if writer is not None:
                async for at in call.pacer.iterate(range(0, len(body), _CHUNK_BYTES)):
                    await self._write(writer, body[at : at + _CHUNK_BYTES])
            await self._await_flow_control()
            call.perform(partial(self._publish, message))
        finally:
            if writer is not None:
                store.bodies.release(writer.file)
        self._session.counts.publish_confirm += 1
        outcome = self._session.publisher.outcome
        await call.wait(outcome.pause)
        await call.wait(outcome.commit)
        if outcome.refused:
            raise precondition_failed("Unable to publish message. Check queue limits.").because(
                "publish_refused"
            )
        self._session.counts.confirm += 1
        return outcome.copies > 0

    async def get(self, queue: str, *, auto_ack: bool) -> Delivery | None:
        self._sink.clear()
        await self._call.run(self._session.get_message(queue, auto_ack=auto_ack))
        return self._sink.delivery

    async def settle_all(self, outcome: int) -> None:
        await self._call.wait(self._session.settle(0, True, outcome))
        self._broker.dispatcher.run()
        await self._call.wait(self._broker.store.journal.committed())

    async def read(self, file: BodyFile, source: Queue) -> AsyncIterator[bytes]:
        """The body of the latest delivery."""
        body = BodyChunks(file, source)
        while body.has_more():
            await self._call.wait(body.read())
            if body.damage is not None:
                raise unavailable(f"a message in {source.description()} is damaged")
            yield body.chunk

    async def close(self) -> None:
        self._sink.clear()
        await self._call.wait(self.client.close())

    async def _await_flow_control(self) -> None:
        """Wait while publishers are blocked, but refuse the request during an alarm."""
        flow_control = self._broker.flow_control
        while flow_control.blocks_publishers():
            if flow_control.alarm is not None:
                raise unavailable(f"the broker is {flow_control.alarm}").because("alarm")
            await self._call.wait(flow_control.next_change())

    async def _write(self, writer: BodyWriter, chunk: bytes) -> None:
        await self._await_flow_control()
        while not self._call.perform(partial(writer.write, chunk)):
            await self._call.wait(self._broker.scheduler.sleep(RETRY_MS))
            await self._await_flow_control()

    def _publish(self, message: Message) -> None:
        publisher = self._session.publisher
        observer = PublishObserver([] if self.find_queues is None else self.find_queues())
        publisher.publish(message, True)
        due, scheduler = publisher.options.due, self._broker.scheduler
        is_delayed = due is not None and due.on_broker_clock(scheduler) > scheduler.now_ms
        self.outcomes, self.is_held = observer.outcomes(message, is_delayed), observer.is_held


@contextlib.asynccontextmanager
async def open_session(call: Call) -> AsyncIterator[RequestSession]:
    """Whatever it has not settled by the end goes back to its queue."""
    session = RequestSession(call)
    try:
        yield session
    finally:
        await session.close()
