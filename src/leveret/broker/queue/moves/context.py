"""What the code that moves messages may ask of the queue that they leave."""

from abc import abstractmethod

from mypy_extensions import trait

from leveret.broker.queue.feature import FeatureContext
from leveret.broker.queue.queue import Queue, VhostView
from leveret.message.message import Message


@trait
class MoveContext(FeatureContext):
    """The source queue of a move."""

    vhost: VhostView

    @abstractmethod
    def is_deleting_or_deleted(self) -> bool:
        """Return whether the queue is about to go, so its messages cannot wait for a target."""

    @abstractmethod
    def moves_atomically_to(self, target: Queue) -> bool: ...


def is_at_least_once(source: MoveContext) -> bool:
    """Return whether dead letters wait for a route or for room, instead of being parked."""
    return source.options.dead_letters_at_least_once and not source.is_deleting_or_deleted()


def must_wait_for_room(source: MoveContext, target: Queue, message: Message) -> bool:
    """Return whether an at-least-once message must not be published, since its target is full.

    A target with `reject-publish-dlx` would not refuse the message, but dead-letter it.
    """
    return is_at_least_once(source) and target.backend.would_refuse(message.size(), is_move=True)
