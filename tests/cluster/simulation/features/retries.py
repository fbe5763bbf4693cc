"""`x-delayed-retry-min`: a requeued message waits, and longer after each delivery."""

from itertools import pairwise

from tests.cluster.simulation.feature import Feature
from tests.cluster.simulation.history import Outcome, require

_WAIT_MS_MAX = 400
_ROUNDING = 0.002


class Retries(Feature):
    def configure(self, queue):
        queue.arguments["x-delayed-retry-min"] = self.random.choice([20, 150])
        queue.arguments["x-delayed-retry-max"] = _WAIT_MS_MAX
        if self.random.random() < 0.5:
            queue.arguments["x-delayed-retry-multiplier"] = 2

    def keeps_order(self, first, second):
        """A delivery that no client saw may have started a wait, and a due retry goes first."""
        return not (first.deliveries[0].redelivered or second.deliveries[0].redelivered)

    def check(self, queue):
        history = self.history
        for copy in queue.delivered_copies():
            for failed, retry in pairwise(copy.deliveries):
                if failed.outcome is not Outcome.REQUEUE or history.may_be_doubled(copy):
                    continue
                start = history.left_queue_from(failed)
                is_committed = failed.committed_at < history.left_queue_from(retry)
                is_plain = not failed.subscription.is_transactional
                if is_committed or (
                    is_plain and not history.disruptions_of(queue, start, retry.at)
                ):
                    early = failed.settled_at + _wait_after(failed) - retry.at
                    require(early < _ROUNDING, "the retry of {} came {:.3f} s early", copy, early)


def _wait_after(delivery):
    arguments, attempts = delivery.copy.queue.arguments, delivery.headers["x-delivery-count"] + 1
    factor = 2 ** (attempts - 1) if "x-delayed-retry-multiplier" in arguments else attempts
    return min(arguments["x-delayed-retry-min"] * factor, _WAIT_MS_MAX) / 1000
