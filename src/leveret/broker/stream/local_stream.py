"""`LocalStream`, the backend of a stream on the node that leads it."""

from collections.abc import Callable
from typing import final

from mypy_extensions import i64

from leveret.broker.events.actor import Actor
from leveret.broker.queue.backend import QueueBackend, Removed
from leveret.broker.queue.consumers import Consumer
from leveret.broker.queue.lifecycle import RUNNING
from leveret.broker.queue.publishing import TARGET_DOWN, TARGET_FULL, PublishOptions, PublishOutcome
from leveret.broker.stream.appending import MessageAppender
from leveret.broker.stream.local_leader import LocalLeader
from leveret.broker.stream.state import StreamState
from leveret.message.message import Message
from leveret.runtime.future import Future


@final
class LocalStream(QueueBackend):
    """Appends to the stream's local copy. Consumers are served by the `Stream`."""

    def __init__(self, stream: StreamState) -> None:
        super().__init__(stream.queue.vhost.dispatcher)
        assert stream.log is not None
        self._stream = stream
        self._queue = stream.queue
        self._log = stream.log
        self._stored_bytes = stream.queue.vhost.stored_bytes
        self._appender = MessageAppender(stream.log)
        self.leader = LocalLeader(stream, stream.log)
        # In a cluster: has every node report its consumers, so that their count is up to date.
        self.gather_readers: Callable[[], Future] | None = None

    def start(self) -> None:
        """Take over as the queue's backend and the stream's leader."""
        self._queue.switch_backend(self, self._queue.backlog)
        self._stream.set_leader(self.leader)

    def close(self) -> None:
        self.leader.close()

    def publish(
        self, message: Message, options: PublishOptions, outcome: PublishOutcome
    ) -> str | None:
        if self._queue.state is not RUNNING and self._refuses(options):
            return TARGET_DOWN
        if self._stored_bytes.is_limited and not self._stored_bytes.admit(message.size(), options):
            return TARGET_FULL
        self._appender.append(message)
        self._queue.counts.publish += 1
        if options.wants_commit:
            outcome.add_commit(self._log.committed())
        if self._log.replicator is not None and self._log.replicator.is_behind:
            outcome.add_pause(self._log.committed())
        return None

    def would_refuse(self, size: i64, *, is_move: bool = False) -> bool:
        return not is_move and not self._stored_bytes.has_room_for(size)

    def may_refuse(self) -> bool:
        return self._stored_bytes.is_limited

    def has_room_for(self, messages: list[Message]) -> bool:
        return self._stored_bytes.admit_all(messages)

    def _refuses(self, options: PublishOptions) -> bool:
        return self._queue.is_sealed() and not options.ignore_limits

    async def subscribe(self, consumer: Consumer) -> Consumer | None:
        return await self._stream.subscribe(consumer)

    def unsubscribe(self, consumer: Consumer) -> Future | None:
        return self._stream.unsubscribe(consumer)

    async def get(self, consumer: Consumer) -> bool | None:
        return await self._queue.get(consumer)  # Which refuses it.

    async def count(self) -> tuple[int, int] | None:
        queue = self._queue
        if not await self._still_leads_after_gathering():
            return None
        if queue.down_reason is not None:
            queue.require_undamaged()
        if queue.pending_delete is not None:
            await queue.pending_delete.wait()
            return None
        return queue.ready(), queue.consumer_count()

    async def purge(self, actor: Actor) -> Removed | None:
        count = await self.leader.purge(actor)
        self._log.damage = self._queue.backlog.damage = None  # What was damaged has gone.
        return count, None

    async def delete(
        self, actor: Actor, *, if_unused: bool, if_empty: bool, seal: bool
    ) -> Removed | None:
        queue = self._queue
        if if_unused and not await self._still_leads_after_gathering():
            return None
        if queue.pending_delete is not None:
            await queue.pending_delete.wait()
            return None
        return queue.ready(), queue.vhost.delete_queue(
            queue, actor, if_unused=if_unused, if_empty=if_empty, seal=seal
        )

    async def _still_leads_after_gathering(self) -> bool:
        if self.gather_readers is None:
            return True
        await self.gather_readers().wait()
        return self._queue.backend is self and not self._queue.deleted

    def remote_reader_count(self) -> i64:
        return max(len(self.leader.groups.present) - self._stream.listed_reader_count, 0)

    def update(self, work_max: i64) -> i64:
        return 0
