"""The last step of a forwarded publish, on the node that turns out to own its queue."""

from leveret.broker.queue import intake
from leveret.broker.queue.queue import Queue
from leveret.broker.queue.receipt import Receipt
from leveret.cluster.forwarding.handlers import PublishFields
from leveret.message.message import Message


def publish_locally(
    queue: Queue, message: Message, fields: PublishFields, receipt: Receipt
) -> bool:
    """Publish a forwarded message to a queue of this node. Return False if the queue refuses it."""
    receipt.is_move, receipt.refused = fields.is_move, False
    if fields.refuse_if_full and intake.is_full_for(queue, message.size()):
        return False
    if fields.sender_keeps_copy:
        return intake.try_publish(queue, message, receipt)
    intake.publish_to_queue(queue, message, receipt)
    return not receipt.refused
