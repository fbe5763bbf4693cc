"""A quorum queue confirms and delivers only the messages that a majority of disks have."""

from tests.cluster.simulation.feature import Feature
from tests.cluster.simulation.history import NEVER, require


class Majority(Feature):
    chance = 2  # Always.
    is_on_every_queue = True

    def check(self, queue):
        for copy in queue.delivered_copies() if queue.kind == "quorum" else []:
            number = copy.message.number
            times = sorted(node.written_at.get(number, NEVER) for node in self.world.nodes.values())
            shown_at = copy.deliveries[0].at
            if not copy.message.is_held_by_exchange:
                shown_at = min(shown_at, copy.message.confirmed_at)
            require(times[1] <= shown_at, "{} was confirmed or delivered from one disk", copy)
