"""Dead letters with nowhere to go are kept in a queue of their own, not lost."""

from __future__ import annotations

from typing import TYPE_CHECKING, final

from leveret.broker.discards import NOT_PARKED
from leveret.broker.errors import RefusalError
from leveret.broker.queue.features.parking_order import (
    PARKED_AT,
    PARKED_AT_LEAST_ONCE,
    PARKED_QUEUE,
    ParkingOrder,
)
from leveret.broker.queue.intake import PARKED_BY, TARGET_FULL, enqueue, needs_forwarder
from leveret.broker.queue.queue import Queue
from leveret.broker.queue.receipt import Receipt
from leveret.message.headers import DELIVERY_LIMIT, MAXLEN, make_dead_letter, with_headers
from leveret.message.message import Message
from leveret.message.table import encode_value
from leveret.runtime.future import NotYetError

if TYPE_CHECKING:
    from leveret.broker.definitions.vhost import VirtualHost


def parked_bytes(queue: Queue) -> int:
    """The size of a parking queue's ready messages, with their headers."""
    return queue.order.size() if isinstance(queue.order, ParkingOrder) else 0


def parked_bytes_max(queue: Queue) -> int:
    """The size past which a parking queue drops messages."""
    return 0 if queue.limit is None else queue.limit.bytes_max()


@final
class Parking:
    def __init__(self, vhost: VirtualHost) -> None:
        self._vhost = vhost
        self._receipt = Receipt(True)
        self._parked_at = 0
        self.parked = 0

    def queue(self) -> Queue | None:
        """Return the parking queue, and declare it if need be.

        None while a cluster is agreeing on that, and once the virtual host is being deleted.
        """
        if self._vhost.deletion is not None:
            return None
        queue = self._vhost.queues.get(PARKED_QUEUE)
        try:
            return queue or self._vhost.declare_queue(PARKED_QUEUE, True, None, False, b"")
        except (NotYetError, RefusalError):
            return None

    def park(self, origin: Queue, letter: Message, reason: str) -> None:
        """Park a message of that queue, or count it as discarded if the queue opts out."""
        if not origin.parks():
            origin.discards().count(DELIVERY_LIMIT if reason == DELIVERY_LIMIT else NOT_PARKED)
            return
        queue, labelled = self.queue(), self._label(letter, origin, reason)
        if queue is None or needs_forwarder(origin, queue):
            origin.open_forwarder().send_to_parking(labelled)
        else:
            self._receipt.reset(1)
            enqueue(queue, labelled, self._receipt)

    def park_refused(self, room: Queue, message: Message, full: Queue) -> None:
        """Park a due message that a full queue has refused.

        It is marked as having died in that queue, so that a `move` returns it only there.
        """
        now_ms = room.scheduler.wall_ms()
        letter = make_dead_letter(message, full.name, MAXLEN, message.exchange(), None, now_ms)
        self.park(room, letter, TARGET_FULL)

    def _label(self, letter: Message, origin: Queue, reason: str) -> Message:
        broker = self._vhost.broker
        self._parked_at = max(self._parked_at + 1, int(broker.scheduler.wall_ms()) * 1000)
        added = {"x-parked-reason": encode_value(reason), PARKED_AT: encode_value(self._parked_at)}
        if origin.delayed_exchange is not None and reason != TARGET_FULL:
            added[PARKED_BY] = encode_value(origin.delayed_exchange.name)
        if origin.options.dead_letters_at_least_once:
            added[PARKED_AT_LEAST_ONCE] = encode_value(True)
        parked = with_headers(letter, added)
        parked.persistent = letter.persistent or origin.persists(letter)
        self.parked += 1
        broker.dead_letter_log.warning(
            "%s from %r had nowhere to go (%s), and was parked in %r.",
            "A dead letter" if origin.delayed_exchange is None else "A delayed message",
            origin.description(),
            reason,
            PARKED_QUEUE,
        )
        return parked
