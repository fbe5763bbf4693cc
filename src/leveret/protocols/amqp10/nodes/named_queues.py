"""What a terminus says about the node that a bare name stands for."""

from leveret.broker.errors import RefusalError
from leveret.broker.session import queue_operations
from leveret.broker.session.client import Client
from leveret.message.message import DIRECT_REPLY_TO
from leveret.protocols.amqp10.nodes.addresses import Address, Kind
from leveret.protocols.amqp10.performatives import Source, Target


def is_topic(terminus: Source | Target) -> bool:
    return "topic" in terminus.capabilities or "temporary-topic" in terminus.capabilities


async def declare_if_asked(client: Client, address: Address, terminus: Source | Target) -> str:
    """Create the queue of a version 1 address, unless there is one of any kind. Return its name."""
    name, vhost = address.key or "", client.vhost
    if address.kind is not Kind.DECLARED_QUEUE or name.startswith(DIRECT_REPLY_TO):
        return name
    await vhost.removals.wait_until_free("queue", name)
    if name not in vhost.queues:
        # JMS has no way to ask for a durable terminus, and takes its queues to be durable.
        is_durable = terminus.durable > 0 or "queue" in terminus.capabilities
        try:
            await queue_operations.declare_queue(client, name, durable=is_durable)
        except RefusalError:
            if name not in vhost.queues:  # Otherwise another client has just declared it.
                raise
    await vhost.registry.in_effect(vhost.queue(name).declare_commit)
    return name
