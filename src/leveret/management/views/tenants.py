"""Who has the most messages in a queue with `x-fair-by`."""

from msgspec import Struct

from leveret.broker.queue.features.tenants.fair_delivery import FairDelivery
from leveret.broker.queue.local.local_queue import feature_of
from leveret.broker.queue.queue import Queue

TENANTS_SHOWN = 10


class Tenant(Struct):
    """One value of the header. The `name` is null for the messages that lack the header."""

    name: str | None
    messages_ready: int


class Tenants(Struct):
    """The `count` of tenants with ready messages, and the `top` ones by how many they have.

    `messages_unindexed` are ready too, but the queue has yet to learn whose they are.
    """

    header: str
    count: int
    messages_unindexed: int
    top: list[Tenant]


def tenants_view(queue: Queue, shown: int = TENANTS_SHOWN) -> Tenants | None:
    """Return a queue's top tenants, or None unless this node serves it and counts them."""
    fair = feature_of(queue, FairDelivery)
    if fair is None:
        return None
    count, most = fair.index.most(shown)
    top = [Tenant(name.decode(errors="backslashreplace") or None, ready) for name, ready in most]
    return Tenants(queue.options.fair_by or "", count, fair.unindexed(), top)
