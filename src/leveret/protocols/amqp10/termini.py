"""What a link needs of the node at its end: the interface between the links and `nodes`."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from leveret.broker.queue.queue import Queue
from leveret.broker.session.session import Session
from leveret.message.amqp10.sections import Sections
from leveret.message.message import Message
from leveret.protocols.amqp10.performatives import Attach, Coordinator, Source, Target
from leveret.runtime.future import Future


class Node:
    """The broker's end of one link."""

    def __init__(self) -> None:
        self.properties: dict[str, object] | None = None  # These two go into the `attach` reply.
        self.offered_capabilities: tuple[str, ...] = ()
        self.owns_queue = False  # If so, `release` deletes a queue, which may wait for a turn.

    def release(self, closed: bool) -> Future | None:
        """Free what was made for the link, which has ended. The `detach` waits for the future.

        `closed` is True only if the client has closed the link, rather than detached or lost it.
        If the future fails, its error goes into the `detach`.
        """
        return None


class Service(ABC):
    """A target that takes requests, one at a time, such as `/management`."""

    bytes_max = 1 << 20

    @abstractmethod
    async def handle(self, message: bytes) -> bytes:
        """Carry out an encoded message, and return its encoded delivery state.

        A `RefusalError` detaches the link. The coroutine is cancelled if the link ends first.
        """


class TargetNode(Node):
    """Where a client's messages go: to a service, by a fixed route, or else by `route_of`."""

    def __init__(
        self,
        terminus: Target | Coordinator,
        *,
        route: bytes | None = None,
        queue: Queue | None = None,
        service: Service | None = None,
    ) -> None:
        super().__init__()
        self.terminus = terminus
        self.route = route  # As `Message.address`.
        self.queue = queue  # The one that `route` names, if any. Its deletion ends the link.
        self.service = service
        # Whether a message that reaches no queue is accepted. `route_of` may set it for each.
        self.accepts_unroutable = False

    def route_of(self, sections: Sections) -> bytes:
        """Return the `Message.address` for a message's `to` or `subject`, or refuse it."""
        raise NotImplementedError


class Replies(ABC):
    """A source that answers the requests of another link."""

    @abstractmethod
    def attach(self, send: Callable[[bytes], None]) -> None:
        """Take the function that sends an encoded message, settled, as soon as there is credit."""


class SourceNode(Node):
    """Where a client's messages come from: a queue, or the replies of a service."""

    def __init__(
        self,
        terminus: Source,
        *,
        queue_name: str = "",
        arguments: bytes = b"",
        is_exclusive: bool = False,
        replies: Replies | None = None,
    ) -> None:
        super().__init__()
        self.terminus = terminus
        self.queue_name = queue_name
        self.arguments = arguments  # The consumer's, as a field table.
        self.is_exclusive = is_exclusive  # No other consumer may join it.
        self.replies = replies
        self.reply_queue: Queue | None = None  # Direct reply-to's, which its name does not find.

    def abandon(self) -> None:
        """Free what was made for a link that is refused after all."""
        self.release(False)


class Transactions(ABC):
    """The open transactions of one connection."""

    @abstractmethod
    def publish(self, txn_id: bytes, message: Message) -> bool:
        """Add a message to a transaction, or refuse it. Return whether it has any queue."""

    @abstractmethod
    def fail(self, txn_id: bytes, reason: str) -> None:
        """Make the commit of a transaction fail, since some of its work was refused."""

    @abstractmethod
    def count_partial(self, txn_id: bytes, change: int) -> None:
        """Count the messages that are half sent. A commit fails while there is one."""

    @abstractmethod
    def fail_unless_unsettled(self, txn_id: bytes, session: Session, tags: range) -> None:
        """Make the commit fail if the broker has taken back one of these deliveries."""

    @abstractmethod
    def settle(
        self,
        txn_id: bytes,
        session: Session,
        tags: range,
        outcome: int,
        on_commit: Callable[[int], None] | None,
    ) -> None:
        """Add the outcome of deliveries to a transaction. A refusal ends the session.

        If the client has not settled them, `on_commit` is called with each tag after a commit.
        """

    @abstractmethod
    def note_settled(self, session: Session, tags: range) -> int:
        """Note that the client has settled deliveries, which a transaction may hold.

        Return the work done.
        """


class Nodes(ABC):
    """Finds the nodes that one connection's links ask for. A `RefusalError` refuses the link."""

    transactions: Transactions

    @abstractmethod
    async def open_target(self, attach: Attach, session: Session) -> TargetNode: ...

    @abstractmethod
    async def open_source(self, attach: Attach, session: Session) -> SourceNode: ...

    @abstractmethod
    def requests_answered(self) -> Future:
        """Return a future that is done once the management requests in progress are answered.

        The links of a deleted queue wait for this, since a blocking client that sees them detached
        first reports its request to delete the queue as failed.
        """
