"""Dead letters with nowhere to go are kept in a queue of their own, not lost."""

from __future__ import annotations

from typing import TYPE_CHECKING, final

from leveret.broker.errors import RefusalError
from leveret.broker.features.origins import PARKED_AT, PARKED_QUEUE
from leveret.broker.intake import PARKED_BY, TARGET_FULL, enqueue, needs_courier
from leveret.broker.queue import Queue
from leveret.broker.receipt import Receipt
from leveret.message.headers import with_headers
from leveret.message.message import Message
from leveret.message.table import encode_value
from leveret.runtime.pending import NotYetError

if TYPE_CHECKING:
    from leveret.broker.vhost import VirtualHost


@final
class Parking:
    def __init__(self, vhost: VirtualHost) -> None:
        self._vhost = vhost
        self._receipt = Receipt(True)
        self._parked_at = 0
        self.parked = 0

    def queue(self) -> Queue | None:
        """Declares it if need be. None while a cluster is agreeing on that."""
        queue = self._vhost.queues.get(PARKED_QUEUE)
        try:
            return queue or self._vhost.declare_queue(PARKED_QUEUE, True, None, False, b"")
        except (NotYetError, RefusalError):
            return None

    def is_beside(self, origin: Queue) -> bool:
        """Whether a message can move from there to the parking queue at once."""
        queue = self.queue()
        return queue is not None and not needs_courier(origin, [queue])

    def park_here(self, labelled: Message) -> None:
        enqueue(self._vhost.queues[PARKED_QUEUE], labelled, self._receipt)

    def label(self, letter: Message, origin: Queue, reason: str) -> Message:
        """The message as it is to be parked."""
        broker = self._vhost.broker
        self._parked_at = max(self._parked_at + 1, int(broker.scheduler.now_ms) * 1000)
        added = {"x-parked-reason": encode_value(reason), PARKED_AT: encode_value(self._parked_at)}
        if origin.delayed_exchange is not None and reason != TARGET_FULL:
            added[PARKED_BY] = encode_value(origin.delayed_exchange.name)
        parked = with_headers(letter, added)
        parked.persistent = letter.persistent or origin.keeps(letter)
        self.parked += 1
        broker.dead_letter_log.warning(
            "%s from %r had nowhere to go (%s), and was parked in %r.",
            "A dead letter" if origin.delayed_exchange is None else "A delayed message",
            origin.description(),
            reason,
            PARKED_QUEUE,
        )
        return parked
