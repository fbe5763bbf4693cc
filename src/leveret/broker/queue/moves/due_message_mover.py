"""Routes the messages that a delayed exchange has held, once they are due."""

from typing import final

from leveret.broker.binding import BindingSource
from leveret.broker.errors import RefusalError
from leveret.broker.queue.moves.context import MoveContext
from leveret.broker.queue.moves.mover import Mover
from leveret.broker.queue.parking import PARKED_BY
from leveret.broker.queue.publishing import EXCHANGE_REFUSED, NO_ROUTE, TARGET_FULL, PublishOptions
from leveret.broker.queue.queue import Queue
from leveret.message.headers import MAXLEN, make_dead_letter
from leveret.message.message import Message
from leveret.message.table import Fields, encode_value


@final
class DueMessageMover(Mover):
    """The mover of a delayed exchange. It parks every copy that a queue does not take."""

    def __init__(self, source: MoveContext, exchange: BindingSource) -> None:
        super().__init__(source)
        self._exchange = exchange
        self._publish_options = PublishOptions(was_stored=True)

    def send_due(self, message: Message, *, is_move: bool) -> None:
        try:
            targets = self.vhost.route_due(self._exchange, message)
        except RefusalError:
            self.park(message, EXCHANGE_REFUSED)
            return
        options = self.move_options if is_move else self._publish_options
        to_send: list[Queue] = []
        for target in targets:
            if self.needs_sender(target):
                to_send.append(target)
                continue
            self.outcome.reset(1)
            if target.try_publish(message, options, self.outcome) is not None:
                self._park_refused(message, target)
        if to_send:
            has_other_copy = len(to_send) < len(targets)
            self.open_sender().add(message, to_send, is_move=is_move, has_other_copy=has_other_copy)
        elif not targets:
            self.park(message, NO_ROUTE)

    def on_undeliverable(
        self, message: Message, obstacle: str, target: Queue | None, *, has_other_copy: bool
    ) -> None:
        if obstacle == TARGET_FULL and target is not None:
            self._park_refused(message, target)
        else:
            super().on_undeliverable(message, obstacle, target, has_other_copy=has_other_copy)

    def parking_headers(self, reason: str) -> Fields:
        return {} if reason == TARGET_FULL else {PARKED_BY: encode_value(self._exchange.name)}

    def describe_message(self) -> str:
        return "A delayed message"

    def _park_refused(self, message: Message, target: Queue) -> None:
        """Park a message as if it had died in a full queue, so a move returns it only there."""
        now_ms = self.source.scheduler.wall_ms()
        dead_letter = make_dead_letter(
            message, target.name, MAXLEN, message.exchange(), None, now_ms
        )
        self.park(dead_letter, TARGET_FULL)
