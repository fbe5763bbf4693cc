"""What a connection needs of the client's side of a protocol."""

from abc import ABC, abstractmethod

from leveret.client.events import Delivery, Event


class BaseProtocol(ABC):
    """The state of one connection. Bytes go in, events come out, and the caller sends `output`."""

    close_reply_id: int  # The id of the `Reply` that answers `close`.

    def __init__(self, header: bytes, heartbeat_s: float | None) -> None:
        self.output = bytearray(header)
        self.heartbeat_s = heartbeat_s  # None is replaced by the broker's proposal.
        self.silent_heartbeats_max: float = 3  # After so many intervals, the broker is lost.
        self.is_open = False
        self.blocked_reason: str | None = None  # Only AMQP 1.0 may block before any publish.
        self.whole_body_bytes_max = 1 << 64  # A larger body is not held in memory.

    def take_output(self) -> bytearray:
        output, self.output = self.output, bytearray()
        return output

    @abstractmethod
    def feed(self, data: bytes, events: list[Event]) -> None:
        """Parse bytes from the broker, and raise `ClientError` if it refuses or misbehaves.

        Events are appended to `events`, so that those before an error are not lost.
        """

    @abstractmethod
    def send_heartbeat(self) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    def can_send(self, *, is_new_message: bool) -> bool:
        """Return whether the broker has room for another message, or for more of a body."""
        return True

    @abstractmethod
    def begin_forward(self, message: Delivery, wants_confirm: bool) -> None:
        """Begin to publish a delivered message. `send_body` must follow with its whole body."""

    @abstractmethod
    def send_body(self, data: bytes) -> None: ...

    @abstractmethod
    def ack(self, tag: int) -> None: ...

    @abstractmethod
    def ack_through(self, tag: int) -> None: ...

    @abstractmethod
    def cancel(self, consumer_tag: str) -> None:
        """Ask for no more deliveries."""
