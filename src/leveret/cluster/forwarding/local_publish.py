"""The last step of a forwarded publish, on the node that turns out to own its queue."""

from leveret.broker.queue.publishing import PublishOptions, PublishOutcome
from leveret.broker.queue.queue import Queue
from leveret.message.message import Message


def publish_locally(
    queue: Queue, message: Message, options: PublishOptions, outcome: PublishOutcome
) -> bool:
    """Publish a forwarded message to a queue of this node. Return False if the queue refuses it."""
    if options.sender_keeps_copy:
        return queue.try_publish(message, options, outcome) is None
    refusals = outcome.refusals
    queue.publish(message, options, outcome)
    return outcome.refusals == refusals
