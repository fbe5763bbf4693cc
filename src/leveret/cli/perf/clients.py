"""The interface through which a run drives the clients of one protocol."""

from abc import ABC, abstractmethod

from leveret.client.perf.pacer import PacedPublisher
from leveret.client.perf.tracker import MessageTracker


class Clients(ABC):
    """All the connections of a run. A method that fails raises `ClientError`."""

    wants_answers: bool  # Whether the broker confirms or commits each message.

    @abstractmethod
    def connect_admin(self) -> str:
        """Open the connection that declares and counts, and return the broker's name."""

    @abstractmethod
    def connect(self, tracker: MessageTracker) -> list[PacedPublisher]:
        """Declare the queues, connect the producers and consumers, and return the publishers."""

    @abstractmethod
    def start_consumers(self) -> None: ...

    def finish_publishing(self) -> None:  # noqa: B027
        """Send whatever must follow the last message, such as a commit."""

    def ack_all(self) -> None:  # noqa: B027
        """Acknowledge every delivery whose ack has been held back."""

    def on_tick(self) -> None:  # noqa: B027
        """Do periodic work, about ten times a second."""

    def blocked_reason(self) -> str | None:
        """Return why the broker blocks publishers, if it has said so."""
        return None

    @abstractmethod
    def are_producers_writable(self) -> bool:
        """Return whether the sockets have taken all that was published."""

    @abstractmethod
    def probe(self) -> None:
        """Make a round trip on the connection of every producer and consumer."""

    @abstractmethod
    def count_queued(self) -> int:
        """Return how many of the run's messages the broker holds and has not delivered."""

    @abstractmethod
    def close_producers(self) -> None: ...

    @abstractmethod
    def close_consumers(self) -> None: ...

    @abstractmethod
    def clean_up(self) -> None:
        """Drop the connections that are left, and delete what the run has declared."""
