"""What the handler of a channel's method is given, and what it returns."""

from collections.abc import Callable, Coroutine
from typing import Any, final

from mypy_extensions import i64

from leveret.broker.errors import not_found
from leveret.broker.session.session import Session
from leveret.protocols.amqp091.confirms import Confirms
from leveret.protocols.amqp091.handshake import ClientInfo
from leveret.protocols.common.connection import BaseConnection
from leveret.runtime.future import Future


@final
class Reply:
    """A frame to send once `after` has succeeded. If `after` fails, the channel closes instead.

    The channel's later frames wait until then, even if the frame is empty.
    """

    def __init__(self, frame: bytes, after: Future | None = None) -> None:
        self.frame = frame
        self.after = after


# A handler takes the context and the method's fields. One that may have to wait is a coroutine.
Handler = Callable[..., Reply | Coroutine[Any, Any, Reply | None] | None]


@final
class ChannelContext:
    """The state of a channel that its methods read and change."""

    def __init__(
        self, connection: BaseConnection, client_info: ClientInfo, session: Session
    ) -> None:
        self.connection = connection
        self.client_info = client_info
        self.session = session
        self.client = session.client
        self.number = session.number
        self.confirms: Confirms | None = None  # Set in confirm mode.
        self.last_queue_name = ""

    def queue_name(self, name: str) -> str:
        """Return `name`, or for an empty one the name of the queue that was last declared here."""
        if not name and not self.last_queue_name:
            raise not_found("no previously declared queue")
        return name or self.last_queue_name

    def settle(self, tag: i64, outcome: i64, *, multiple: bool) -> Future | None:
        """Settle deliveries, and count that against the connection's share of the turn."""
        unacked = self.session.unacked
        count_before = unacked.count
        settling = self.session.settle(tag, outcome, multiple=multiple)
        self.connection.work += count_before - unacked.count
        return settling
