"""Passes the AMQP 1.0 sections of messages beside a 0-9-1 connection within the process.

A shovel reaches its own broker over 0-9-1, whose frames have no place for them.
"""

from collections import deque
from typing import final

from leveret.broker.stamper import Interceptor
from leveret.message.hidden_fields import sections_offset
from leveret.message.message import Message


@final
class SectionRelay:
    """Has an item for each message on its way, in order. A message without sections has `b""`."""

    def __init__(self) -> None:
        self.delivered: deque[bytes] = deque()
        self.published: deque[bytes] = deque()

    def on_delivery(self, message: Message) -> None:
        self.delivered.append(message.hidden_fields[sections_offset(message.hidden_fields) :])


@final
class SectionRestorer(Interceptor):
    """Gives each published message its sections, before any other interceptor sees it."""

    def __init__(self, relay: SectionRelay, following: Interceptor | None) -> None:
        self._relay, self._following = relay, following

    def stamp(self, message: Message) -> None:
        message.hidden_fields = self._relay.published.popleft()
        if self._following is not None:
            self._following.stamp(message)
