"""The check for a subscriber's queue that is found by name, and may have been another user's."""

from leveret.broker.access.permissions import READ
from leveret.broker.queue.queue import Queue
from leveret.broker.routing.exchange import source_of
from leveret.broker.session.client import Client


def require_readable_sources(client: Client, queue: Queue) -> None:
    """Require read permission on everything that the queue is bound to.

    Every subscriber may read such queues by name, so their bindings must decide.
    """
    for binding in queue.inbound_bindings:
        client.require_permission(READ, "exchange", binding.source.name)
        client.require_topic_permission(READ, source_of(binding), binding.key)
