"""The last step of a forwarded publish, on the node that turns out to own its queue."""

from leveret.broker.errors import RefusalError, ReplyCode, precondition_failed
from leveret.broker.queue.publishing import PublishOptions, PublishOutcome
from leveret.broker.queue.queue import Queue
from leveret.message.message import Message


def publish_locally(
    queue: Queue, message: Message, options: PublishOptions, outcome: PublishOutcome
) -> RefusalError | None:
    """Publish a forwarded message to a queue of this node. Return the refusal, if there is one.

    The sender acts on the code. 406 means that the queue is full, which may discard or park a dead
    letter, and 404 that it has a new leader. After any other code, a dead letter waits.
    """
    if options.sender_keeps_copy:
        is_accepted = queue.try_publish(message, options, outcome) is None
    else:
        refusals = outcome.refusals
        queue.publish(message, options, outcome)
        is_accepted = outcome.refusals == refusals
    if is_accepted:
        return None
    if queue.is_sealed():
        detail = f"{queue.description()} takes no messages now"
        return RefusalError(ReplyCode.RESOURCE_LOCKED, detail)
    return precondition_failed(f"{queue.description()} is full")
