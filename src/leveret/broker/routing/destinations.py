"""The queues and exchanges of one virtual host, by name."""

from typing import Final, final

from leveret.broker.queue.queue import Queue
from leveret.broker.routing.exchange import Exchange

DELAY_QUEUE_PREFIX: Final = "amq.delayed."  # Clients cannot declare names that start with "amq.".


@final
class Destinations:
    """The name tables of a virtual host. Others share these dicts, so they are never replaced."""

    def __init__(self) -> None:
        self.exchanges: Final[dict[str, Exchange]] = {}
        self.queues: Final[dict[str, Queue]] = {}
        self.reply_queues: Final[dict[str, Queue]] = {}  # For direct reply-to. No API lists them.

    def find_target(self, name: str) -> Queue | None:
        """Look up a queue, a reply queue, or the queue of a delayed exchange."""
        if not name.startswith(DELAY_QUEUE_PREFIX):
            return self.queues.get(name) or self.reply_queues.get(name)
        exchange = self.exchanges.get(name.removeprefix(DELAY_QUEUE_PREFIX))
        return None if exchange is None else exchange.delay_queue
