"""The promises that hold for every queue. A feature's own are in its file in `features/`."""

from tests.cluster.simulation.checks import accounting, order, redelivery


def check_history(history):
    """Raise ViolationError if the history breaks a promise."""
    for queue in history.queues.values():
        accounting.check(history, queue)
        redelivery.check(history, queue)
        order.check(history, queue)
