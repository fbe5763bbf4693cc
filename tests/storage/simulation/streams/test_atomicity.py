"""A whole broker's changes to a stream and to a queue survive a crash together, or not at all."""

from contextlib import suppress
from functools import partial

from pika import spec

from leveret.storage.layout import JOURNAL
from tests.broker.stream.reading import STREAM
from tests.storage.simulation.errors import Crash
from tests.storage.simulation.scenario import Scenario


def outcomes(prepare):
    """Return the depths of the queue and of the stream, after a crash at each early operation."""
    found = set()
    for seed in range(24):
        scenario = Scenario(seed).start()
        scenario.call(spec.Queue.Declare(queue="log", durable=True, arguments=STREAM))
        dead_letters = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "log"}
        scenario.call(spec.Queue.Declare(queue="jobs", durable=True, arguments=dead_letters))
        change = prepare(scenario)
        scenario.disk.crash_after(seed % 8, ("write", JOURNAL))
        with suppress(Crash):
            change()
            scenario.wait(500)
        scenario.disk.cut_power()
        queues = scenario.start().node.vhost.queues
        found.add((queues["jobs"].ready(), queues["log"].ready()))
    return found


def test_a_transaction():
    def prepare(scenario):
        channel = scenario.open_channel()
        channel.call(spec.Tx.Select())
        for queue in ("log", "jobs", "log"):
            channel.publish("", queue, spec.BasicProperties(delivery_mode=2), bytes(300))
        return partial(channel.call, spec.Tx.Commit())

    assert outcomes(prepare) == {(0, 0), (1, 2)}


def test_a_dead_letter():
    def prepare(scenario):
        scenario.publish("jobs", bytes(300))
        scenario.channel.consume("jobs", auto_ack=False)
        scenario.node.run_until(lambda: scenario.deliveries, "a delivery")
        return partial(scenario.channel.cast, spec.Basic.Reject(1, requeue=False))

    assert outcomes(prepare) == {(1, 0), (0, 1)}
