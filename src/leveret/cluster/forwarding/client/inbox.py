"""What bounds the deliveries from another node that a consumer's client has not read yet."""

from collections import deque
from typing import Final, final

from mypy_extensions import i64

from leveret.broker.limits import Budget
from leveret.broker.session.client import Client
from leveret.cluster.forwarding.frame_writer import credit_cost
from leveret.message.message import Message
from leveret.storage.bodies import BodyFiles

_WINDOW_BYTES_MIN: Final = 64 << 10
_WINDOW_BYTES_MAX: Final = 4 << 20
_INBOX_BYTES_PER_CLIENT: Final = 16 << 20


@final
class CreditWindow:
    """How many bytes a queue's owner may send to one consumer ahead of its client.

    The window doubles while the client keeps up, out of a budget for the whole node.
    """

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self.size_bytes: i64 = _WINDOW_BYTES_MIN
        self._spent_bytes: i64 = 0

    def open(self) -> i64:
        """Return the credit for a consumer that has none."""
        self._spent_bytes = 0
        return self.size_bytes

    def spend(self, message: Message) -> bool:
        """Count a message that the client has been given. Return whether to `renew`."""
        self._spent_bytes += credit_cost(message)
        return self._spent_bytes > self.size_bytes >> 2

    def renew(self, *, may_grow: bool) -> i64:
        """Return the credit that replaces what has been spent."""
        credit_bytes, self._spent_bytes = self._spent_bytes, 0
        size = self.size_bytes
        if may_grow and size < _WINDOW_BYTES_MAX and self._budget.has_room(size):
            self._budget.used += size
            self.size_bytes += size
            credit_bytes += size
        return credit_bytes

    def shrink(self) -> None:
        self._budget.used -= self.size_bytes - _WINDOW_BYTES_MIN
        self.size_bytes = _WINDOW_BYTES_MIN


@final
class Delivery:
    """A delivery that waits in an inbox."""

    def __init__(self, message: Message, deadline_ms: i64, redelivered: bool) -> None:
        self.message = message
        self.deadline_ms = deadline_ms
        self.redelivered = redelivered


@final
class Inbox:
    """The deliveries that have arrived for one consumer, and that it has had no room for."""

    def __init__(self, client: Client, budget: Budget, bodies: BodyFiles) -> None:
        self._client = client
        self._budget = budget
        self._bodies = bodies
        self.deliveries: deque[Delivery] = deque()

    def is_over_limit(self) -> bool:
        """Return whether the inboxes of this consumer's client hold more than their share."""
        client_bytes = self._client.remote_buffered_bytes
        return client_bytes > _INBOX_BYTES_PER_CLIENT or (
            client_bytes > 0 and not self._budget.has_room(0)
        )

    def add(self, message: Message, deadline_ms: i64, redelivered: bool) -> None:
        self._count(credit_cost(message))
        if message.file is not None:
            self._bodies.retain(message.file)
        self.deliveries.append(Delivery(message, deadline_ms, redelivered))

    def release(self, delivery: Delivery) -> None:
        """Stop counting a delivery that has been taken from `deliveries`, and free its body."""
        self._count(-credit_cost(delivery.message))
        if delivery.message.file is not None:
            self._bodies.release(delivery.message.file)

    def clear(self) -> None:
        while self.deliveries:
            self.release(self.deliveries.popleft())

    def _count(self, size: i64) -> None:
        self._client.remote_buffered_bytes += size
        self._budget.used += size
