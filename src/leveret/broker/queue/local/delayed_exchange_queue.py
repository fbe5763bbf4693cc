"""The backend of the hidden queue in which a delayed exchange keeps its messages.

Every message is delayed there. None becomes ready: when it is due, the exchange routes it.
"""

from typing import final

from mypy_extensions import i64

from leveret.broker.binding import BindingSource
from leveret.broker.errors import RefusalError
from leveret.broker.queue.due_times import delay_of, with_negated_delay
from leveret.broker.queue.local.local_queue import LocalQueue, local_queue
from leveret.broker.queue.moves.due_message_mover import DueMessageMover
from leveret.broker.queue.publishing import TARGET_DOWN, TARGET_FULL, PublishOptions, PublishOutcome
from leveret.broker.queue.queue import Queue
from leveret.message.message import Message
from leveret.storage.entry import QueueEntry
from leveret.storage.queue.backlog import Backlog
from leveret.storage.subqueue_keys import RETRY_SUBQUEUE


@final
class DelayedExchangeQueue(LocalQueue):
    """A local queue that holds each message for its `x-delay`, and then routes it."""

    def __init__(self, queue: Queue, backlog: Backlog, exchange: BindingSource) -> None:
        super().__init__(queue, backlog)
        self._exchange = exchange

    def publish(
        self, message: Message, options: PublishOptions, outcome: PublishOutcome
    ) -> str | None:
        if self.is_sealed_for(options):
            return TARGET_DOWN
        if self.stored_bytes.is_limited and not self.stored_bytes.admit(message.size(), options):
            return TARGET_FULL
        delays, delay_ms, due = self.open_delays(), delay_of(message), options.due
        message, due_ms = with_negated_delay(message, delay_ms), self.scheduler.now_ms + delay_ms
        if options.is_move:
            # The subqueue of retries marks it as a move, so it is not dropped as a duplicate later.
            if due is not None:
                due_ms = max(due_ms, due.on_broker_clock(self.scheduler))
            entry = delays.add_retry(message, due_ms, 0)
        else:
            entry = delays.add(message, due, due_ms)
        self.finish_publish(entry, options, outcome)
        return None

    def release_due(self, entry: QueueEntry, message: Message) -> i64:
        self.open_mover().send_due(message, is_move=entry.subqueue.key == RETRY_SUBQUEUE)
        self.remove(entry)
        return 1 + self.vhost.take_routing_work()

    def flag_release_as_redelivered(self, entry: QueueEntry, message: Message) -> None:
        try:
            targets = self.vhost.route(self._exchange.name, message)
        except RefusalError:
            return
        for target in targets or []:
            local = local_queue(target)
            if local is not None:
                local.flag_next_as_redelivered(message)

    def open_mover(self) -> DueMessageMover:
        mover = self.mover
        if isinstance(mover, DueMessageMover):
            return mover
        return self.add_feature(DueMessageMover(self, self._exchange))

    def is_in_use(self) -> bool:
        return len(self._exchange.bindings) > 0
