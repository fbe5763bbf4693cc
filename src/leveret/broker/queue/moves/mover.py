"""Takes a dead letter or a due message from its queue to the queues that it is routed to.

Each message goes one of four ways, and is never lost on any of them:

- Straight into its target, in the journal batch that removes it here, if both queues are on this
  node only.
- Through the `RetryingSender` otherwise, or if earlier messages still wait there for that target.
- Into the `Outbox`, to be routed again later, if it has no route and the queue is at-least-once.
- Into the parking queue, if it has nowhere to go. With `x-park: false` it counts as discarded.
"""

from typing import ClassVar

from mypy_extensions import i64

from leveret.broker.discards import NOT_PARKED, QUEUE_DELETED, REFUSED
from leveret.broker.errors import RefusalError
from leveret.broker.queue.feature import Feature
from leveret.broker.queue.moves.context import MoveContext, is_at_least_once, must_wait_for_room
from leveret.broker.queue.moves.outbox import Outbox
from leveret.broker.queue.moves.retrying_sender import RetryingSender, UndeliverableHandler
from leveret.broker.queue.parking import PARKED_AT_LEAST_ONCE, PARKED_QUEUE
from leveret.broker.queue.publishing import (
    CYCLE,
    EXCHANGE_MISSING,
    EXCHANGE_REFUSED,
    NO_ROUTE,
    TARGET_FULL,
    PublishOptions,
    PublishOutcome,
)
from leveret.broker.queue.queue import Queue
from leveret.message.headers import DELIVERY_LIMIT, last_death, queues_in_cycle
from leveret.message.message import Message
from leveret.message.table import Fields, encode_value
from leveret.storage.queue.backlog import Backlog
from leveret.storage.subqueue_keys import OUTBOX_SUBQUEUE, TARGET_NAMES_SUBQUEUE, is_target_subqueue


def has_stored_moves(backlog: Backlog) -> bool:
    """Return whether a queue that starts needs a `Mover`, to resume its unfinished moves."""
    return _has_stored_outbox(backlog) or _has_stored_targets(backlog)


def _has_stored_outbox(backlog: Backlog) -> bool:
    outbox = backlog.subqueues.get(OUTBOX_SUBQUEUE)
    return outbox is not None and outbox.ready > 0


def _has_stored_targets(backlog: Backlog) -> bool:
    keys = backlog.subqueues
    return TARGET_NAMES_SUBQUEUE in keys or any(is_target_subqueue(key) for key in keys)


class Mover(Feature, UndeliverableHandler):
    """Routes one queue's outgoing messages, and holds those that cannot leave yet."""

    IS_ON_DEMAND: ClassVar[bool] = True

    def __init__(self, source: MoveContext) -> None:
        self.source = source
        self.vhost = source.vhost
        self._log = source.broker.dead_letter_log
        self.move_options = PublishOptions(is_move=True)
        self.outcome = PublishOutcome()  # Never read, as a move within a batch awaits no commit.
        self._outbox: Outbox | None = None
        self._sender: RetryingSender | None = None
        if _has_stored_outbox(source.backlog):
            self._open_outbox()
        if _has_stored_targets(source.backlog):
            self.open_sender()

    def count(self) -> i64:
        outbox, sender = self._outbox, self._sender
        count = i64(0) if outbox is None else outbox.subqueue.ready
        return count + (i64(0) if sender is None else sender.count)

    def size(self) -> i64:
        outbox, sender = self._outbox, self._sender
        size = i64(0) if outbox is None else outbox.subqueue.ready_bytes
        return size + (i64(0) if sender is None else sender.size)

    def is_stuck(self) -> bool:
        outbox, sender = self._outbox, self._sender
        if sender is not None and sender.is_stuck():
            return True
        return outbox is not None and outbox.is_stuck

    def send_dead_letter(self, dead_letter: Message) -> None:
        outbox = self._outbox
        is_behind_others = outbox is not None and outbox.subqueue.ready > 0
        if is_behind_others or self._route_or_park(dead_letter) is not None:
            self.send_later(dead_letter)

    def send_later(self, dead_letter: Message) -> None:
        """Store a dead letter in the outbox, from where the next update routes it."""
        self._open_outbox().add(dead_letter)

    def park(self, message: Message, reason: str) -> None:
        """Move a message to the parking queue, or count it as discarded if the queue opts out."""
        if not self.source.options.parks:
            self.source.count_discard(DELIVERY_LIMIT if reason == DELIVERY_LIMIT else NOT_PARKED)
            return
        parking_queue = self.vhost.parking_queue()
        labelled = self.vhost.parking.label(message, reason, self.parking_headers(reason))
        labelled.persistent = message.persistent or self.source.persists(message)
        self._log.warning(
            "%s from %r had nowhere to go (%s), and was parked in %r.",
            self.describe_message(),
            self.source.description(),
            reason,
            PARKED_QUEUE,
        )
        self.outcome.reset(1)
        if (
            parking_queue is None
            or self.needs_sender(parking_queue)
            or parking_queue.try_publish(labelled, self.move_options, self.outcome) is not None
        ):
            self.open_sender().add_for_parking(labelled)

    def parking_headers(self, reason: str) -> Fields:
        """Return the headers that a parked message gets besides its reason and time."""
        is_kept = self.source.options.dead_letters_at_least_once
        return {PARKED_AT_LEAST_ONCE: encode_value(True)} if is_kept else {}

    def describe_message(self) -> str:
        return "A dead letter"

    def needs_sender(self, target: Queue) -> bool:
        """Return whether a message must wait in this queue, instead of moving at once."""
        sender = self._sender
        is_behind_others = sender is not None and sender.has_messages_for(target)
        return is_behind_others or target.is_sealed() or not self.source.moves_atomically_to(target)

    def open_sender(self) -> RetryingSender:
        if self._sender is None:
            self._sender = RetryingSender(self.source, self)
        return self._sender

    def on_undeliverable(
        self, message: Message, obstacle: str, target: Queue | None, *, has_other_copy: bool
    ) -> None:
        """Park the message, unless its target is full or gone and another target has it."""
        if obstacle == NO_ROUTE and has_other_copy:
            self.vhost.discards.count(QUEUE_DELETED)
        elif obstacle == NO_ROUTE and is_at_least_once(self.source):
            self.send_later(message)
        elif (
            obstacle == TARGET_FULL
            and has_other_copy
            and target is not None
            and not self.source.options.dead_letters_at_least_once
        ):
            target.discards().count(REFUSED)
        else:
            self.park(message, obstacle)

    def retry_now(self) -> None:
        if self._outbox is not None and self._outbox.subqueue.ready:
            self._outbox.start_again()
        if self._sender is not None:
            self._sender.retry_now()

    def prepare_hand_over(self) -> bool:
        return self._sender is None or self._sender.prepare_hand_over()

    def run(self, work_max: i64) -> i64:
        work: i64 = 0
        if self._outbox is not None and self._outbox.subqueue.ready:
            work += self._outbox.run(self._route_or_park, work_max)
        if self._sender is not None:
            work += self._sender.run(work_max)
        return work

    def stop(self) -> None:
        if self._outbox is not None:
            self._outbox.stop()
        if self._sender is not None:
            self._sender.stop()
        self._outbox = self._sender = None

    def _open_outbox(self) -> Outbox:
        if self._outbox is None:
            self._outbox = Outbox(self.source)
        return self._outbox

    def _route_or_park(self, dead_letter: Message) -> str | None:
        """Send a dead letter on or park it, or else return why it must stay in the outbox."""
        obstacle = self._route(dead_letter)
        if obstacle is None or (obstacle != DELIVERY_LIMIT and is_at_least_once(self.source)):
            return obstacle
        self.park(dead_letter, obstacle)
        return None

    def _route(self, dead_letter: Message) -> str | None:
        """Send a dead letter to the queues that its address leads to, or return the obstacle."""
        has_no_exchange = self.source.options.dead_letter_exchange is None
        if has_no_exchange and last_death(dead_letter)[1] == dead_letter.address:
            # Release 0.1 kept messages in the outbox, with their old address, to be parked.
            return DELIVERY_LIMIT
        try:
            routed = self.vhost.route(dead_letter.exchange(), dead_letter)
        except RefusalError:
            return EXCHANGE_REFUSED
        if routed is None:
            return EXCHANGE_MISSING
        in_cycle = queues_in_cycle(dead_letter)
        refusing: list[Queue] = []
        to_send: list[Queue] = []
        accepted = False
        self.outcome.reset(len(routed))
        for target in [target for target in routed if target.name not in in_cycle]:
            if self.needs_sender(target) or must_wait_for_room(self.source, target, dead_letter):
                to_send.append(target)
            elif target.try_publish(dead_letter, self.move_options, self.outcome) is None:
                accepted = True
            else:
                (to_send if is_at_least_once(self.source) else refusing).append(target)
        if to_send:
            self.open_sender().add(dead_letter, to_send, is_move=True, has_other_copy=accepted)
        elif not accepted:
            return TARGET_FULL if refusing else CYCLE if routed else NO_ROUTE
        for target in refusing:
            target.discards().count(REFUSED)
        return None
