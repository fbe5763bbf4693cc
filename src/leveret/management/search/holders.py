"""Finds who holds the unacknowledged messages that a search has found."""

from leveret.broker.session.origin import consumer_of
from leveret.management.handling.call import Call
from leveret.management.search.results import FoundMessage
from leveret.management.statistics.readings import sessions_of
from leveret.storage.entry import SubqueueBase

Held = dict[tuple[SubqueueBase, int], FoundMessage]  # By subqueue and position.


async def name_holders(call: Call, held: Held) -> None:
    """Set `holder` in these matches. One that the broker itself is moving has none."""
    if not held:
        return
    sessions = list(sessions_of(call.broker.connections.of_vhost(call.vhost())))
    sessions += call.shared.peers.proxy_sessions()
    async for session in call.slicer.iterate(sessions):
        unacked = session.unacked
        deliveries = zip(list(unacked.entries), list(unacked.subscriptions), strict=True)
        async for batch in call.slicer.batches(deliveries):
            for entry, subscription in batch:
                view = None if entry is None else held.get((entry.subqueue, entry.position))
                if view is not None and entry is not None and not entry.is_stale():
                    view.holder = consumer_of(subscription)
