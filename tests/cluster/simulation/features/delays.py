"""`x-deliver-after`: a message is never early. `checks/order.py` holds the order of due times."""

from tests.cluster.simulation.feature import Feature
from tests.cluster.simulation.history import require

_ROUNDING = 0.002


class Delays(Feature):
    is_on_every_queue = True

    def prepare(self, message):
        if not message.is_held_by_exchange and self.random.random() < 0.5:
            delay_ms = message.headers["x-deliver-after"] = self.random.choice([10, 150, 400, 900])
            message.delay = delay_ms / 1000

    def check(self, queue):
        for copy in queue.delivered_copies():
            early = copy.ready_from - copy.deliveries[0].at
            require(early < _ROUNDING, "{} came {:.3f} s early", copy, early)
