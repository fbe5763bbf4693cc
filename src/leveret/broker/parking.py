"""Dead letters with nowhere to go are kept in a queue of their own, not lost."""

from __future__ import annotations

from typing import TYPE_CHECKING, final

from leveret.broker.features.origins import PARKED_AT, PARKED_QUEUE
from leveret.broker.intake import enqueue
from leveret.broker.queue import Queue
from leveret.broker.receipt import Receipt
from leveret.message.headers import with_headers
from leveret.message.message import Message
from leveret.message.table import encode_value

if TYPE_CHECKING:
    from leveret.broker.vhost import VirtualHost


@final
class Parking:
    def __init__(self, vhost: VirtualHost) -> None:
        self._vhost = vhost
        self._receipt = Receipt(True)
        self._parked_at = 0
        self.parked = 0

    def park(self, letter: Message, origin: Queue, reason: str) -> None:
        vhost = self._vhost
        queue = vhost.queues.get(PARKED_QUEUE)
        if queue is None:
            queue = vhost.declare_queue(PARKED_QUEUE, True, None, False, b"")
        self._parked_at = max(self._parked_at + 1, int(vhost.broker.scheduler.now_ms) * 1000)
        added = {"x-parked-reason": encode_value(reason), PARKED_AT: encode_value(self._parked_at)}
        parked = with_headers(letter, added)
        parked.persistent = letter.persistent or origin.keeps(letter)
        enqueue(queue, parked, self._receipt)
        self.parked += 1
        vhost.broker.dead_letter_log.warning(
            "%s from %r had nowhere to go (%s), and was parked in %r.",
            "A dead letter" if origin.delayed_exchange is None else "A delayed message",
            origin.description(),
            reason,
            PARKED_QUEUE,
        )
