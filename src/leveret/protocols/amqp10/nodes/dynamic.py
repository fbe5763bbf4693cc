"""The queues that the broker creates for a link, and deletes when that link ends."""

from typing import TypeVar

from leveret.broker.queue.queue import Queue
from leveret.broker.session import queue_operations
from leveret.broker.session.client import Client
from leveret.message.amqp10.types import Described
from leveret.message.message import DIRECT_REPLY_TO
from leveret.protocols.amqp10.nodes.addresses import invalid_field
from leveret.protocols.amqp10.performatives import Source, Target
from leveret.runtime.future import Future

_Terminus = TypeVar("_Terminus", Source, Target)

DYNAMIC_PREFIX = "amq.dyn-"

_DELETE_ON_CLOSE = Described(0x2B, [])


def require_no_address(terminus: Source | Target) -> None:
    if terminus.address:
        raise invalid_field("a dynamic terminus may not have an address")


def dynamic_terminus(asked: _Terminus, address: str, capability: str) -> _Terminus:
    """Return the terminus of a node that was created, with the lifetime that it really has."""
    return type(asked)(
        address,
        expiry_policy="link-detach",
        dynamic=True,
        dynamic_node_properties={"lifetime-policy": _DELETE_ON_CLOSE},
        capabilities=(capability,),
    )


async def declare_temporary_queue(client: Client) -> Queue:
    queue = await queue_operations.declare_queue(client, "", exclusive=True, prefix=DYNAMIC_PREFIX)
    return await _known_everywhere(client, queue)


async def declare_reply_queue(client: Client) -> Queue:
    """Create the hidden queue of direct reply-to, which needs no permission."""
    name = client.vhost.context.generate_name(DIRECT_REPLY_TO + ".")
    return await _known_everywhere(client, client.vhost.declare_reply_queue(name))


def discard(client: Client, queue: Queue, reason: str = "its link has ended") -> Future | None:
    """Delete a queue that was made for a link. That needs no permission."""
    vhost = client.vhost
    if queue.deleted or vhost.context.stopping:
        return None
    return vhost.registry.in_effect(vhost.delete_queue(queue, client.actor.because(reason)))


async def _known_everywhere(client: Client, queue: Queue) -> Queue:
    """Wait until a message for the queue may come through any node."""
    try:
        if queue.declare_commit is not None:
            await queue.declare_commit
    except BaseException:
        discard(client, queue, "its link was refused")
        raise
    return queue
