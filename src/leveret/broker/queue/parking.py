"""The parking queue's name, and the headers that say why and when a message was parked.

A dead letter or a due message that has nowhere to go is parked in that queue instead of being lost.
"""

from typing import Final, final

from leveret.message.headers import with_headers
from leveret.message.message import Message
from leveret.message.properties import Properties
from leveret.message.table import Fields, encode_value, value_in
from leveret.runtime.scheduler import Scheduler

PARKED_QUEUE: Final = "leveret.parked"

PARKED_REASON: Final = "x-parked-reason"
PARKED_AT: Final = "x-parked-at"  # Microseconds since the epoch. No two are equal.
PARKED_BY: Final = "x-parked-exchange"  # The delayed exchange that could not route the message.
PARKED_AT_LEAST_ONCE: Final = "x-parked-at-least-once"  # Such a message is never dropped.


def parked_at(message: Message) -> int:
    value = value_in(Properties(message.properties).headers(), PARKED_AT)
    return value if isinstance(value, int) else 0


@final
class Parking:
    """Labels and counts the messages that one virtual host parks."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._last_parked_at = 0
        self.parked = 0

    def label(self, message: Message, reason: str, more_headers: Fields) -> Message:
        """Return a copy of a message with the headers that it is parked with."""
        self._last_parked_at = max(self._last_parked_at + 1, int(self._scheduler.wall_ms()) * 1000)
        self.parked += 1
        headers = {
            PARKED_REASON: encode_value(reason),
            PARKED_AT: encode_value(self._last_parked_at),
        }
        return with_headers(message, headers | more_headers)
